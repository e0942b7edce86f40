//! BatchNorm on the narrow side of a widening convolution gives the reference's answers, whatever surrounds it.

use std::sync::Arc;

use ferrocaffe_cuda::TARGET;
use ferrocaffe_engine::plan::Target;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Precision};
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN, input, layer, noise, pick};
use ferrocaffe_tests::{Executor, Outcome, Retargeted, Suite, relative_error};

const SEEDS: u64 = 40;

pub fn register(suite: &mut Suite) {
    suite.add_on(&[Executor::Fused, Executor::GpuTf32], "covariance::random_blocks", random_blocks);
    suite.add("covariance::a_residual_block_never_stores_the_wide_image_or_its_gradient", residual_block);
}

/// Plans that take this way at any size.
fn eager_options(executor: Executor) -> Outcome<NetOptions> {
    let backend = executor.options().backend.map_or_else(|| ferrocaffe_cuda::backend(0), Ok)?;
    let target = Target { normalises_by_covariance: |geometry| geometry.filters > geometry.channels, ..TARGET };
    let backend = Arc::new(Retargeted(backend, target));
    Ok(NetOptions { backend: Some(backend), precision: Some(Precision::Tf32), device: None })
}

fn pointwise(name: &str, bottom: &str, filters: usize, has_bias: bool) -> String {
    let settings = format!("convolution_param {{ num_output: {filters} kernel_size: 1 bias_term: {has_bias} }}");
    layer(name, "Convolution", bottom, name, &settings)
}

/// A convolution `name`, and what normalises it into `name/out`.
fn widening(name: &str, bottom: &str, filters: usize, rng: &mut Rng) -> String {
    let (out, scale) = (format!("{name}/out"), pick(rng, &[None, Some(false), Some(true), Some(true)]));
    let scaled = |has_bias| {
        layer(&format!("{name}/scale"), "Scale", &out, &out, &format!("scale_param {{ bias_term: {has_bias} }}"))
    };
    pointwise(name, bottom, filters, rng.below(2) == 0)
        + &layer(&format!("{name}/bn"), "BatchNorm", name, &out, "")
        + &scale.map(scaled).unwrap_or_default()
}

/// A net from `x` to `y`, and whether it must be rewritten. It has no kink that TF32 could tip.
fn random_block(rng: &mut Rng) -> (String, bool) {
    let (channels, filters) = pick(rng, &[(3, 10), (8, 32), (12, 16)]);
    let start = FORCE_BACKWARD.to_owned()
        + TRAIN
        + &input("x", &[3, channels, pick(rng, &[4, 9]), 5])
        + &widening("wide", "x", filters, rng);
    let summed_with = |other: &str| {
        layer("sum", "Eltwise", &format!("wide/out {other}"), "sum", "") + &layer("y", "TanH", "sum", "y", "")
    };
    let (end, is_rewritten) = match rng.below(7) {
        0 => (layer("y", "TanH", "wide/out", "y", ""), true),
        1 => (pointwise("skip", "x", filters, true) + &summed_with("skip"), true),
        2 => (widening("skip", "x", filters, rng) + &summed_with("skip/out"), true),
        3 => (pointwise("y", "wide/out", 4, true), true),
        4 => (widening("wider", "wide/out", 40, rng) + &layer("y", "TanH", "wider/out", "y", ""), false),
        5 => (summed_with("wide"), false),
        _ => (layer("y", "Eltwise", "wide/out wide", "y", "eltwise_param { operation: PROD }"), false),
    };
    (start + &end, is_rewritten)
}

fn has_moments(net: &Net) -> Outcome<bool> {
    Ok(net.latest_plan()?.ok_or("no pass has run")?.steps.iter().any(|step| step.node.moments().is_some()))
}

/// The output, all gradients, the stored statistics, and last what the plan has dropped.
fn results(net: &Net, seed: u64, inspect: impl FnOnce() -> Outcome) -> Outcome<Vec<Vec<f32>>> {
    let mut rng = Rng::new(seed);
    let [x, y, wide] = [nets::blob(net, "x")?, nets::blob(net, "y")?, nets::blob(net, "wide")?];
    for storage in net.params().iter().map(|param| param.blob.data()).chain([y.diff()]) {
        storage.set(&noise(&mut rng, storage.len()))?;
    }
    x.data().set(&noise(&mut rng, x.count()).iter().map(|value| value + 2.0).collect::<Vec<_>>())?;
    for _ in 0..3 {
        match seed % 2 {
            0 => drop(net.forward_backward()?),
            _ => net.forward().and_then(|_| net.backward())?,
        }
    }
    inspect()?;
    let params = net.params().iter().flat_map(|param| [param.blob.data(), param.blob.diff()]);
    let storages = [y.data(), x.diff()].into_iter().chain(params).chain([wide.data(), wide.diff()]);
    storages.map(|storage| Ok(storage.to_vec()?)).collect()
}

fn random_blocks(executor: Executor) -> Outcome {
    let tolerance = if executor.is_gpu() { 5e-3 } else { 1e-4 };
    for seed in 0..SEEDS {
        let (source, is_rewritten) = random_block(&mut Rng::new(seed));
        let (net, oracle) =
            (nets::net_with(&source, eager_options(executor)?)?, nets::net(&source, Executor::Reference)?);
        let check_plan = || match is_rewritten && has_moments(&net)? {
            true => Err(format!("seed {seed} was not rewritten:\n{source}").into()),
            false => Ok(()),
        };
        let (actual, expected) = (results(&net, seed, check_plan)?, results(&oracle, seed, || Ok(()))?);
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            // A bias before BatchNorm has no gradient but rounding.
            let is_rounding = expected.iter().all(|value| value.abs() < 1e-2);
            let error = relative_error(actual, expected, if is_rounding { 10.0 } else { 0.0 });
            assert!(error <= tolerance, "seed {seed}: result {index} is off by {error:.1e} in\n{source}");
        }
    }
    Ok(())
}

fn residual_block() -> Outcome {
    const WIDE: usize = 2 * 32 * 12 * 12;
    let normalised = |name: &str| {
        layer(&format!("{name}/bn"), "BatchNorm", name, name, "")
            + &layer(&format!("{name}/scale"), "Scale", name, name, "scale_param { bias_term: true }")
    };
    let source = TRAIN.to_owned()
        + &input("x", &[2, 32, 12, 12])
        + &(pointwise("narrow", "x", 4, false)
            + &normalised("narrow")
            + &layer("relu", "ReLU", "narrow", "narrow", ""))
        + &(pointwise("wide", "narrow", 32, false) + &normalised("wide"))
        + &(layer("sum", "Eltwise", "x wide", "sum", "") + &layer("out", "ReLU", "sum", "sum", ""))
        + &pointwise("y", "sum", 4, false)
        + &layer("loss", "Reduction", "y", "loss", "loss_weight: 1");
    let net = nets::net_with(&source, eager_options(Executor::Fused)?)?;
    net.forward_backward()?;
    let plan = net.latest_plan()?.ok_or("no pass has run")?;
    let writers = plan.steps.iter().filter(|step| step.node.outputs.iter().any(|&v| plan.tensor(v).count() >= WIDE));
    let writers: Vec<String> = writers.map(|step| step.node.summary()).collect();
    assert_eq!(writers, ["copy", "convolve+bias+add+relu", "convolve-input-gradient+gate"], "{plan}");
    Ok(())
}
