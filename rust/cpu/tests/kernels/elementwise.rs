//! Formulas, reductions and random numbers.

use ferrocaffe_engine::ir::{Reduction, Stage, Var};
use ferrocaffe_engine::{random, shape};

use crate::harness::{Bench, Case};
use crate::windows::any_shape;

/// The shape with some axes cut to size 1.
fn narrowed(case: &Case, shape: &[usize]) -> Vec<usize> {
    shape.iter().map(|&size| if case.flip() { size } else { 1 }).collect()
}

/// Values made by exact operations from each other, from `values`, and from operands that broadcast to the shape.
fn grow<'g>(case: &'g Case, shape: &[usize], mut values: Vec<Var<'g>>) -> Vec<Var<'g>> {
    for _ in 0..case.size(1, 12) {
        let operand = || match case.size(0, 7) {
            0 => case.in_any_layout(shape),
            1 => case.source(&narrowed(case, shape)),
            2 => case.builder.constant(case.choose(&[0.0, 0.5, -2.0])),
            3 => case.builder.coordinate(shape, case.size(0, shape.len() - 1)),
            _ => case.choose(&values),
        };
        let (a, b) = (case.choose(&values), operand());
        let next = match case.size(0, 13) {
            0 => a + b,
            1 => b - a,
            2 => a * b,
            3 => a / (b.abs() + 1.0),
            4 => a.max(b),
            5 => a.min(b),
            6 => a.greater(b),
            7 => a.greater_or_equal(b),
            8 => (a * 3.0).trunc().equal(b),
            9 => a.gate(b),
            10 => a.relu().select(b, operand()),
            11 => a.abs().sqrt(),
            12 => a.greater(0.0).select(a, a * b),
            _ => b.broadcast(shape),
        };
        values.push(next);
    }
    values
}

pub fn formulas(bench: &mut Bench) {
    bench.compare(300, 0.0, |case| {
        let shape = any_shape(case);
        let values = grow(case, &shape, vec![case.in_any_layout(&shape)]);
        case.output(values[values.len() - 1]);
        case.output(case.choose(&values));
    });
}

/// As in a solver, results replace the very inputs that they are made from.
pub fn updates_in_place(bench: &mut Bench) {
    bench.compare(300, 0.0, |case| {
        let shape = any_shape(case);
        let slots = [(); 3].map(|()| case.slot(&shape, case.numbers(shape::count(&shape)), false));
        let values = grow(case, &shape, slots.map(|(value, _)| value).into());
        case.builder.output(slots[0].1, values[values.len() - 1] + slots[1].0, Stage::Main);
        slots[1..].iter().for_each(|&(_, slot)| case.builder.output(slot, case.choose(&values) * 0.5, Stage::Main));
    });
}

pub fn reductions(bench: &mut Bench) {
    bench.compare(400, 1e-5, |case| {
        let shape = any_shape(case);
        let values = case.in_any_layout(&shape).abs() * case.source(&narrowed(case, &shape)).abs() - 0.1;
        let reduction = case.choose(&[Reduction::Sum, Reduction::Max]);
        let values = if reduction == Reduction::Max && case.flip() { values.sqrt() } else { values };
        let kept = narrowed(case, &shape);
        case.output_with_epilogue(values.reduce_to(reduction, &kept));
        // The planner joins these with the first.
        for _ in 0..case.size(0, 2) {
            case.output_with_epilogue((values * case.source(&shape).abs()).reduce_to(reduction, &kept));
        }
    });
}

pub fn long_sums_are_accurate(bench: &mut Bench) {
    bench.compare(1, 3e-7, |case| {
        let tenths = case.given(&[1 << 20, 3], vec![0.1; 3 << 20]);
        case.output(tenths.sum());
        case.output(tenths.sum_along(&[0]));
    });
}

pub fn functions_are_accurate(bench: &mut Bench) {
    const COUNT: usize = 20_000;
    let special =
        [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 88.7, 88.8, -87.3, -104.0, f32::MAX, f32::MIN, f32::MIN_POSITIVE];
    let special = [&special[..], &[1e-40, -1e-40, 1e-45, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]].concat();
    let build = |case: &Case| {
        let scaled = |scale: f32| case.numbers(COUNT).into_iter().map(move |value| value * scale);
        let given = |values: Vec<f32>| case.given(&[values.len()], values);
        let magnitudes = || scaled(87.0).map(f32::exp);
        let x = given(
            magnitudes().chain(scaled(100.0)).chain(scaled(2.0)).chain(scaled(1e-3)).chain(special.clone()).collect(),
        );
        for result in [x.exp(), x.ln(), x.tanh(), x.sqrt(), x.trunc(), x.relu(), x.abs()] {
            case.output(result);
        }
        for exponent in [2.0, 0.5, -0.5, -1.0, 3.0, -0.75, 0.0] {
            case.output(x.pow(exponent));
        }
        case.output(given(magnitudes().collect()).pow(given(scaled(1.5).collect())));
        case.output(given(scaled(0.4).map(f32::exp).collect()).pow(given(scaled(250.0).collect())));
        let (a, b) =
            (case.given(&[special.len(), 1], special.clone()), case.given(&[1, special.len()], special.clone()));
        for result in
            [a.pow(b), a.max(b), a.min(b), a.gate(b), a.greater(b), a.greater_or_equal(b), a.equal(b), a.select(b, 7.0)]
        {
            case.output(result);
        }
    };
    let within_a_few_ulp = |actual: f32, expected: f32, _| {
        expected.is_finite()
            && (actual - expected).abs() <= (3.0 * f32::EPSILON * expected.abs()).max(f32::MIN_POSITIVE)
    };
    bench.compare_by(1, build, within_a_few_ulp);
}

pub fn random_numbers(bench: &mut Bench) {
    bench.compare(20, 0.0, |case| {
        // Small keys are denormal numbers, which must not be flushed.
        let key = case.given(&[2], random::key_to_elements(case.choose(&[7, 0x7FC0_0001_8000_0003, u64::MAX])).into());
        case.output(key.random(case.size(0, 9) as u32, &any_shape(case)));
    });
}
