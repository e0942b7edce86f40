//! Steps in int8 and bf16. The reference runs the same plan, and the numbers are chosen so that no sum is rounded: a
//! wrong code anywhere then shows.

use ferrocaffe_engine::ir::{Axis, Convolution, DType, Op, PoolMethod, Pooling, Quantization, Stage, Var};
use ferrocaffe_engine::{Precision, shape};

use crate::harness::{Bench, Case, Loaded};
use crate::products::square;

const TOLERANCE: f32 = 1e-6;

/// The greatest weight of each channel, whose scale is then a power of two.
const GREATEST: f32 = 127.0 / 128.0;

/// Starts a layer, whose input has this scale and any zero point in int8.
fn layer(case: &Case, scale: f32) {
    let zero_point = case.choose(&[0, 0, 3, 128, 255]);
    calibrated(case, Quantization::new(scale, zero_point).unwrap());
}

fn calibrated(case: &Case, quantization: Quantization) {
    let name = case.calibration.borrow().len().to_string();
    case.builder.enter(name.as_str().into(), Stage::Main);
    case.calibration.borrow_mut().insert(name, quantization);
}

/// Whole numbers, of which some saturate.
fn image<'g>(case: &'g Case, shape: &[usize]) -> Var<'g> {
    case.given(shape, case.numbers(shape::count(shape)).iter().map(|number| (number * 200.0).round()).collect())
}

/// `is_first` picks one weight of each output channel.
fn filter<'g>(case: &'g Case, shape: &[usize], is_first: impl Fn(usize) -> bool) -> Var<'g> {
    let weight = |(index, number): (usize, f32)| {
        if is_first(index) { GREATEST.copysign(number) } else { (number * 127.0).round() / 128.0 }
    };
    case.slot(shape, case.numbers(shape::count(shape)).into_iter().enumerate().map(weight).collect(), true).0
}

/// A product that all but copies its input, which is therefore narrow.
fn narrowed<'g>(case: &'g Case, x: Var<'g>, scale: f32) -> Var<'g> {
    let (shape, channels) = (x.shape(), x.shape()[1]);
    let weights =
        (0..channels * channels).map(|index| if index % (channels + 1) == 0 { GREATEST } else { 0.0 }).collect();
    layer(case, scale);
    let [batch, _, height, width] = shape[..] else {
        return x.matmul(false, case.slot(&[channels; 2], weights, true).0, true, None);
    };
    let axes = [height, width].map(|size| Axis { input: size, output: size, ..Axis::UNIT }).into();
    let geometry = Convolution { batch, channels, filters: channels, groups: 1, axes };
    x.convolve(case.slot(&geometry.filter_shape(), weights, true).0, None, &geometry)
}

/// An image in any dtype.
fn operand<'g>(case: &'g Case, shape: &[usize]) -> Var<'g> {
    let x = image(case, shape);
    if case.size(0, 2) == 0 {
        return x;
    }
    let x = narrowed(case, x, 1.0);
    if case.flip() {
        case.output(narrowed(case, x, 2.0));
    }
    x
}

/// Makes a value an output, mostly by way of a narrow dtype.
fn finish<'g>(case: &'g Case, value: Var<'g>) {
    case.output(if case.size(0, 3) == 0 { value } else { narrowed(case, value, case.choose(&[0.5, 4.0, 16.0])) });
}

fn with_epilogue<'g>(case: &'g Case, shape: &[usize], product: impl FnOnce(Option<Var<'g>>) -> Var<'g>) {
    let [addend, gate] = [2, 5].map(|odds| (case.size(1, odds) == 1).then(|| operand(case, shape)));
    let bias = case.flip().then(|| image(case, &shape[1..2]));
    layer(case, 1.0);
    let value = product(bias);
    let value = addend.map_or(value, |addend| value + addend);
    let value = if case.flip() { value.relu() } else { value };
    finish(case, gate.map_or(value, |gate| value.gate(gate)));
}

fn convolve(case: &Case, geometry: &Convolution) {
    let count = shape::count(&geometry.filter_shape());
    let weights = filter(case, &geometry.filter_shape(), |index| index % (count / geometry.filters) == 0);
    let x = image(case, &geometry.input_shape());
    with_epilogue(case, &geometry.output_shape(), |bias| x.convolve(weights, bias, geometry));
}

fn deconvolve(case: &Case, geometry: &Convolution) {
    let count = shape::count(&geometry.filter_shape());
    let is_first = |index| index % (count / geometry.groups) < count / geometry.filters && index % geometry.taps() == 0;
    let (weights, x) = (filter(case, &geometry.filter_shape(), is_first), image(case, &geometry.output_shape()));
    with_epilogue(case, &geometry.input_shape(), |bias| x.convolve_input_gradient(weights, bias, geometry));
}

fn any_geometry(case: &Case) -> Convolution {
    let groups = case.choose(&[1, 1, 1, 2, 3, 8]);
    let [channels, filters] = [(); 2].map(|()| case.channels().div_ceil(groups) * groups);
    let pointwise = || square(1, [1; 3], [case.size(1, 9), 1, 1, 0]).axes[0];
    let axes = if case.size(0, 3) == 0 { vec![pointwise(), pointwise()] } else { vec![case.axis(2), case.axis(3)] };
    Convolution { batch: case.size(1, 3), channels, filters, groups, axes }
}

pub fn convolutions(bench: &mut Bench) {
    bench.compare(120, TOLERANCE, |case| convolve(case, &any_geometry(case)));
}

pub fn deconvolutions(bench: &mut Bench) {
    bench.compare(60, TOLERANCE, |case| deconvolve(case, &any_geometry(case)));
}

/// Large enough for several bands, and for filters that pass by the pixels.
pub fn large_convolutions(bench: &mut Bench) {
    let geometries = [
        square(2, [3, 40, 1], [67, 7, 2, 3]),
        square(1, [192, 150, 1], [7, 3, 1, 1]),
        square(5, [16, 24, 1], [33, 3, 2, 1]),
        square(3, [64, 96, 1], [23, 1, 1, 0]),
        square(1, [1000, 260, 1], [5, 1, 1, 0]),
        square(2, [128, 128, 32], [15, 3, 1, 1]),
        square(2, [144, 24, 1], [19, 1, 2, 0]),
    ];
    for geometry in &geometries {
        bench.compare(1, TOLERANCE, |case| convolve(case, geometry));
    }
    bench.compare(1, TOLERANCE, |case| deconvolve(case, &square(3, [32, 64, 1], [20, 4, 2, 1])));
}

/// These take Winograd's method where codes are multiplied as `i16`.
pub fn dense_small_windows(bench: &mut Bench) {
    bench.compare(20, TOLERANCE, |case| {
        let axes = (0..2).map(|_| square(1, [1; 3], [case.size(9, 21), 3, 1, case.size(0, 2)]).axes[0]).collect();
        let (channels, filters) = (16 * case.size(1, 2), 15 + case.channels());
        convolve(case, &Convolution { batch: case.size(1, 3), channels, filters, groups: 1, axes });
    });
}

/// With the result in the same dtype, and no addend.
pub fn small_groups(bench: &mut Bench) {
    bench.compare(60, TOLERANCE, |case| {
        let (group, groups) = (case.choose(&[4, 8, 16, 32]), case.size(2, 9));
        let usual = || square(1, [1; 3], [case.size(3, 17), 3, case.size(1, 2), case.size(0, 2)]).axes[0];
        let axes = if case.flip() { vec![usual(), usual()] } else { vec![case.axis(2), case.axis(3)] };
        let channels = group * groups;
        let geometry = Convolution { batch: case.size(1, 3), channels, filters: channels, groups, axes };
        let weights = filter(case, &geometry.filter_shape(), |index| index % (group * geometry.taps()) == 0);
        layer(case, 1.0);
        let y = image(case, &geometry.input_shape()).convolve(weights, Some(image(case, &[channels])), &geometry);
        case.output(narrowed(case, if case.flip() { y.relu() } else { y }, case.choose(&[0.5, 4.0, 16.0])));
    });
}

/// Without AMX these take Winograd's method in f32, whose sums may round to the neighbouring bf16.
pub fn many_tiles(bench: &mut Bench) {
    let is_close = |actual: f32, expected: f32, greatest: f32| {
        (actual - expected).abs() <= expected.abs() / 128.0 + 1e-5 * greatest
    };
    let build = |case: &Case| {
        let axes = (0..2).map(|_| square(1, [1; 3], [case.size(21, 24), 3, 1, case.size(0, 2)]).axes[0]).collect();
        let geometry =
            Convolution { batch: 2, channels: case.size(64, 70), filters: case.size(32, 70), groups: 1, axes };
        convolve(case, &geometry);
    };
    bench.compare_by(6, build, is_close);
}

pub fn depthwise_convolutions(bench: &mut Bench) {
    bench.compare(100, TOLERANCE, |case| {
        let groups = case.channels() + case.choose(&[0, 0, 0, 64]);
        let usual = |most| square(1, [1; 3], [case.size(3, most), 3, case.size(1, 2), case.size(0, 2)]).axes[0];
        let axes = if case.flip() { vec![usual(9), usual(35)] } else { vec![case.axis(2), case.axis(3)] };
        let geometry = Convolution { batch: case.size(1, 2), channels: groups, filters: groups, groups, axes };
        if case.flip() {
            return convolve(case, &geometry);
        }
        let weights = filter(case, &geometry.filter_shape(), |index| index % geometry.taps() == 0);
        layer(case, 1.0);
        let y = image(case, &geometry.input_shape()).convolve(weights, Some(image(case, &[groups])), &geometry);
        finish(case, if case.flip() { y.relu() } else { y });
    });
}

pub fn matrix_products(bench: &mut Bench) {
    bench.compare(80, TOLERANCE, |case| {
        let (rows, columns, depth, is_transposed) =
            (case.channels(), case.channels(), case.channels() * case.size(1, 4), case.flip());
        let weights = match is_transposed {
            true => filter(case, &[columns, depth], |index| index % depth == 0),
            false => filter(case, &[depth, columns], |index| index < columns),
        };
        let x = image(case, &[rows, depth]);
        with_epilogue(case, &[rows, columns], |bias| x.matmul(false, weights, is_transposed, bias));
    });
}

/// The greatest codes everywhere would overflow 16-bit sums; and results and inputs far beyond the range saturate.
pub fn saturation(bench: &mut Bench) {
    bench.compare(32, TOLERANCE, |case| {
        let geometry = square(1, case.choose(&[[56, 20, 1], [48, 20, 1], [70, 70, 70], [80, 80, 5]]), [10, 3, 1, 1]);
        let [inputs, weights] = [geometry.input_shape(), geometry.filter_shape()].map(|shape| shape::count(&shape));
        let x = case.given(&geometry.input_shape(), vec![case.choose(&[255.0, 2.0_f32.powi(40)]); inputs]);
        let weights = case.slot(&geometry.filter_shape(), vec![case.choose(&[GREATEST, -GREATEST]); weights], true).0;
        calibrated(case, Quantization::new(1.0, 0).unwrap());
        let y = x.convolve(weights, None, &geometry);
        case.output(if case.flip() { y } else { narrowed(case, y, case.choose(&[1.0, 2.0_f32.powi(-40)])) });
    });
}

/// Arbitrary numbers are rounded as the reference rounds them.
pub fn rounding_of_operands(bench: &mut Bench) {
    bench.compare(20, 1e-5, |case| {
        let geometry = any_geometry(case);
        layer(case, 1.0 / 128.0);
        case.output(case.source(&geometry.input_shape()).convolve(
            case.weights(&geometry.filter_shape()),
            None,
            &geometry,
        ));
    });
}

pub fn steps_between_products(bench: &mut Bench) {
    bench.compare(100, TOLERANCE, |case| {
        let shape = [case.size(1, 2), case.channels() + case.choose(&[0, 0, 70]), case.size(2, 7), case.size(2, 7)];
        let x = operand(case, &shape);
        let value = match case.size(0, 5) {
            0 => {
                let other = operand(case, &[shape[0], case.channels(), shape[2], shape[3]]);
                case.builder.concat(&[x, other, x], 1)
            }
            1 => (x * image(case, &[1, shape[1], 1, 1]).sign() + operand(case, &shape)).relu(),
            2 => x.max(0.0).min(case.choose(&[6.0, 5000.0])),
            5 => {
                let [mean, factor, offset] = [(); 3].map(|()| image(case, &[1, shape[1], 1, 1]));
                let value = (x - mean * 0.5) * factor * (1.0 / 64.0) + offset;
                if case.flip() { value.relu() } else { offset - value }
            }
            choice => {
                // Averages of four are exact.
                let (method, kernel) =
                    if choice == 3 { (PoolMethod::Max, case.size(1, 2) + 1) } else { (PoolMethod::Average, 2) };
                let (stride, pad) = (case.size(1, 2), kernel - 2);
                let [rows, columns] =
                    [shape[2], shape[3]].map(|size| square(1, [1; 3], [size, kernel, stride, pad]).axes[0]);
                let pooled = x.pool(&Pooling { method, batch: shape[0], channels: shape[1], rows, columns }, None).0;
                if case.flip() { pooled.relu() } else { pooled }
            }
        };
        finish(case, value);
    });
}

/// Both gradients, and a sum for each channel, as training has them.
pub fn gradients(bench: &mut Bench) {
    let build = |case: &Case, geometry: &Convolution| {
        case.trains.set(true);
        let small = |shape: &[usize]| {
            case.given(shape, case.numbers(shape::count(shape)).iter().map(|number| (number * 9.0).round()).collect())
        };
        let (x, dy, weights) =
            (small(&geometry.input_shape()), small(&geometry.output_shape()), small(&geometry.filter_shape()));
        case.output_with_epilogue(x.convolve_filter_gradient(dy, geometry));
        case.output(dy.convolve_input_gradient(weights, None, geometry).sum_per_channel());
    };
    bench.compare(40, TOLERANCE, |case| {
        let Convolution { channels, filters, groups, .. } = any_geometry(case);
        let (channels, filters, groups) = (channels + 16 * groups, filters + 16 * groups, groups);
        build(case, &Convolution { channels, filters, groups, ..any_geometry(case) });
    });
    for geometry in [
        square(3, [32, 16, 1], [30, 3, 1, 1]),
        square(4, [300, 140, 1], [5, 1, 1, 0]),
        square(7, [100, 40, 1], [7, 3, 2, 1]),
    ] {
        bench.compare(1, TOLERANCE, |case| build(case, &geometry));
    }
}

/// A residual block with a ReLU6, pooling and a Concat has no image in f32 between its first and its last step.
pub fn images_stay_narrow(bench: &mut Bench) {
    let case = Case::new(0);
    case.trains.set(false);
    let convolve = |x, channels| {
        let geometry = square(1, [channels, 32, 1], [8, 3, 1, 1]);
        calibrated(&case, Quantization::covering(0.0, 6.0));
        Var::convolve(x, case.stable(&geometry.filter_shape()), None, &geometry)
    };
    let first = convolve(case.source(&[1, 3, 8, 8]), 3).relu();
    let sum = (convolve(convolve(first, 32).max(0.0).min(6.0), 32) + first).relu();
    let axis = square(1, [1; 3], [8, 3, 1, 1]).axes[0];
    let pooled =
        sum.pool(&Pooling { method: PoolMethod::Max, batch: 1, channels: 32, rows: axis, columns: axis }, None).0;
    case.output(convolve(case.builder.concat(&[sum, pooled], 1), 64));
    let plan = Loaded::at(&*bench.backends[0], &case.finish().0, bench.precision).plan;
    let steps: Vec<_> = plan.steps[plan.stage(Stage::Main)].iter().map(|step| &step.node).collect();
    let is_int8 = bench.precision == Precision::Int8;
    for node in &steps[..steps.len() - 2] {
        let dtype = plan.tensor(node.outputs[0]).dtype;
        assert!(if is_int8 { matches!(dtype, DType::Quantized(_)) } else { dtype == DType::Bf16 }, "{plan}");
    }
    assert_eq!(steps.iter().filter(|node| matches!(node.op, Op::Map(_))).count(), usize::from(!is_int8), "{plan}");
}
