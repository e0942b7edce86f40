use std::fs;

use ferrocaffe_data::image::{ColorMode, Encoding, Image};

use crate::support::{Dice, assert_error, assert_refused, fuzz, sample};

pub fn noise(channels: usize, height: usize, width: usize) -> Image {
    Image::new(channels, height, width, Dice(width as u64).bytes(channels * height * width)).unwrap()
}

pub fn encoded(image: &Image, extension: &str) -> Vec<u8> {
    image.encode(Encoding::named(extension).unwrap()).unwrap()
}

#[test]
fn channels_are_blue_first_and_planar_in_a_datum() {
    let image = Image::decode(b"P6 2 1 255\n\x01\x02\x03\x04\x05\x06", ColorMode::Color, "image").unwrap();
    assert_eq!(image.pixels(), [3, 2, 1, 6, 5, 4]);
    assert_eq!(image.to_datum().unwrap().data(), [3, 6, 2, 5, 1, 4]);
}

#[test]
fn gray_weighs_red_above_blue() {
    let red_and_blue = b"P6 2 1 255\n\xff\0\0\0\0\xff";
    assert_eq!(Image::decode(red_and_blue, ColorMode::Gray, "image").unwrap().pixels(), [76, 29]);
}

#[test]
fn lossless_formats_keep_every_pixel() {
    let more = [("bmp", 1), ("bmp", 3), ("pgm", 1), ("ppm", 3), ("tif", 3), ("webp", 3), ("webp", 4), ("gif", 3)];
    for (extension, channels) in [("png", 1), ("png", 3), ("png", 4)].into_iter().chain(more) {
        let image = noise(channels, 5, 7);
        let decode = |mode| Image::decode(&encoded(&image, extension), mode, "image").unwrap();
        assert_eq!(decode(ColorMode::Native), image, "{extension}");
        assert_eq!(decode(ColorMode::Color).shape(), [3, 5, 7]);
        assert_eq!(decode(ColorMode::Gray).shape(), [1, 5, 7]);
    }
}

#[test]
fn gray_is_encoded_in_formats_that_hold_only_colour() {
    let image = noise(1, 5, 7);
    for extension in ["gif", "webp"] {
        assert_eq!(Image::decode(&encoded(&image, extension), ColorMode::Gray, "image").unwrap(), image);
    }
}

fn kind(name: &str) -> Vec<u8> {
    fs::read(sample("images/kinds").join(name)).unwrap()
}

#[test]
fn every_kind_of_file_has_opencvs_pixels_in_every_mode() {
    let listing = fs::read_to_string(sample("images/opencv.txt")).unwrap();
    assert!(listing.lines().count() >= 89);
    for line in listing.lines() {
        let name = line.split(' ').next().unwrap();
        let reads = [ColorMode::Color, ColorMode::Gray, ColorMode::Native].map(|mode| {
            let (image, mut checksum) = (Image::read(&sample(name), mode).unwrap(), flate2::Crc::new());
            checksum.update(image.pixels());
            let [channels, height, width] = image.shape();
            format!("{channels}x{height}x{width}:{:08x}", checksum.sum())
        });
        assert_eq!(format!("{name} {}", reads.join(" ")), line);
    }
}

/// Each start of `file`, with `tail` after it, must be refused unless it gives the whole picture. Returns the errors.
fn refusals_of_cuts(name: &str, file: &[u8], tail: &[u8]) -> Vec<String> {
    let decode = |bytes: &[u8]| Image::decode(bytes, ColorMode::Color, name);
    let whole = decode(file).unwrap();
    let refusal = |length: usize| match decode(&[&file[..length], tail].concat()) {
        Ok(image) if image == whole => None,
        Ok(_) => panic!("{length} of the {} bytes of {name}, and {} more, give other pixels", file.len(), tail.len()),
        Err(error) => Some(error.to_string()),
    };
    (16..file.len()).filter_map(refusal).collect()
}

const JPEGS: [&str; 5] = ["baseline.jpg", "gray.jpg", "restarts.jpg", "progressive.jpg", "progressive_restarts.jpg"];
const END_OF_IMAGE: &[u8] = b"\xff\xd9";

#[test]
fn a_file_whose_pixels_are_cut_off_is_called_truncated() {
    let others = ["gamma.png", "gray.bmp", "p6_100.pnm", "alpha.tif", "fax_group_4.tif", "lossy.webp", "plain.gif"];
    for name in JPEGS.into_iter().chain(others) {
        let refusals = refusals_of_cuts(name, &kind(name), &[]);
        assert!(!refusals.is_empty());
        refusals.into_iter().for_each(|error| assert_error(Err::<(), _>(error), &[name, "truncated"]));
    }
}

#[test]
fn a_cut_jpeg_is_refused_even_if_it_was_filled_up_or_closed() {
    for name in JPEGS {
        let file = kind(name);
        assert!(!refusals_of_cuts(name, &file, &[0; 100]).is_empty());
        let scans = Vec::from_iter(memchr::memmem::find_iter(&file, b"\xff\xda"));
        let (between_scans, last_scan) = (scans[1..].iter().copied(), scans[scans.len() - 1]);
        for length in between_scans.chain(last_scan + 14..file.len() - 3) {
            let closed = Image::decode(&[&file[..length], END_OF_IMAGE].concat(), ColorMode::Color, name);
            assert!(closed.is_err_and(|error| error.to_string().contains("truncated")), "{length} bytes of {name}");
        }
    }
}

#[test]
fn a_jpeg_needs_no_end_marker_and_may_have_bytes_after_it() {
    for name in JPEGS {
        let (file, decode) = (kind(name), |bytes: &[u8]| Image::decode(bytes, ColorMode::Color, name).unwrap());
        // The header of another picture follows, as a preview's would.
        let longer = [&file[..], &file[..file.len() - 40]].concat();
        for variant in [&file[..file.len() - 2], &file[..file.len() - 1], &longer, &[&file[..], &[0; 100]].concat()] {
            assert_eq!(decode(variant), decode(&file), "{name} in {} bytes", variant.len());
        }
    }
}

#[test]
fn training_takes_what_there_is_of_a_cut_jpeg() {
    let decode = |bytes: &[u8]| Image::decode_for_training(bytes, ColorMode::Gray, "image").unwrap();
    let file = kind("gray.jpg");
    let (whole, part) = (decode(&file), decode(&file[..file.len() * 2 / 3]));
    assert_eq!(part.pixels()[..8 * 35], whole.pixels()[..8 * 35]);
    assert_eq!(part.pixels()[16 * 35..], [128; 5 * 35]);
    let file = kind("progressive.jpg");
    assert_eq!(decode(&file[..file.len() / 2]).shape(), whole.shape());
}

#[test]
fn every_format_checks_the_pixel_limit_before_it_allocates() {
    let with = |name: &str, at: usize, size: &[u8]| {
        let mut file = kind(name);
        file[at..][..size.len()].copy_from_slice(size);
        file
    };
    let (mut png, mut checksum) = (with("gamma.png", 16, &[0, 0, 0xf0, 0, 0, 0, 0xf0, 0]), flate2::Crc::new());
    checksum.update(&png[12..29]);
    png[29..33].copy_from_slice(&checksum.sum().to_be_bytes());
    let mut tiff = kind("ycbcr_2x2.tif");
    let entries = tiff.len() - 4 - 8 * 12;
    [entries + 9, entries + 21].into_iter().for_each(|high_byte| tiff[high_byte] = 0xf0);
    let bmp = with("gray.bmp", 18, &[0, 0x50, 0, 0, 0, 0x50, 0, 0]);
    for file in [png, tiff, bmp, with("plain.gif", 6, &[0xf0; 4]), with("animated.webp", 24, &[0, 0x50, 0, 0, 0x50, 0])]
    {
        assert_refused(|| Image::decode(&file, ColorMode::Color, "cat"), &["cat", "limit of 268435456 pixels"]);
    }
}

/// A JPEG with an EXIF segment that gives `orientation`.
pub fn with_orientation(jpeg: &[u8], orientation: u8) -> Vec<u8> {
    let head = b"\xff\xe1\0\x22Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0";
    [&jpeg[..2], head, &[orientation, 0, 0, 0, 0, 0, 0, 0], &jpeg[2..]].concat()
}

#[test]
fn exif_turns_an_image_upright_except_in_native_mode() {
    let jpeg = encoded(&noise(1, 2, 3), "jpg");
    let stored = Image::decode(&jpeg, ColorMode::Gray, "image").unwrap();
    let orders = [[2, 1, 0, 5, 4, 3], [5, 4, 3, 2, 1, 0], [3, 4, 5, 0, 1, 2], [0, 3, 1, 4, 2, 5], [3, 0, 4, 1, 5, 2]];
    for (orientation, order) in (2..).zip(orders.into_iter().chain([[5, 2, 4, 1, 3, 0], [2, 5, 1, 4, 0, 3]])) {
        let decode = |mode| Image::decode(&with_orientation(&jpeg, orientation), mode, "image").unwrap();
        assert_eq!(decode(ColorMode::Gray).pixels(), order.map(|index| stored.pixels()[index]), "{orientation}");
        assert_eq!(decode(ColorMode::Native), stored);
    }
}

#[test]
fn resizing_is_within_rounding_of_exact_interpolation() {
    let mut dice = Dice(3);
    for _ in 0..200 {
        let [from_height, from_width, height, width] = [(); 4].map(|()| 1 + dice.below(20));
        let image = noise(3, from_height, from_width);
        let taps = |target: usize, from: usize, to: usize| {
            let centre = ((target as f64 + 0.5) * from as f64 / to as f64 - 0.5).clamp(0.0, from as f64 - 1.0);
            [(centre as usize, 1.0 - centre.fract()), (centre.ceil() as usize, centre.fract())]
        };
        for (index, &value) in image.resize(height, width).unwrap().pixels().iter().enumerate() {
            let mut exact = 0.0;
            for (row, row_weight) in taps(index / 3 / width, from_height, height) {
                for (column, weight) in taps(index / 3 % width, from_width, width) {
                    exact +=
                        row_weight * weight * f64::from(image.pixels()[(row * from_width + column) * 3 + index % 3]);
                }
            }
            assert!((f64::from(value) - exact).abs() < 1.0);
        }
    }
}

#[test]
fn bad_images_and_sizes_are_refused() {
    let decode = |bytes: &[u8]| Image::decode(bytes, ColorMode::Color, "cat.jpg");
    assert_error(decode(b""), &["cat.jpg", "empty"]);
    assert_error(decode(b"<html>"), &["cat.jpg", "not JPEG"]);
    assert_refused(|| decode(b"P6 60000 60000 255\n"), &["cat.jpg", "limit"]);
    let mut jpeg = encoded(&noise(3, 8, 8), "jpg");
    let frame = jpeg.windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
    jpeg[frame + 5..frame + 9].fill(0xf0);
    assert_refused(|| decode(&jpeg), &["cat.jpg", "limit"]);
    assert_refused(|| noise(3, 2, 2).resize(1 << 15, 1 << 15), &["limit"]);
    assert_error(noise(3, 2, 2).resize(0, 4), &["empty"]);
    assert_error(Image::new(3, 2, 2, vec![0; 11]), &["12 bytes", "11"]);
}

#[test]
fn mutated_images_are_refused_or_decoded() {
    let png = encoded(&noise(3, 9, 9), "png");
    fuzz(&png, 1000, |bytes| Image::decode(bytes, ColorMode::Gray, "image").is_ok());
    // The frame's header stays, because any size up to the limit is a valid one.
    let jpeg = with_orientation(&encoded(&noise(3, 9, 9), "jpg"), 6);
    let (head, tail) = jpeg.split_at(jpeg.windows(2).position(|marker| marker == b"\xff\xc0").unwrap() + 9);
    fuzz(tail, 1000, |bytes| Image::decode(&[head, bytes].concat(), ColorMode::Color, "image").is_ok());
    for (name, head) in [("lossy_alpha.webp", 30), ("animated.gif", 10), ("fax_group_3.tif", 0), ("ycbcr_4x1.tif", 0)] {
        let file = kind(name);
        let (head, tail) = file.split_at(head);
        fuzz(tail, 300, |bytes| Image::decode(&[head, bytes].concat(), ColorMode::Native, "image").is_ok());
    }
}
