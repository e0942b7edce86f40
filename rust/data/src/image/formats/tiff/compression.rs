//! Hands a strip or tile to the decompressor that the file names.

use std::io::Read;
use std::slice::ChunksExactMut;

use ferrocaffe_proto::headroom::{Claim, try_copy};
use flate2::bufread::ZlibDecoder;
use hayro_ccitt::{DecodeSettings, Decoder, EncodingMode};
use tiff::tags::{CompressionMethod, Tag};
use weezl::decode::Configuration;
use weezl::{BitOrder, LzwStatus};
use zune_jpeg::zune_core::colorspace::ColorSpace;

use super::{Directory, Fault};
use crate::image::formats::jpeg::{self, Flaws};
use crate::image::{claim, joined};

const GROUP_3_OPTIONS: Tag = Tag::Unknown(292);
const TWO_DIMENSIONAL: usize = 1;
const LOW_BIT_FIRST: usize = 2;
const TOO_SHORT: &str = "a strip or tile holds too few pixels";

pub struct Compression {
    method: Method,
    has_reversed_bits: bool,
}

enum Method {
    None,
    PackBits,
    Lzw,
    Deflate,
    Group3 { encoding: EncodingMode, rows_are_byte_aligned: bool },
    Group4,
    Jpeg { tables: Vec<u8>, to_rgb: bool },
}

impl Compression {
    pub fn new(directory: &mut Directory, is_ycbcr: bool) -> Result<Compression, Fault> {
        let group_3 = |encoding| Method::Group3 { encoding, rows_are_byte_aligned: false };
        let code = directory.0.find_tag_unsigned(Tag::Compression)?.unwrap_or(1);
        let method = match CompressionMethod::from_u16_exhaustive(code) {
            CompressionMethod::None => Method::None,
            CompressionMethod::PackBits => Method::PackBits,
            CompressionMethod::LZW => Method::Lzw,
            CompressionMethod::Deflate | CompressionMethod::OldDeflate => Method::Deflate,
            CompressionMethod::Huffman => {
                Method::Group3 { encoding: EncodingMode::Group3_1D, rows_are_byte_aligned: true }
            }
            CompressionMethod::Fax3 if directory.number(GROUP_3_OPTIONS, 0)? & TWO_DIMENSIONAL == 0 => {
                group_3(EncodingMode::Group3_1D)
            }
            CompressionMethod::Fax3 => group_3(EncodingMode::Group3_2D),
            CompressionMethod::Fax4 => Method::Group4,
            CompressionMethod::ModernJPEG => {
                let tables = directory.0.find_tag(Tag::JPEGTables)?.map(|tables| tables.into_u8_vec()).transpose()?;
                let method = Method::Jpeg { tables: tables.unwrap_or_default(), to_rgb: is_ycbcr };
                return Ok(Compression { method, has_reversed_bits: false });
            }
            CompressionMethod::JPEG => return Err("its compression is TIFF 6's obsolete form of JPEG".into()),
            other => return Err(format!("its compression, {other:?}, is not supported").into()),
        };
        Ok(Compression { method, has_reversed_bits: directory.number(Tag::FillOrder, 1)? == LOW_BIT_FIRST })
    }

    pub fn is_none(&self) -> bool {
        matches!(self.method, Method::None)
    }

    pub fn has_predictor(&self) -> bool {
        matches!(self.method, Method::Lzw | Method::Deflate)
    }

    pub fn gives_rgb(&self) -> bool {
        matches!(self.method, Method::Jpeg { to_rgb: true, .. })
    }

    /// Fills `out`, whose rows have `width` pixels in `row_bytes`.
    pub fn expand(&self, stored: &[u8], width: usize, row_bytes: usize, out: &mut [u8]) -> Result<(), Fault> {
        let mut reversed = if self.has_reversed_bits { try_copy(stored)? } else { Vec::new() };
        reversed.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        let data = if self.has_reversed_bits { &reversed } else { stored };
        match &self.method {
            Method::None => out.copy_from_slice(data),
            Method::PackBits => unpack_bits(data, out).ok_or(TOO_SHORT)?,
            Method::Lzw => expand_lzw(data, out)?,
            Method::Deflate => ZlibDecoder::new(data).read_exact(out).map_err(|cause| cause.to_string())?,
            &Method::Group3 { encoding, rows_are_byte_aligned } => {
                let mut page = FaxPage::new(out, row_bytes, width)?;
                let settings = DecodeSettings {
                    columns: width as u32,
                    rows: page.rows.len() as u32,
                    end_of_block: true,
                    end_of_line: false,
                    rows_are_byte_aligned,
                    encoding,
                    strict: false,
                    cancel: None,
                };
                hayro_ccitt::decode(data, &mut page, &settings).map_err(|cause| cause.to_string())?;
                if page.rows.next().is_some() {
                    return Err(TOO_SHORT.into());
                }
            }
            // `hayro_ccitt` misreads the empty runs that some scanners write, and `fax` lacks most of Group 3.
            Method::Group4 => {
                let mut page = FaxPage::new(out, row_bytes, width)?;
                let rows = Some(page.rows.len() as u32);
                fax::decoder::decode_g4(data.iter().copied(), width as u32, rows, |changes| page.push_row(changes))
                    .ok_or("its fax data is damaged")?;
            }
            Method::Jpeg { tables, to_rgb } => {
                // The tables end with an end marker, and the data starts with a start marker.
                let overlap = if tables.len() < 4 { 0 } else { 2 };
                let tables = if overlap == 0 { &[] } else { &tables[..tables.len() - overlap] };
                let file = joined(&[tables, data.get(overlap..).ok_or(TOO_SHORT)?])?;
                let image =
                    jpeg::samples(&file, Flaws::Tolerate, |stored| if *to_rgb { ColorSpace::RGB } else { stored })?
                        .image;
                if image.width * image.channels != row_bytes {
                    return Err("the JPEG data does not have the size of its strip or tile".into());
                }
                out.copy_from_slice(image.pixels.get(..out.len()).ok_or(TOO_SHORT)?);
            }
        }
        Ok(())
    }
}

fn unpack_bits(mut data: &[u8], mut out: &mut [u8]) -> Option<()> {
    while !out.is_empty() {
        let header = data.split_off_first()?.cast_signed();
        if header != i8::MIN {
            let run = out.split_off_mut(..out.len().min(usize::from(header.unsigned_abs()) + 1))?;
            if header < 0 {
                run.fill(*data.split_off_first()?);
            } else {
                run.copy_from_slice(data.split_off(..run.len())?);
            }
        }
    }
    Some(())
}

fn expand_lzw(mut data: &[u8], mut out: &mut [u8]) -> Result<(), Fault> {
    // Files from before TIFF 6 have their bits in the other order, which shows in the first code.
    let configuration = match data {
        [0, second, ..] if second % 2 == 1 => Configuration::new(BitOrder::Lsb, 8),
        _ => Configuration::with_tiff_size_switch(BitOrder::Msb, 8),
    };
    let mut decoder = configuration.with_yield_on_full_buffer(true).build();
    while !out.is_empty() {
        let step = decoder.decode_bytes(data, out);
        (data, out) = (&data[step.consumed_in..], &mut out[step.consumed_out..]);
        if !out.is_empty() && !matches!(step.status.map_err(|cause| cause.to_string())?, LzwStatus::Ok) {
            return Err(TOO_SHORT.into());
        }
    }
    Ok(())
}

struct FaxPage<'a> {
    rows: ChunksExactMut<'a, u8>,
    width: usize,
    _claim: Claim,
}

impl FaxPage<'_> {
    fn new(out: &mut [u8], row_bytes: usize, width: usize) -> crate::Result<FaxPage<'_>> {
        // A decoder has growing lists of the changes of colour in two rows.
        Ok(FaxPage { rows: out.chunks_exact_mut(row_bytes), width, _claim: claim(4 * size_of::<u32>(), 1, width)? })
    }
}

impl Decoder for FaxPage<'_> {
    fn push_row(&mut self, changes: &[u32]) {
        let Some(row) = self.rows.next() else { return };
        row.fill(0);
        for black in changes.chunks(2) {
            let end = black.get(1).map_or(self.width, |&end| self.width.min(end as usize));
            (black[0] as usize..end).for_each(|column| row[column / 8] |= 0x80 >> (column % 8));
        }
    }
}
