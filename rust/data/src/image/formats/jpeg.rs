//! JPEG, as libjpeg-turbo decodes it.

use std::ops::{Range, RangeInclusive};

use image::metadata::Orientation;
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions};

use super::Fault;
use crate::image::convert::opencv_gray;
use crate::image::decode::Decoded;
use crate::image::{ColorMode, Image, claim, joined};

const FIRST_RESTART: u8 = 0xd0;
const START_OF_IMAGE: u8 = 0xd8;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;
const RESTART_INTERVAL: u8 = 0xdd;
/// So many zeros at the end of a file without an end marker are room that a download never filled.
const UNFILLED: [u8; 64] = [0; 64];
/// No Huffman code is all ones.
const BAD_CODES: [u8; 8] = [0xff, 0, 0xff, 0, 0xff, 0, 0xff, 0];
/// At least as many as the decoder works on at a time.
const HELD_ROWS: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Flaws {
    Refuse,
    /// Make the best of them, like libjpeg: real data sets have them.
    Tolerate,
}

impl From<DecodeErrors> for Fault {
    fn from(cause: DecodeErrors) -> Fault {
        match cause {
            DecodeErrors::FormatStatic(text) if text.starts_with("Premature") => Fault::Truncated,
            _ if cause.is_recoverable_eof() => Fault::Truncated,
            _ => cause.to_string().into(),
        }
    }
}

pub fn decode(bytes: &[u8], mode: ColorMode) -> Result<Decoded, Fault> {
    let scans = Scans::of(bytes);
    if scans.end == 0 && !scans.is_closed {
        return Err(Fault::Truncated);
    }
    let ended_with = |filler: &[u8], flaws| {
        let restart: &[u8] = if scans.has_restarts && !filler.is_empty() { &[0xff, scans.next_restart] } else { &[] };
        pixels(&joined(&[&bytes[..scans.end], filler, restart, filler, &[0xff, END_OF_IMAGE]])?, mode, flaws)
    };
    // The strict decoder notices a sequential scan that ends early. A progressive one must run into a bad code.
    if scans.is_closed
        && scans.is_complete
        && let Ok(image) = match scans.is_progressive_huffman {
            true => ended_with(&BAD_CODES, Flaws::Refuse),
            false => pixels(bytes, mode, Flaws::Refuse),
        }
    {
        return Ok(Decoded { image, is_truncated: false });
    }
    let image = if scans.is_closed { pixels(bytes, mode, Flaws::Tolerate) } else { ended_with(&[], Flaws::Tolerate) }?;
    // A scan has no length. It is whole if data that is added to it changes no pixel.
    let mut is_truncated = !scans.is_complete;
    for first in [0x4d, 0xa7, 0xfe] {
        let noise: [u8; 32] = std::array::from_fn(|index| ((first + 0x95 * index) % 0xff) as u8);
        is_truncated = is_truncated || ended_with(&noise, Flaws::Tolerate)? != image;
    }
    Ok(Decoded { image, is_truncated })
}

/// The shape of the image, if the file is of the one kind that every GPU's decoder takes: a whole baseline scan of
/// gray or YCbCr, of a usual size and subsampling, that needs no turning.
pub fn shape_if_plain(bytes: &[u8], mode: ColorMode) -> Option<[usize; 3]> {
    /// A smaller image is decoded sooner than it is handed over.
    const SIDES: RangeInclusive<usize> = 64..=16384;
    let scans = bytes.starts_with(&[0xff, START_OF_IMAGE]).then(|| Scans::of(bytes))?;
    (scans.is_closed && scans.is_complete && scans.is_baseline && scans.headers == 2).then_some(())?;
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options(Flaws::Refuse));
    decoder.decode_headers().ok()?;
    let ((width, height), stored) = decoder.dimensions().zip(decoder.input_colorspace())?;
    let turn = decoder.exif().filter(|_| mode != ColorMode::Native).and_then(|exif| Orientation::from_exif_chunk(exif));
    let is_plain = matches!(stored, ColorSpace::Luma | ColorSpace::YCbCr)
        && matches!(turn, None | Some(Orientation::NoTransforms))
        && [height, width].iter().all(|side| SIDES.contains(side));
    is_plain.then(|| [mode.channels(stored.num_components()), height, width])
}

fn options(flaws: Flaws) -> DecoderOptions {
    let options = DecoderOptions::default().set_max_width(u16::MAX.into()).set_max_height(u16::MAX.into());
    options.set_strict_mode(flaws == Flaws::Refuse)
}

fn pixels(bytes: &[u8], mode: ColorMode, flaws: Flaws) -> Result<Image, Fault> {
    let Samples { image, space, exif } = samples(bytes, flaws, |stored| match (stored, mode) {
        // Gray is the stored luminance, not a mix of the decoded colours.
        (ColorSpace::Luma, _) | (ColorSpace::YCbCr, ColorMode::Gray) => ColorSpace::Luma,
        (ColorSpace::YCbCr, _) => ColorSpace::BGR,
        (ColorSpace::CMYK | ColorSpace::YCCK, _) => ColorSpace::CMYK,
        _ => ColorSpace::RGB,
    })?;
    let channels = mode.channels(image.channels.min(3));
    let image = match space {
        ColorSpace::BGR => Ok(image),
        ColorSpace::CMYK => without_black(image).converted(channels, opencv_gray),
        _ => image.converted(channels, libjpeg_gray),
    }?;
    Ok(image.upright_by_exif(exif.as_deref(), mode)?)
}

pub struct Samples {
    pub image: Image,
    space: ColorSpace,
    exif: Option<Vec<u8>>,
}

/// The samples, in the colour space that `wanted` chooses for the stored one.
pub fn samples(bytes: &[u8], flaws: Flaws, wanted: impl Fn(ColorSpace) -> ColorSpace) -> Result<Samples, Fault> {
    let options = options(flaws);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers()?;
    let ((width, height), stored) = decoder.dimensions().zip(decoder.input_colorspace()).ok_or("it has no frame")?;
    let space = wanted(stored);
    let mut image = Image::zeros(space.num_components(), height, width)?;
    // Of a file with several scans, it holds all coefficients and a copy of them.
    let held_rows = if decoder.buffers_all_coefficients() == Some(true) { height } else { height.min(HELD_ROWS) };
    let _claim = claim(size_of::<i32>() * stored.num_components(), held_rows, width)?;
    JpegDecoder::new_with_options(ZCursor::new(bytes), options.jpeg_set_out_colorspace(space))
        .decode_into(&mut image.pixels)?;
    Ok(Samples { image, space, exif: decoder.exif().cloned() })
}

/// Mixes the fourth channel into the others, which makes red, green and blue of Adobe's inverted inks.
fn without_black(mut image: Image) -> Image {
    for [inks @ .., black] in image.pixels.as_chunks_mut::<4>().0 {
        *inks = inks.map(|ink| *black - ((u16::from(u8::MAX - ink) * u16::from(*black)) >> 8) as u8);
    }
    image
}

fn libjpeg_gray([red, green, blue]: [u32; 3]) -> u32 {
    (19595 * red + 38470 * green + 7471 * blue + (1 << 15)) >> 16
}

/// What the markers tell about the scans.
#[derive(Default)]
struct Scans {
    is_progressive_huffman: bool,
    /// With 8 bits, and as gray, 4:4:4, 4:2:2 or 4:2:0.
    is_baseline: bool,
    /// Of frames and of scans.
    headers: usize,
    has_restarts: bool,
    /// Where the data of the last scan ends, or 0 if there is none.
    end: usize,
    /// The restart marker that would come next.
    next_restart: u8,
    /// Whether there is an end marker.
    is_closed: bool,
    /// Whether there are scans for the last bit of each coefficient of each component.
    is_complete: bool,
}

impl Scans {
    fn of(mut bytes: &[u8]) -> Scans {
        if bytes.ends_with(&UNFILLED) {
            bytes = &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
        }
        let mut scans = Scans::default();
        let (mut frame, mut at, mut is_in_scan) = (Frame::default(), 0, false);
        loop {
            let start = memchr::memchr(0xff, &bytes[at..]).map_or(bytes.len(), |distance| at + distance);
            if is_in_scan {
                scans.end = start;
            }
            let Some(&marker) = bytes.get(start + 1) else { break };
            at = start + 2;
            match marker {
                0xff => at -= 1,
                0 | 1 | START_OF_IMAGE => {}
                FIRST_RESTART..0xd8 => scans.next_restart = FIRST_RESTART + (marker + 1) % 8,
                END_OF_IMAGE => {
                    scans.is_closed = true;
                    break;
                }
                _ => {
                    let Some(segment) = segment(bytes, at) else { break };
                    (at, is_in_scan) = (segment.end, marker == START_OF_SCAN);
                    match marker {
                        0xc0..=0xc3 | 0xc9..=0xcb => {
                            scans.headers += 1;
                            scans.is_baseline = marker == 0xc0
                                && matches!(
                                    bytes[segment.clone()],
                                    [8, _, _, _, _, 1, _, 0x11, _]
                                        | [8, _, _, _, _, 3, _, 0x11 | 0x21 | 0x22, _, _, 0x11, _, _, 0x11, _]
                                );
                            frame = Frame::new(marker, &bytes[segment]);
                            scans.is_progressive_huffman = marker == 0xc2;
                        }
                        RESTART_INTERVAL => scans.has_restarts = bytes[segment] != [0, 0],
                        START_OF_SCAN => {
                            scans.headers += 1;
                            frame.add_scan(&bytes[segment]);
                            scans.next_restart = FIRST_RESTART;
                        }
                        _ => {}
                    }
                }
            }
        }
        let is_complete = frame.components.iter().all(|component| component.missing == 0);
        Scans { is_complete, ..scans }
    }
}

/// The content of the segment whose length is stored `at` this place, if all of it is there.
fn segment(bytes: &[u8], at: usize) -> Option<Range<usize>> {
    let end = at + usize::from(u16::from_be_bytes(*bytes[at..].first_chunk()?)).max(2);
    (end <= bytes.len()).then_some(at + 2..end)
}

#[derive(Default)]
struct Frame {
    is_progressive: bool,
    components: Vec<Component>,
}

struct Component {
    id: u8,
    /// A bit for each of the 64 coefficients that no scan has finished.
    missing: u64,
}

impl Frame {
    fn new(marker: u8, header: &[u8]) -> Frame {
        let components = header.iter().skip(6).step_by(3).map(|&id| Component { id, missing: u64::MAX }).collect();
        Frame { is_progressive: marker % 4 == 2, components }
    }

    fn add_scan(&mut self, header: &[u8]) {
        let [_, selectors @ .., first, last, bits] = header else { return };
        let finished = match (self.is_progressive, bits & 15) {
            (false, _) => u64::MAX,
            (true, 0) => (*first..=*last.min(&63)).map(|coefficient| 1 << coefficient).sum(),
            (true, _) => 0,
        };
        for component in &mut self.components {
            if selectors.iter().step_by(2).any(|&id| id == component.id) {
                component.missing &= !finished;
            }
        }
    }
}
