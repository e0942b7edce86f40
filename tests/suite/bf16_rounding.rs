//! What a GPU must not round to bf16, and what it must: around BatchNorm of channels far from zero, and in averages.

use std::sync::Arc;

use ferrocaffe_cuda::{AlgoFamily, GpuBackend};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{NetOptions, Precision};
use ferrocaffe_tests::nets::{self, TRAIN, input, layer};
use ferrocaffe_tests::{Executor, Need, Outcome, Suite, relative_error};
use libtest_mimic::Completion;

const ITEMS: usize = 4;
const CHANNELS: usize = 16;
const SIDE: usize = 12;
const SHAPE: [usize; 4] = [ITEMS, CHANNELS, SIDE, SIDE];

/// Each net takes the next variant of the preferred family.
const NETS: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Convolution {
    kernel: usize,
    groups: usize,
}

const CONVOLUTIONS: [Convolution; 3] = [
    Convolution { kernel: 1, groups: 1 },
    Convolution { kernel: 3, groups: 1 },
    Convolution { kernel: 3, groups: CHANNELS },
];

impl Convolution {
    fn fan_in(self) -> usize {
        self.kernel * self.kernel * CHANNELS / self.groups
    }

    fn layer(self, fillers: &str) -> String {
        let Self { kernel, groups } = self;
        let settings = format!("num_output: {CHANNELS} kernel_size: {kernel} pad: {} group: {groups}", kernel / 2);
        layer("y", "Convolution", "x", "y", &format!("convolution_param {{ {settings} {fillers} }}"))
    }
}

type Test = fn(Convolution, NetOptions) -> Outcome;

pub fn register(suite: &mut Suite) {
    use AlgoFamily::*;
    let tests: [(&str, Test); _] = [
        ("moments_are_of_the_stored_image", stored_moments),
        ("a_folded_mean_keeps_its_digits", folded_mean),
        ("an_output_of_averages_keeps_its_digits", averages),
    ];
    for (name, test) in tests {
        suite.add_on(&[Executor::Fused], &format!("bf16_rounding::{name}"), move |executor| {
            let options = NetOptions { precision: Some(Precision::Bf16), ..executor.options() };
            CONVOLUTIONS.into_iter().try_for_each(|convolution| test(convolution, options.clone()))
        });
        for family in [Depthwise, Cudnn, CudnnFused, CublasLt, ImplicitGemm, Pipelined] {
            let name = format!("bf16_rounding::{name}::gpu_{family:?}");
            suite.add_skippable(&[Need::Cuda], &name, move || preferring(family, test));
        }
    }
}

fn preferring(family: AlgoFamily, test: Test) -> Outcome<Completion> {
    let gpu = Arc::new(GpuBackend::new(0, Some(family))?);
    if !gpu.supports(family, Precision::Bf16) {
        return Ok(Completion::ignored_with("the card cannot run this family"));
    }
    let options = NetOptions { backend: Some(gpu.clone()), precision: Some(Precision::Bf16), device: None };
    CONVOLUTIONS.repeat(NETS).into_iter().try_for_each(|convolution| test(convolution, options.clone()))?;
    assert!(!family.is_ours() || gpu.preferred_steps() > 0, "{family:?} ran no step");
    Ok(Completion::Completed)
}

/// Near 300 the steps of bf16 are 2, so rounding adds a third to a variance of 1.
fn stored_moments(convolution: Convolution, options: NetOptions) -> Outcome {
    // Of bf16 near 1, to which the output is rounded too.
    const STEP: f32 = 1.0 / 128.0;
    let fillers = "bias_filler { value: 300 }";
    let text = [TRAIN, &input("x", &SHAPE), &convolution.layer(fillers), &layer("norm", "BatchNorm", "y", "y", "")];
    let net = nets::net_with(&text.concat(), options)?;
    let mut rng = Rng::new(1);
    nets::blob(&net, "x")?.data().write(|x| x.fill_with(|| rng.normal()))?;
    let weight = (convolution.fan_in() as f32).sqrt().recip();
    net.params()[0].blob.data().write(|filter| filter.fill_with(|| weight.copysign(rng.normal())))?;
    net.forward()?;
    let y = nets::data(&net, "y")?;
    for channel in 0..CHANNELS {
        let values = || y.chunks(SIDE * SIDE).skip(channel).step_by(CHANNELS).flatten();
        let [mean, square] =
            [1, 2].map(|power| values().map(|value| value.powi(power)).sum::<f32>() / values().count() as f32);
        assert!(mean.abs() < STEP / 2.0 && (square - 1.0).abs() < STEP, "{convolution:?} gives {mean} and {square}");
    }
    Ok(())
}

/// The convolution's sum is exact in bf16, and the mean would round to 290.
fn folded_mean(convolution: Convolution, options: NetOptions) -> Outcome {
    const SUM: usize = 288;
    const MEAN: f32 = 289.25;
    let fillers = format!("weight_filler {{ value: {} }} bias_term: false", SUM / convolution.fan_in());
    let norm = layer("norm", "BatchNorm", "y", "y", "batch_norm_param { use_global_stats: true eps: 0 }");
    let net = nets::net_with(&[input("x", &SHAPE), convolution.layer(&fillers), norm].concat(), options)?;
    nets::blob(&net, "x")?.data().fill(1.0)?;
    for (param, value) in net.params()[1..].iter().zip([MEAN, 1.0, 1.0]) {
        param.blob.data().fill(value)?;
    }
    net.forward()?;
    for plane in nets::data(&net, "y")?.chunks(SIDE * SIDE) {
        assert_eq!(plane[SIDE + 1], SUM as f32 - MEAN, "{convolution:?}");
    }
    Ok(())
}

/// The convolution's sums are exact in bf16, and their ninths are not.
fn averages(convolution: Convolution, options: NetOptions) -> Outcome {
    let pool = layer("pool", "Pooling", "y", "pool", "pooling_param { pool: AVE kernel_size: 3 stride: 3 }");
    let text = [input("x", &SHAPE), convolution.layer("weight_filler { value: 1 }"), pool].concat();
    let pooled = |options| {
        let (net, mut rng) = (nets::net_with(&text, options)?, Rng::new(1));
        nets::blob(&net, "x")?.data().write(|x| x.fill_with(|| rng.below(2) as f32))?;
        net.forward()?;
        nets::data(&net, "pool")
    };
    let error = relative_error(&pooled(options)?, &pooled(Executor::Reference.options())?, 0.0);
    assert!(error < 1e-6, "{convolution:?} is off by {error:.1e}");
    Ok(())
}
