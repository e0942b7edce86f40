use ferrocaffe_data::image::{ColorMode, Encoding, Image};

use crate::support::{Dice, assert_error, assert_refused, fuzz};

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
    assert_eq!(image.to_datum().data(), [3, 6, 2, 5, 1, 4]);
}

#[test]
fn gray_weighs_red_above_blue() {
    let red_and_blue = b"P6 2 1 255\n\xff\0\0\0\0\xff";
    assert_eq!(Image::decode(red_and_blue, ColorMode::Gray, "image").unwrap().pixels(), [76, 29]);
}

#[test]
fn lossless_formats_keep_every_pixel() {
    for (extension, channels) in [("png", 1), ("png", 3), ("png", 4), ("bmp", 3), ("pgm", 1), ("ppm", 3), ("tif", 3)] {
        let image = noise(channels, 5, 7);
        let decode = |mode| Image::decode(&encoded(&image, extension), mode, "image").unwrap();
        assert_eq!(decode(ColorMode::Native), image, "{extension}");
        assert_eq!(decode(ColorMode::Color).shape(), [3, 5, 7]);
        assert_eq!(decode(ColorMode::Gray).shape(), [1, 5, 7]);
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
}
