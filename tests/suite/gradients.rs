//! One finite-difference check for every layer.

use ferrocaffe_engine::layers::registry;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Blob, Net, context};
use ferrocaffe_tests::{Executor, Outcome, Suite, nets};

use crate::samples::{DIFFERENTIABLE, OTHERS, Sample, Values};

const STEP: f32 = 1.0 / 256.0;
const TOLERANCE: f64 = 2e-3;
const PROBES_PER_BLOB: usize = 24;

const FILE_LAYERS: [&str; 7] =
    ["AnnotatedData", "Data", "DenseImageData", "HDF5Data", "HDF5Output", "ImageData", "WindowData"];
const WORK_IN_PLACE: [&str; 23] = [
    "AbsVal",
    "BatchNorm",
    "Bias",
    "BN",
    "BNLL",
    "Clip",
    "Dropout",
    "Eltwise",
    "ELU",
    "Exp",
    "ExpMax",
    "Flip",
    "Log",
    "LRN",
    "MVN",
    "NegSquare",
    "Normalize",
    "Power",
    "PReLU",
    "ReLU6",
    "Scale",
    "ShuffleChannel",
    "Swish",
];

pub fn register(suite: &mut Suite) {
    for (index, &sample) in DIFFERENTIABLE.iter().enumerate() {
        let variant = DIFFERENTIABLE[..index].iter().filter(|earlier| earlier.kind == sample.kind).count();
        let name = format!("gradients::{}_{variant}", sample.kind.to_lowercase());
        suite.add_on(&Executor::EXACT, &name, move |executor| {
            check(&sample, false, executor)?;
            if WORK_IN_PLACE.contains(&sample.kind) { check(&sample, true, executor) } else { Ok(()) }
        });
    }
    suite.add("gradients::every_layer_type_has_a_sample", || {
        let mut missing = registry::type_names();
        missing.retain(|kind| !DIFFERENTIABLE.iter().chain(OTHERS).any(|sample| sample.kind == kind));
        assert_eq!(missing, FILE_LAYERS);
        Ok(())
    });
}

/// A net whose tops, with fixed random weights, add up to one number.
struct Objective {
    net: Net,
    /// Every input and parameter, with its values.
    operands: Vec<(Blob, Vec<f32>)>,
    tops: Vec<(Blob, Vec<f32>)>,
}

impl Objective {
    fn evaluate(&self) -> Outcome<f64> {
        self.operands.iter().try_for_each(|(blob, values)| blob.data().set(values))?;
        // Random layers must draw the same numbers each time.
        context::set_random_seed(1);
        self.net.forward()?;
        let mut total = 0.0;
        for (top, weights) in &self.tops {
            total += top.data().to_vec()?.iter().zip(weights).map(|(&y, &w)| f64::from(y) * f64::from(w)).sum::<f64>();
        }
        Ok(total)
    }

    fn moved(&mut self, operand: usize, element: usize, step: f32) -> Outcome<f64> {
        let original = self.operands[operand].1[element];
        self.operands[operand].1[element] += step;
        let value = self.evaluate();
        self.operands[operand].1[element] = original;
        value
    }
}

fn check(sample: &Sample, in_place: bool, executor: Executor) -> Outcome {
    let (net, mut rng) = (nets::net(&sample.definition(in_place), executor)?, Rng::new(7));
    let inputs = net
        .inputs()
        .zip(sample.bottoms)
        .map(|(input, &(_, values))| (input.blob.clone(), values, matches!(values, Values::Any | Values::Positive)));
    let params = net.params().iter().map(|param| {
        let learns = param.lr_mult != 0.0;
        (param.blob.clone(), if learns { Values::Any } else { Values::Positive }, learns)
    });
    let (operands, has_gradient): (Vec<_>, Vec<bool>) = (inputs.chain(params))
        .map(|(blob, values, has_gradient)| ((blob.clone(), values.draw(&mut rng, &blob.shape())), has_gradient))
        .unzip();
    let mut objective = Objective { net: net.clone(), operands, tops: Vec::new() };
    objective.evaluate()?;
    for name in sample.top_names(in_place) {
        let top = nets::blob(&net, &name)?;
        objective.tops.push((top.clone(), nets::noise(&mut rng, top.count())));
    }

    let center = objective.evaluate()?;
    objective.tops.iter().try_for_each(|(top, weights)| top.diff().set(weights))?;
    net.backward()?;
    let gradients = objective.operands.iter().map(|(blob, _)| blob.diff().to_vec()).collect::<Result<Vec<_>, _>>()?;
    for (operand, gradient) in gradients.iter().enumerate().filter(|(operand, _)| has_gradient[*operand]) {
        let start = rng.below(gradient.len());
        for probe in 0..gradient.len().min(PROBES_PER_BLOB) {
            let element = (start + probe * (gradient.len() / PROBES_PER_BLOB).max(1)) % gradient.len();
            let above = (objective.moved(operand, element, STEP)? - center) / f64::from(STEP);
            let below = (center - objective.moved(operand, element, -STEP)?) / f64::from(STEP);
            // The derivative lies between the slopes on either side, even beside a kink or a jump.
            let analytic = f64::from(gradient[element]);
            let slack = TOLERANCE * analytic.abs().max(1.0);
            assert!(
                (above.min(below) - slack..=above.max(below) + slack).contains(&analytic),
                "operand {operand}, element {element}, in place {in_place}: {analytic} is not in {below} to {above}"
            );
        }
    }
    Ok(())
}
