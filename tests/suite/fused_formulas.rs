//! In a GPU's plans of common blocks an image crosses memory seldom, and the results are those of the plain layers.

use ferrocaffe_cuda::GpuBackend;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Precision};
use ferrocaffe_tests::nets::{self, TRAIN, input, layer, noise, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite, relative_error};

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
    for precision in [Precision::Tf32, Precision::Bf16, Precision::Fp16] {
        let name = format!("fused_formulas::inverted_residuals_in_{precision}_inference");
        suite
            .add_on(&[Executor::Fused, Executor::Cuda], &name, move |executor| inverted_residuals(executor, precision));
    }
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

/// In inference the wide images are not stored, whatever the activation, unless something else reads them.
fn inverted_residuals(executor: Executor, precision: Precision) -> Outcome {
    let block = |name: &str, bottom: &str, activation: &str, stride: usize| {
        let [wide, depthwise] = ["wide", "depthwise"].map(|part| format!("{name}/{part}"));
        let activated = |blob: &str| layer(&format!("{blob}/activation"), activation, blob, blob, "");
        convolution(&wide, bottom, "num_output: 40 kernel_size: 1")
            + &activated(&wide)
            + &convolution(
                &depthwise,
                &wide,
                &format!("num_output: 40 group: 40 kernel_size: 3 pad: 1 stride: {stride}"),
            )
            + &activated(&depthwise)
            + &convolution(name, &depthwise, POINTWISE)
    };
    let definition = input("x", &SHAPE)
        + &block("a", "x", "ReLU", 1)
        + &block("b", "a", "PReLU", 2)
        + &block("c", "b", "ReLU6", 1)
        + &block("d", "c", "ReLU", 1)
        + &convolution("side", "d/wide", POINTWISE);
    let new_net = |options| -> Outcome<Net> {
        let (net, rng) = (nets::net_with(&definition, options)?, &mut Rng::new(1));
        for storage in net.params().iter().map(|param| param.blob.data()).chain([nets::blob(&net, "x")?.data()]) {
            storage.set(&noise(rng, storage.len()))?;
        }
        (0..3).try_for_each(|_| net.forward().map(drop))?;
        Ok(net)
    };
    let (oracle, net) = (
        new_net(Executor::Reference.options())?,
        new_net(NetOptions { precision: Some(precision), ..executor.options() })?,
    );
    let steps = steps(&net, 0)?;
    let pairs = steps.iter().filter(|step| step.matches("convolve").count() == 2).count();
    let has_tf32 = executor == Executor::Fused || GpuBackend::new(0, None)?.card().has_tf32;
    assert_eq!(pairs, if has_tf32 { 3 } else { 0 }, "{steps:?}");
    for blob in ["d", "side", "b/wide"] {
        let error = relative_error(&nets::data(&net, blob)?, &nets::data(&oracle, blob)?, 0.0);
        assert!(error < if precision == Precision::Bf16 { 4e-2 } else { 5e-3 }, "{blob} is off by {error:.1e}");
    }
    if precision == Precision::Fp16 {
        // The weights fit, and the results do not.
        let filter = net.layer("a/depthwise").ok_or("it has no such layer")?.params()[0].data();
        filter.fill(6e4)?;
        refused(net.forward(), &["layer 'a/depthwise'", "fp16"])?;
    }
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
