//! Inference in fp16 is close to the reference, and no overflow is silent.

use std::sync::Arc;

use ferrocaffe_cuda::{AlgoFamily, GpuBackend};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Precision};
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, input, layer, noise, refused};
use ferrocaffe_tests::{Executor, Need, Outcome, Suite, relative_error};

/// Each stored image is rounded by up to 5e-4.
const TOLERANCE: f64 = 5e-3;

pub fn register(suite: &mut Suite) {
    suite.add_on(&[Executor::Fused, Executor::Gpu], "fp16::inference", |executor| inference(executor.options()));
    for family in [AlgoFamily::Cudnn, AlgoFamily::CudnnFused, AlgoFamily::CublasLt, AlgoFamily::ImplicitGemm] {
        suite.add_needing(&[Need::Cuda], &format!("fp16::inference::gpu_{family:?}"), move || {
            inference(NetOptions { backend: Some(Arc::new(GpuBackend::new(0, Some(family))?)), ..Default::default() })
        });
    }
}

/// `force_backward` is in many deploy nets, and must not make their forward pass keep anything for gradients.
fn new_net(options: NetOptions) -> Outcome<Net> {
    let convolution = |name, bottom, settings| {
        layer(name, "Convolution", bottom, name, &format!("convolution_param {{ {settings} }}"))
            + &layer(&format!("{name}_relu"), "ReLU", name, name, "")
    };
    let definition = FORCE_BACKWARD.to_owned()
        + &input("x", &[2, 3, 23, 19])
        + &convolution("thin", "x", "num_output: 16 kernel_size: 5 stride: 2 pad: 1")
        + &convolution("wide", "thin", "num_output: 32 kernel_size: 3 pad: 1")
        + &convolution("pointwise", "wide", "num_output: 16 kernel_size: 1")
        + &layer("sum", "Eltwise", "thin pointwise", "sum", "")
        + &layer("lrn", "LRN", "sum", "lrn", "")
        + &layer("tanh", "TanH", "sum", "tanh", "")
        + &layer("both", "Concat", "lrn tanh", "both", "")
        + &layer("pool", "Pooling", "both", "pool", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }")
        + &convolution("depthwise", "pool", "num_output: 32 kernel_size: 3 group: 32")
        + &layer("scores", "InnerProduct", "depthwise", "scores", "inner_product_param { num_output: 9 }");
    let (net, rng) = (nets::net_with(&definition, options)?, &mut Rng::new(1));
    for storage in net.params().iter().map(|param| param.blob.data()).chain([nets::blob(&net, "x")?.data()]) {
        storage.set(&noise(rng, storage.len()))?;
    }
    Ok(net)
}

fn inference(options: NetOptions) -> Outcome {
    let net = new_net(NetOptions { precision: Some(Precision::Fp16), ..options })?;
    let oracle = new_net(Executor::Reference.options())?;
    oracle.forward()?;
    let agrees = || -> Outcome {
        net.forward()?;
        let error = relative_error(&nets::data(&net, "scores")?, &nets::data(&oracle, "scores")?, 0.0);
        assert!(error > 1e-6 && error < TOLERANCE, "the scores are off by {error:.1e}");
        Ok(())
    };
    (0..3).try_for_each(|_| agrees())?;
    let plan = net.latest_plan()?.ok_or("no pass has run")?.to_string();
    let is_in_fp16 = |op: &str| plan.lines().any(|line| line.contains(op) && line.contains("fp16"));
    // A back end without views copies the inputs of Concat.
    let concat = if plan.contains(" view") { " view" } else { "concat(" };
    assert!(["convolve", concat, "pool("].into_iter().all(is_in_fp16), "{plan}");
    refused(net.backward(), &["fp16 is for inference"])?;

    // The weights fit, and the results do not. Each layer is followed by ReLU, which could hide that.
    let parameter = |name: &str| net.layer(name).map(|layer| layer.params()[0].data()).ok_or("it has no such layer");
    for (name, storage, factor) in [
        ("thin", nets::blob(&net, "x")?.data(), 1e6),
        ("thin", parameter("thin")?, 3e4),
        ("wide", parameter("wide")?, 3e4),
        ("pointwise", parameter("pointwise")?, 3e4),
        ("depthwise", parameter("depthwise")?, 3e4),
        ("wide", parameter("wide")?, f32::NAN),
    ] {
        let values = storage.to_vec()?;
        storage.write(|values| values.iter_mut().for_each(|value| *value *= factor))?;
        refused(net.forward(), &[&format!("layer '{name}"), "fp16"])?;
        storage.set(&values)?;
        agrees()?;
    }
    Ok(())
}
