//! Pooling, normalisation, softmax, copies and indexing.

use ferrocaffe_engine::ir::{Axis, Lrn, PoolMethod, Pooling};
use ferrocaffe_engine::shape;

use crate::harness::{Bench, Case};

fn geometry(case: &Case, method: PoolMethod) -> Pooling {
    // Caffe rounds the number of windows up, which can leave the last one empty.
    let [rows, columns] =
        [case.axis(1), case.axis(1)].map(|axis| Axis { output: axis.output + case.size(0, 1), ..axis });
    Pooling { method, batch: case.size(1, 4), channels: case.channels() * case.choose(&[1, 1, 5]), rows, columns }
}

pub fn pooling(bench: &mut Bench) {
    bench.compare_by(
        300,
        |case| {
            let geometry = geometry(case, case.choose(&[PoolMethod::Max, PoolMethod::Average, PoolMethod::Stochastic]));
            let shape = geometry.input_shape();
            // Few values make many ties.
            let values = [0.0, 1.0, -1.0, 0.5, 0.25, -2.0, f32::NAN, f32::NEG_INFINITY];
            let values = &values[..if geometry.method == PoolMethod::Max { 8 } else { 6 }];
            let input = case.given(&shape, (0..shape::count(&shape)).map(|_| case.choose(values)).collect());
            let fractions =
                (geometry.method == PoolMethod::Stochastic).then(|| case.source(&geometry.output_shape()).abs());
            let (pooled, argmax) = input.pool(&geometry, fractions);
            case.output_with_epilogue(pooled);
            if case.size(0, 3) > 0 {
                case.output_with_epilogue(case.source(&pooled.shape()).pool_gradient(&geometry, argmax));
            }
            argmax.filter(|_| case.size(0, 3) == 0).map(|argmax| case.output(argmax));
        },
        |actual, expected, _| (actual - expected).abs() <= 3e-6,
    );
}

pub fn pooling_gradients_with_any_argmax(bench: &mut Bench) {
    bench.compare(40, 1e-6, |case| {
        let geometry = geometry(case, PoolMethod::Max);
        let shape = geometry.output_shape();
        let values = [0.0, 1.0, 2.0, 7.0, 0.5, -1.0, 1e30, f32::NAN];
        let argmax = case.given(&shape, (0..shape::count(&shape)).map(|_| case.choose(&values)).collect());
        case.output(case.source(&shape).pool_gradient(&geometry, Some(argmax)));
    });
}

pub fn normalisation(bench: &mut Bench) {
    bench.compare(80, 2e-6, |case| {
        let shape = [case.size(1, 3), case.channels(), case.size(1, 9), case.size(1, 9)];
        let (size, beta) = (case.choose(&[1, 3, 5, 9, 41]), case.choose(&[0.75, 0.75, 0.5, 1.3]));
        let lrn = Lrn { size, alpha: case.choose(&[1e-4, 2.0]), beta, k: case.choose(&[1.0, 2.0]) };
        let input = case.source(&shape);
        case.output_with_epilogue(input.lrn(lrn));
        case.output_with_epilogue(input.lrn_gradient(case.source(&shape), lrn));
    });
}

/// Up to five axes, of which one may be long.
pub fn any_shape(case: &Case) -> Vec<usize> {
    let mut shape: Vec<usize> = (0..case.choose(&[1, 2, 3, 4, 4, 4, 5])).map(|_| case.size(1, 6)).collect();
    let long = case.size(0, shape.len() - 1);
    shape[long] = case.channels() * if shape.len() < 5 { case.choose(&[1, 1, 1, 19]) } else { 1 };
    shape
}

pub fn softmax(bench: &mut Bench) {
    let build = |case: &Case| {
        let shape = if case.size(0, 3) == 0 { vec![case.size(1, 70), case.size(1, 13)] } else { any_shape(case) };
        let scores = case.source(&shape) * case.choose(&[1.0, 30.0]) + case.choose(&[0.0, -500.0, 500.0]);
        case.output(scores.softmax(case.size(0, shape.len() - 1)));
    };
    bench.compare_by(100, build, |actual, expected, _| (actual - expected).abs() <= 2e-6 * expected);
}

pub fn copies(bench: &mut Bench) {
    bench.compare(300, 0.0, |case| {
        let shape = any_shape(case);
        let change = |size: usize| match case.size(0, 2) {
            0 => (case.size(0, 8) as isize - 4, case.size(1, size + 3)),
            _ => (0, size),
        };
        let (offsets, window): (Vec<isize>, Vec<usize>) = shape.iter().copied().map(change).unzip();
        case.output_with_epilogue(case.through_any_layout(case.in_any_layout(&shape).window(&offsets, &window)));
    });
}

pub fn concatenation(bench: &mut Bench) {
    bench.compare(100, 0.0, |case| {
        let mut shape = any_shape(case);
        let axis = case.size(0, shape.len() - 1);
        let part = |_| {
            shape[axis] = case.size(1, 20);
            case.in_any_layout(&shape)
        };
        let parts: Vec<_> = (0..case.size(2, 4)).map(part).collect();
        case.output(case.builder.concat(&parts, axis));
    });
}

pub fn gathering_and_scattering(bench: &mut Bench) {
    bench.compare(60, 1e-6, |case| {
        let (rows, columns, count) = (case.channels(), case.channels() * case.size(1, 9), case.channels());
        let index =
            |_| case.choose(&[case.size(0, rows) as f32, case.size(0, rows) as f32 + 0.5, -0.5, -1.0, 1e30, f32::NAN]);
        let indices = case.given(&[count], (0..count).map(index).collect());
        case.output(case.source(&[rows, columns]).gather(indices));
        case.output(case.source(&[count, columns]).scatter(indices, rows));
    });
}

pub fn ranking(bench: &mut Bench) {
    bench.compare(100, 0.0, |case| {
        let shape = any_shape(case);
        let value =
            |_| case.choose(&[0.0, -0.0, case.size(0, 9) as f32 - 5.0, f32::NAN, f32::NEG_INFINITY, f32::INFINITY]);
        let axis = case.size(0, shape.len() - 1);
        let (values, positions) =
            case.given(&shape, (0..shape::count(&shape)).map(value).collect()).top_k(axis, case.size(1, shape[axis]));
        case.output(values);
        case.flip().then(|| case.output(positions));
    });
}
