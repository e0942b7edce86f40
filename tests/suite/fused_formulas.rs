//! In a GPU's plans of common blocks an image crosses memory seldom, and the results are those of the plain layers.

use ferrocaffe_engine::{Net, NetOptions, Precision};
use ferrocaffe_tests::nets::{TRAIN, input, layer};
use ferrocaffe_tests::{Executor, Outcome, Suite};

use crate::fusion::{agrees_with_the_reference, convolution, normalised, relu, steps};

const SHAPE: [usize; 4] = [8, 16, 12, 12];

/// A quarter of the input: the smallest image.
const IMAGE_COUNT: usize = 8 * 16 * 6 * 6;

const POINTWISE: &str = "num_output: 16 kernel_size: 1 bias_term: false";
const WINDOW: &str = "num_output: 16 kernel_size: 3 pad: 1 bias_term: false";

pub fn register(suite: &mut Suite) {
    let executors = [Executor::Fused, Executor::Gpu];
    suite.add_on(&executors, "fused_formulas::bottleneck", bottleneck);
    suite.add_on(&executors, "fused_formulas::inverted_residual", inverted_residual);
    suite.add_on(&executors, "fused_formulas::dense_block", dense_block);
    suite.add_on(&executors, "fused_formulas::fire_module", fire_module);
}

fn unit(name: &str, bottom: &str, settings: &str) -> String {
    convolution(name, bottom, settings) + &normalised(name) + &relu(name)
}

/// Checks the net in fp32. For the simulated GPU, returns its steps over images in TF32, where it fuses most.
fn checked_steps(layers: &str, top: &str, executor: Executor) -> Outcome<Option<Vec<String>>> {
    let definition = TRAIN.to_owned() + &input("x", &SHAPE) + layers;
    let top_layer = "reduction_param { operation: SUMSQ coeff: 0.01 } loss_weight: 1";
    let definition = definition + &layer("loss", "Reduction", top, "loss", top_layer);
    let check = |precision| -> Outcome<Net> {
        let options = NetOptions { precision: Some(precision), ..executor.options() };
        agrees_with_the_reference(&definition, top, options, 1e-3)
    };
    check(Precision::Fp32)?;
    (executor == Executor::Fused).then(|| steps(&check(Precision::Tf32)?, IMAGE_COUNT)).transpose()
}

fn count(steps: &[String], starting: &str) -> usize {
    steps.iter().filter(|step| step.starts_with(starting)).count()
}

fn bottleneck(executor: Executor) -> Outcome {
    let layers = unit("a", "x", POINTWISE) + &unit("b", "a", WINDOW) + &unit("c", "b", POINTWISE);
    let Some(steps) = checked_steps(&layers, "c", executor)? else { return Ok(()) };
    // Two maps are steps of their own: the first layer's gradient, which no input gradient computes, and the image that
    // is computed again for the 3x3 wgrad, since it is a large part of so small a net.
    assert_eq!(["map ", "moments", "map>convolve+moments"].map(|kind| count(&steps, kind)), [2, 0, 2], "{steps:?}");
    Ok(())
}

fn inverted_residual(executor: Executor) -> Outcome {
    let layers = unit("a", "x", POINTWISE)
        + &unit("b", "a", &format!("{WINDOW} group: 16 stride: 2"))
        + &convolution("c", "b", POINTWISE);
    let Some(steps) = checked_steps(&layers, "c", executor)? else { return Ok(()) };
    let both_gradients = "map>convolve-input-gradient>reduce>map>convolve-filter-gradient";
    assert_eq!(["map ", "moments", both_gradients].map(|kind| count(&steps, kind)), [1, 0, 1], "{steps:?}");
    Ok(())
}

/// Each layer normalises all channels so far, and adds its own to them.
fn dense_block(executor: Executor) -> Outcome {
    let mut layers = convolution("all0", "x", WINDOW);
    for index in 0..3 {
        let [all, normal, new] = ["all", "normal", "new"].map(|name| format!("{name}{index}"));
        layers += &layer(&normal, "BatchNorm", &all, &normal, "");
        layers += &(relu(&normal) + &convolution(&new, &normal, WINDOW));
        layers += &layer(&format!("join{index}"), "Concat", &format!("{all} {new}"), &format!("all{}", index + 1), "");
    }
    let Some(steps) = checked_steps(&(layers + &convolution("y", "all3", POINTWISE)), "y", executor)? else {
        return Ok(());
    };
    assert_eq!(["concat", "moments", "map>convolve+moments"].map(|kind| count(&steps, kind)), [0, 0, 2], "{steps:?}");
    Ok(())
}

fn fire_module(executor: Executor) -> Outcome {
    let rectified = |name, bottom, settings| convolution(name, bottom, settings) + &relu(name);
    let layers = rectified("squeezed", "x", POINTWISE)
        + &rectified("narrow", "squeezed", POINTWISE)
        + &rectified("wide", "squeezed", WINDOW)
        + &layer("both", "Concat", "narrow wide", "both", "")
        + &convolution("y", "both", POINTWISE);
    let Some(steps) = checked_steps(&layers, "y", executor)? else { return Ok(()) };
    // The one copy lays out the input.
    assert_eq!(["concat", "copy", "map "].map(|kind| count(&steps, kind)), [0, 1, 0], "{steps:?}");
    Ok(())
}
