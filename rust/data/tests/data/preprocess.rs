use ferrocaffe_data::image::{ChannelOrder, Image, PixelLayout};
use ferrocaffe_data::preprocess::{Crop, Mean, Photo, Preprocessor};
use ferrocaffe_engine::random::Rng;

use crate::images::{encoded, noise};
use crate::support::assert_error;

fn raw(bytes: Vec<u8>, layout: PixelLayout) -> Photo {
    Photo::Raw { bytes: Box::new(bytes), layout }
}

#[test]
fn every_value_follows_the_formula() {
    let mut rng = Rng::new(1);
    for _ in 0..200 {
        let [height, width, extra_rows, extra_columns] = [1, 1, 0, 0].map(|least| least + rng.below(3));
        let (rows, columns) = (height + extra_rows, width + extra_columns);
        let planes: Vec<u8> = (0..3 * rows * columns).map(|_| rng.below(256) as u8).collect();
        let means: Vec<f32> = planes.iter().map(|_| rng.below(999) as f32 / 7.0).collect();
        let (scale, is_rgb) = ([0.3, -2.0, 7.1], rng.below(2) == 1);
        let crop =
            Crop { top: rng.below(extra_rows + 1), left: rng.below(extra_columns + 1), mirror: rng.below(2) == 1 };

        let mean = Mean::Image { shape: [3, rows, columns], values: means.clone() };
        let steps = Preprocessor::new([3, height, width]).unwrap().with_mean(mean).unwrap();
        let steps = if is_rgb { steps.with_rgb_order() } else { steps }.with_scale(scale.into()).unwrap();
        let mut values = vec![f32::NAN; 3 * height * width];
        steps.normalize(&planes, crop, &mut values).unwrap();
        for (index, &value) in values.iter().enumerate() {
            let (channel, row, column) = (index / (height * width), index / width % height, index % width);
            let column = if crop.mirror { width - 1 - column } else { column };
            let at = |channel: usize| (channel * rows + crop.top + row) * columns + crop.left + column;
            let pixel = planes[at(if is_rgb { 2 - channel } else { channel })];
            assert_eq!(value, (f32::from(pixel) - means[at(channel)]) * scale[channel]);
        }
        assert!(steps.normalize(&planes, Crop { left: extra_columns + 1, ..crop }, &mut values).is_err());
    }
}

#[test]
fn a_photo_gets_the_channels_of_the_net() {
    let convert = |pixel: &[u8], channels| {
        let photo = Image::new(pixel.len(), 1, 1, pixel.into()).unwrap();
        Preprocessor::new([channels, 1, 1]).unwrap().resize(&photo).unwrap()
    };
    assert_eq!(convert(&[9], 3), [9, 9, 9]);
    assert_eq!(convert(&[1, 2, 3, 0], 3), [1, 2, 3]);
    assert_eq!([[255, 0, 0], [0, 255, 0], [0, 0, 255]].map(|pixel| convert(&pixel, 1)[0]), [29, 150, 76]);
}

#[test]
fn a_box_returns_to_the_pixels_that_it_shows() {
    // Blue is a pixel's column and green its row.
    let pixels: Vec<u8> = (0..120).flat_map(|row| (0..200).flat_map(move |column| [column, row, 0])).collect();
    let photo = raw(pixels, PixelLayout { height: 120, width: 200, stride: 600, order: ChannelOrder::Bgr });
    let plain = Preprocessor::new([3, 30, 20]).unwrap();
    let larger = plain.clone().with_resize(40, 37).unwrap();
    for steps in [plain.clone(), larger.clone(), plain.with_kept_proportions(), larger.with_kept_proportions()] {
        let (input, values) = (steps.prepare(&photo).unwrap(), steps.apply(&photo).unwrap());
        let shown = |row: usize, column: usize| [0, 1].map(|channel| values[(channel * 30 + row) * 20 + column]);
        let found = steps.box_in_photo(&input, [2.5 / 20.0, 4.5 / 30.0, 17.5 / 20.0, 21.5 / 30.0]);
        for (place, pixel) in found.into_iter().zip([shown(4, 2), shown(21, 17)].concat()) {
            assert!((place - 0.5 - pixel).abs() < 1.0, "{found:?}, but the input shows {pixel}");
        }
        assert_eq!(steps.box_in_photo(&input, [-9.0, -9.0, 9.0, 9.0]), [0.0, 0.0, 200.0, 120.0]);
    }
}

#[test]
fn raw_pixels_of_any_order_and_stride_give_what_the_whole_resized_image_gives() {
    let mut rng = Rng::new(2);
    for (order, letters) in ChannelOrder::ALL.into_iter().zip(["b", "bgr", "rgb", "bgra", "rgba", "argb", "abgr"]) {
        for _ in 0..40 {
            let [height, width, rows, columns] = [0; 4].map(|_| 1 + rng.below(24));
            let [rows, columns] = if rng.below(4) == 0 { [height, width] } else { [rows, columns] };
            let image = noise(letters.len().min(3), height, width);
            let stride = width * order.bytes() + rng.below(5);
            let mut bytes = vec![0xa5; (height - 1) * stride + width * order.bytes()];
            for (index, pixel) in image.pixels().chunks(image.shape()[0]).enumerate() {
                for (letter, &value) in "bgr".chars().zip(pixel) {
                    bytes[index / width * stride + index % width * order.bytes() + letters.find(letter).unwrap()] =
                        value;
                }
            }
            let shape = [1 + 2 * rng.below(2), 1 + rng.below(rows), 1 + rng.below(columns)];
            let means = (0..shape[0] * rows * columns).map(|_| rng.below(255) as f32).collect();
            let mean = Mean::Image { shape: [shape[0], rows, columns], values: means };
            let steps = Preprocessor::new(shape).unwrap().with_mean(mean).unwrap();
            let planes = steps.resize(&image).unwrap();
            if shape[0] == image.shape()[0] {
                assert_eq!(planes, image.resize(rows, columns).unwrap().to_datum().unwrap().data());
            }
            let mut expected = vec![f32::NAN; shape.iter().product()];
            steps.normalize(&planes, steps.centre_crop(), &mut expected).unwrap();
            let layout = PixelLayout { height, width, stride, order };
            assert_eq!(steps.apply(&raw(bytes.clone(), layout)).unwrap(), expected, "{layout:?} to {shape:?}");
            assert_error(steps.apply(&raw(bytes[1..].into(), layout)), &["need", "bytes"]);
            assert_error(steps.apply(&raw(bytes, PixelLayout { stride: width - 1, ..layout })), &["stride"]);
        }
    }
}

#[test]
fn a_mean_image_that_does_not_fit_gives_its_channels_means() {
    let mean =
        |side: usize| Mean::Image { shape: [1, side, side], values: (0..side * side).map(|v| v as f32).collect() };
    let black = raw(vec![0], PixelLayout { height: 1, width: 1, stride: 1, order: ChannelOrder::Gray });
    let subtracted = |steps: Preprocessor| steps.with_scale(vec![-1.0]).unwrap().apply(&black).unwrap();
    let plain = Preprocessor::new([1, 2, 2]).unwrap();
    let fitted = plain.clone().with_resize(9, 9).unwrap().with_mean(mean(4)).unwrap();
    assert_eq!(subtracted(fitted.clone()), [5.0, 6.0, 9.0, 10.0]);
    let misfit = fitted.with_resize(3, 3).unwrap();
    assert_eq!(subtracted(misfit.clone()), [7.5; 4]);
    assert_eq!(subtracted(misfit.with_resize(4, 4).unwrap()), [5.0, 6.0, 9.0, 10.0]);
    assert_eq!(subtracted(Preprocessor::new([1, 1, 3]).unwrap().with_mean(mean(2)).unwrap()), [1.5; 3]);
}

#[test]
fn the_limit_on_pixels_applies_to_every_format_but_not_to_the_result() {
    let steps = |limit| Preprocessor::new([3, 50, 50]).unwrap().with_max_pixels(limit).unwrap();
    for format in ["jpg", "png", "bmp", "ppm", "tiff", "webp", "gif"] {
        let photo = Photo::Encoded { bytes: encoded(&noise(3, 10, 12), format), name: format.into() };
        steps(120).prepare(&photo).unwrap();
        assert_error(steps(119).apply(&photo), &[format, "10 x 12", "limit of 119 pixels"]);
    }
}
