use ferrocaffe_data::image::Image;
use ferrocaffe_data::preprocess::{Crop, Mean, Preprocessor};
use ferrocaffe_engine::random::Rng;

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
    let pixels = (0..120).flat_map(|row| (0..200).flat_map(move |column| [column, row, 0])).collect();
    let photo = Image::new(3, 120, 200, pixels).unwrap();
    let plain = Preprocessor::new([3, 30, 20]).unwrap();
    let larger = plain.clone().with_resize(40, 37).unwrap();
    for steps in [plain.clone(), larger.clone(), plain.with_kept_proportions(), larger.with_kept_proportions()] {
        let input = steps.apply(&photo).unwrap();
        let shown = |row: usize, column: usize| [0, 1].map(|channel| input.values[(channel * 30 + row) * 20 + column]);
        let found = steps.box_in_photo(&input, [2.5 / 20.0, 4.5 / 30.0, 17.5 / 20.0, 21.5 / 30.0]);
        for (place, pixel) in found.into_iter().zip([shown(4, 2), shown(21, 17)].concat()) {
            assert!((place - 0.5 - pixel).abs() < 1.0, "{found:?}, but the input shows {pixel}");
        }
        assert_eq!(steps.box_in_photo(&input, [-9.0, -9.0, 9.0, 9.0]), [0.0, 0.0, 200.0, 120.0]);
    }
}
