//! Matrix products and convolutions.

use ferrocaffe_engine::ir::{Axis, Convolution};

use crate::harness::{Bench, Case, Loaded};

const TOLERANCE: f32 = 1e-5;

fn multiply(case: &Case, [rows, columns, depth]: [usize; 3]) {
    let (left_transposed, right_transposed) = (case.flip(), case.flip());
    let left = case.source(&if left_transposed { [depth, rows] } else { [rows, depth] });
    let right = case.weights(&if right_transposed { [columns, depth] } else { [depth, columns] });
    let bias = case.flip().then(|| case.source(&[columns]));
    case.output_with_epilogue(left.matmul(left_transposed, right, right_transposed, bias));
}

pub fn matrix_products(bench: &mut Bench) {
    bench.compare(300, TOLERANCE, |case| multiply(case, [case.channels(), case.channels(), case.channels()]));
}

pub fn large_matrix_products(bench: &mut Bench) {
    let shapes = [[1, 700, 900], [3, 301, 530], [17, 130, 3500], [600, 90, 70], [50, 1100, 140], [110, 150, 800]];
    bench.compare(30, TOLERANCE, |case| multiply(case, case.choose(&shapes)));
}

/// The forward pass and both gradients.
pub fn convolve(case: &Case, geometry: &Convolution) {
    let (input, gradient) = (case.source(&geometry.input_shape()), case.source(&geometry.output_shape()));
    let filter = case.weights(&geometry.filter_shape());
    let bias = |size| case.flip().then(|| case.source(&[size]));
    case.output_with_epilogue(input.convolve(filter, bias(geometry.filters), geometry));
    case.output_with_epilogue(gradient.convolve_input_gradient(filter, bias(geometry.channels), geometry));
    case.output_with_epilogue(input.convolve_filter_gradient(gradient, geometry));
}

pub fn convolutions(bench: &mut Bench) {
    bench.compare(200, TOLERANCE, |case| {
        let groups = case.choose(&[1, 1, 1, 2, 3]);
        let (channels, filters) =
            (case.channels().div_ceil(groups) * groups, case.channels().div_ceil(groups) * groups);
        let axes = vec![case.axis(2), case.axis(3)];
        convolve(case, &Convolution { batch: case.size(1, 3), channels, filters, groups, axes });
    });
}

pub fn depthwise_convolutions(bench: &mut Bench) {
    bench.compare(150, TOLERANCE, |case| {
        let (groups, axes) = (case.channels(), vec![case.axis(2), case.axis(3)]);
        convolve(case, &Convolution { batch: case.size(1, 3), channels: groups, filters: groups, groups, axes });
    });
}

/// An infinity stays within its group.
pub fn small_groups(bench: &mut Bench) {
    bench.compare(40, TOLERANCE, |case| {
        let (size, lines) = (case.choose(&[4, 8, 16]), case.size(2, 3));
        let axes = (0..2)
            .map(|_| square(1, [1; 3], [case.size(3, 17), 3, case.size(1, 2), case.size(0, 2)]).axes[0])
            .collect();
        let geometry = Convolution {
            batch: case.size(1, 2),
            channels: 16 * lines,
            filters: 16 * lines,
            groups: 16 * lines / size,
            axes,
        };
        let (shape, weights) = (geometry.input_shape(), case.weights(&geometry.filter_shape()));
        let mut values = case.numbers(shape.iter().product());
        values[0] = f32::INFINITY;
        case.output_with_epilogue(case.given(&shape, values).convolve(
            weights,
            Some(case.source(&[16 * lines])),
            &geometry,
        ));
    });
}

/// With any share of zeros, passing over them gives the dense product's bits.
pub fn pointwise_convolutions_after_a_relu(bench: &mut Bench) {
    bench.compare(30, TOLERANCE, |case| {
        let [channels, filters] = [(); 2].map(|()| case.choose(&[64, 128, 128, 133, 200, 320]));
        let (batch, window) = (case.size(1, 2), [case.choose(&[7, 9, 17]), 1, 1, 0]);
        let [copy, mix] = [[channels; 3], [channels, filters, 1]].map(|sizes| square(batch, sizes, window));
        let ones = case.given(&copy.filter_shape(), vec![1.0; channels]);
        let shift = case.given(&[channels], vec![case.choose(&[-2.0, -0.8, 0.0, 0.3, 2.0]); channels]);
        let image = case.source(&copy.input_shape()).convolve(ones, Some(shift), &copy).relu();
        let filter = case.weights(&mix.filter_shape());
        case.output_with_epilogue(image.convolve(filter, case.flip().then(|| case.source(&[filters])), &mix));
        case.output(image.convolve(filter, None, &mix).equal(image.abs().convolve(filter, None, &mix)));
    });
}

/// Such a filter is packed piece by piece. Zero times an infinite weight is NaN there too.
pub fn large_filters_after_a_relu(bench: &mut Bench) {
    bench.compare(6, TOLERANCE, |case| {
        let geometry = square(1, [case.choose(&[1024, 1100]), 896, 1], [7, 1, 1, 0]);
        let shift = case.choose(&[-0.5, -0.5, 2.0]);
        let image = (case.through_any_layout(case.source(&geometry.input_shape())) + shift).relu();
        let mut weights = case.numbers(geometry.filter_shape().iter().product());
        weights[case.size(0, 800_000)] = f32::INFINITY;
        let weights = case.slot(&geometry.filter_shape(), weights, true).0;
        case.output_with_epilogue(image.convolve(weights, None, &geometry) * case.stable(&[1, geometry.filters, 1, 1]));
    });
}

/// Winograd's method with the filter transformed as it is read.
pub fn few_tiles(bench: &mut Bench) {
    bench.compare(20, TOLERANCE, |case| {
        let (groups, batch) = (case.choose(&[1, 1, 2]), case.size(1, 2));
        let axes =
            (0..2).map(|_| square(1, [1; 3], [case.size(7, 16 / batch), 3, 1, case.size(0, 2)]).axes[0]).collect();
        let (channels, filters) = (case.size(64, 110) * groups, case.channels() * groups);
        convolve_with_factors(case, &Convolution { batch, channels, filters, groups, axes });
    });
}

/// Windows of 3x3 and 5x5, with every padding and every number of rows that are computed together.
pub fn sliding_depthwise_convolutions(bench: &mut Bench) {
    bench.compare(120, TOLERANCE, |case| {
        let (groups, side, stride) = (case.channels(), case.choose(&[3, 3, 5]), case.size(1, 2));
        let axis = |_| {
            let pad = case.size(0, side - 1);
            square(1, [1; 3], [case.size(side - pad, 18), side, stride, pad]).axes[0]
        };
        let axes = (0..2).map(axis).collect();
        convolve(case, &Convolution { batch: case.size(1, 3), channels: groups, filters: groups, groups, axes });
    });
}

pub fn square(
    batch: usize,
    [channels, filters, groups]: [usize; 3],
    [input, kernel, stride, pad]: [usize; 4],
) -> Convolution {
    let axis = Axis { input, output: (input + 2 * pad - kernel) / stride + 1, kernel, stride, pad, dilation: 1 };
    Convolution { batch, channels, filters, groups, axes: vec![axis; 2] }
}

/// Large enough for several blocks, chunks and tasks.
pub fn large_convolutions(bench: &mut Bench) {
    let geometries = [
        square(5, [1, 20, 1], [28, 5, 1, 0]),
        square(9, [20, 50, 1], [12, 5, 1, 0]),
        square(2, [3, 40, 1], [67, 7, 2, 3]),
        square(1, [130, 150, 1], [7, 3, 1, 1]),
        square(4, [104, 136, 1], [13, 3, 1, 1]),
        square(5, [16, 24, 1], [32, 5, 1, 2]),
        square(2, [450, 136, 1], [9, 1, 2, 0]),
        square(3, [64, 256, 1], [13, 1, 1, 0]),
        square(2, [300, 200, 1], [19, 1, 1, 0]),
        square(1, [24, 24, 24], [90, 3, 1, 1]),
        square(1, [64, 48, 2], [37, 3, 1, 1]),
        square(2, [72, 72, 72], [40, 3, 2, 1]),
        square(2, [21, 21, 21], [17, 3, 1, 1]),
        square(1, [19, 19, 19], [29, 6, 2, 2]),
    ];
    geometries.iter().for_each(|geometry| bench.compare(1, TOLERANCE, |case| convolve(case, geometry)));
}

/// Large filters on few pixels are read where they lie, with what was folded into them applied afterwards.
pub fn large_filters_with_factors(bench: &mut Bench) {
    bench.compare(24, TOLERANCE, |case| {
        let groups = case.choose(&[1, 1, 2]);
        let [channels, filters] = [case.size(60, 100), case.size(70, 130)].map(|size| size * groups);
        let geometry = match case.size(0, 3) {
            0 => square(1, [channels, filters, groups], [case.size(13, 16), 3, 1, 1]),
            1 => square(case.size(1, 2), [8 * channels, filters, groups], [case.size(1, 10), 1, 2, 0]),
            _ => square(
                case.size(1, 2),
                [channels, filters, groups],
                [case.size(3, 7), 3, case.size(1, 2), case.size(0, 1)],
            ),
        };
        convolve_with_factors(case, &geometry);
    });
}

fn convolve_with_factors(case: &Case, geometry: &Convolution) {
    let per_filter = || case.stable(&[1, geometry.filters, 1, 1]);
    let mut output =
        case.source(&geometry.input_shape()).convolve(case.stable(&geometry.filter_shape()), None, geometry);
    for _ in 0..case.size(0, 2) {
        output = output * if case.flip() { per_filter() } else { per_filter().exp() } + per_filter();
    }
    case.output_with_epilogue(output);
}

/// A net with many weights keeps no packed filters for few pixels, and packs them piece by piece.
pub fn filters_of_a_large_net(bench: &mut Bench) {
    const WEIGHTS: usize = (16 << 20) + 1;
    bench.backends.truncate(2);
    bench.compare(1, TOLERANCE, |case| {
        case.output(case.given(&[WEIGHTS], vec![1.0; WEIGHTS]).slice(0, 0, 1));
        let geometries = [
            square(1, [600, 70, 1], [14, 1, 1, 0]),
            square(2, [140, 150, 2], [19, 3, 2, 1]),
            square(1, [5, 9, 1], [9, 2, 1, 3]),
        ];
        geometries.iter().cycle().take(9).for_each(|geometry| convolve_with_factors(case, geometry));
    });
}

/// The shapes for which Winograd's method is chosen: few tiles and many, with every kind of border.
pub fn dense_small_windows(bench: &mut Bench) {
    bench.compare(40, TOLERANCE, |case| {
        let (kernel, groups, most) = (case.choose(&[3, 5]), case.choose(&[1, 1, 2]), case.choose(&[12, 12, 24]));
        let axis = |_| {
            let (output, pad) = (case.size(7, most), case.size(0, kernel - 1));
            Axis { input: output + kernel - 1 - 2 * pad, output, kernel, stride: 1, pad, dilation: 1 }
        };
        let [channels, filters] = [(); 2].map(|()| case.size(12, 1200 / most / groups) * groups);
        convolve(
            case,
            &Convolution { batch: case.size(2, 4), channels, filters, groups, axes: (0..2).map(axis).collect() },
        );
    });
}

/// Against f64, Winograd's method may err 1.5 times as much as a direct sum in f32.
pub fn rounding_of_small_windows(bench: &mut Bench) {
    const SIDE: usize = 16;
    for (kernel, channels) in [(3, 8), (3, 32), (3, 64), (3, 128), (5, 8), (5, 16), (5, 31), (5, 32)] {
        let (case, geometry) = (Case::new(1), square(1, [channels, 32, 1], [SIDE + kernel - 1, kernel, 1, 0]));
        let (width, taps) = (geometry.axes[0].input, channels * kernel * kernel);
        let (image, filters) = (case.numbers(channels * width * width), case.numbers(32 * taps));
        let filter = case.given(&geometry.filter_shape(), filters.clone());
        let slot = case.output(case.given(&geometry.input_shape(), image.clone()).convolve(filter, None, &geometry));
        let (graph, contents) = case.finish();
        let results = Loaded::new(&*bench.backends[0], &graph).run(&contents).unwrap();
        let (mut own_error, mut direct_error) = (0.0, 0.0);
        for (index, &result) in results[&slot].iter().enumerate() {
            let (mut exact, mut direct) = (0.0, 0.0);
            for (tap, &weight) in filters[index / (SIDE * SIDE) * taps..][..taps].iter().enumerate() {
                let row = tap / (kernel * kernel) * width + index / SIDE % SIDE + tap / kernel % kernel;
                let pixel = image[row * width + index % SIDE + tap % kernel];
                exact += f64::from(weight) * f64::from(pixel);
                direct += weight * pixel;
            }
            own_error += (f64::from(result) - exact).powi(2);
            direct_error += (f64::from(direct) - exact).powi(2);
        }
        let ratio = (own_error / direct_error).sqrt();
        assert!(ratio <= 1.5, "{ratio} for {kernel}x{kernel} over {channels} channels");
    }
}

pub fn more_axes_and_unfolding(bench: &mut Bench) {
    bench.compare(40, TOLERANCE, |case| {
        let groups = case.size(1, 2);
        let axes = (0..case.size(2, 3)).map(|_| case.axis(2)).collect();
        let (channels, filters) = (case.size(1, 3) * groups, case.size(1, 9) * groups);
        let geometry = Convolution { batch: case.size(1, 2), channels, filters, groups, axes };
        convolve(case, &geometry);
        case.output(case.source(&geometry.input_shape()).unfold(&geometry));
        case.output(case.source(&geometry.columns_shape()).fold(&geometry));
    });
    let mut of_several_chunks = square(2, [9, 2, 1], [17, 3, 1, 1]);
    of_several_chunks.axes.push(of_several_chunks.axes[0]);
    bench.compare(1, TOLERANCE, |case| convolve(case, &of_several_chunks));
}
