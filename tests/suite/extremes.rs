//! Numbers at the ends of f32's range, and inputs whose digits cancel.

use ferrocaffe_cuda::{AlgoFamily, backend_preferring};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Precision};
use ferrocaffe_tests::nets::{self, TRAIN, input, layer};
use ferrocaffe_tests::{Executor, Need, Outcome, Suite, relative_error};

pub fn register(suite: &mut Suite) {
    let all = [&Executor::EXACT[..], &Executor::OTHER_CPUS].concat();
    suite.add_on(&all, "extremes::denormal_probabilities_have_logarithms", denormal_probabilities);
    suite.add_on(&all, "extremes::a_weight_that_is_not_finite_meets_zeros", weight_meets_zeros);
    suite.add_needing(&[Need::Cuda], "extremes::batch_norm_of_correlated_channels::gpu_tf32", correlated_channels);
    suite.add_needing(&[Need::Cuda], "extremes::own_kernels_round_to_the_nearest::gpu_tf32", rounding_to_tf32);
}

fn pointwise(name: &str, bottom: &str, filters: usize, weight: f32) -> String {
    let settings = format!("num_output: {filters} kernel_size: 1 weight_filler {{ value: {weight} }} bias_term: false");
    layer(name, "Convolution", bottom, name, &format!("convolution_param {{ {settings} }}"))
}

/// A rounding that is only right on average would shift a channel whose values all lie close together.
fn rounding_to_tf32() -> Outcome {
    const LAST_BIT: f32 = 1.0 / 1024.0;
    let backend = Some(backend_preferring(0, Some(AlgoFamily::ImplicitGemm))?);
    let options = NetOptions { backend, precision: Some(Precision::Tf32), device: None };
    let net = nets::net_with(&(input("x", &[2, 16, 8, 8]) + &pointwise("y", "x", 16, 1.0 / 16.0)), options)?;
    for (value, rounded) in [(1.0 + 0.6 * LAST_BIT, 1.0 + LAST_BIT), (1.875 + 0.4 * LAST_BIT, 1.875)] {
        nets::blob(&net, "x")?.data().fill(value)?;
        for _ in 0..3 {
            net.forward()?;
        }
        assert_eq!(nets::data(&net, "y")?, [rounded; 2 * 16 * 8 * 8]);
    }
    Ok(())
}

/// There are enough rows for every thread to get some.
fn denormal_probabilities(executor: Executor) -> Outcome {
    const ROWS: usize = 1 << 15;
    let text = [input("x", &[ROWS, 2]), layer("p", "Softmax", "x", "p", ""), layer("y", "Log", "p", "y", "")];
    let net = nets::net(&text.concat(), executor)?;
    nets::set_data(&net, "x", &[0.0, 90.0].repeat(ROWS))?;
    net.forward()?;
    for row in nets::data(&net, "y")?.chunks(2) {
        assert!((row[0] + 90.0).abs() < 1e-4 && row[1] == 0.0, "{row:?}");
    }
    Ok(())
}

/// The ReLU leaves nothing but zeros, and zero times such a weight is NaN.
fn weight_meets_zeros(executor: Executor) -> Outcome {
    const CHANNELS: usize = 128;
    const PIXELS: usize = 100;
    let relu = |name| layer(&format!("{name}/relu"), "ReLU", name, name, "");
    let text = [
        input("x", &[1, 8, 10, 10]),
        pointwise("h", "x", CHANNELS, 1.0),
        relu("h"),
        pointwise("y", "h", CHANNELS, 1.0),
        relu("y"),
    ];
    let net = nets::net(&text.concat(), executor)?;
    nets::blob(&net, "x")?.data().fill(-1.0)?;
    for (filter, channel, weight) in [(3, 5, f32::INFINITY), (70, 127, f32::NAN), (127, 64, f32::NEG_INFINITY)] {
        let filters = net.params()[1].blob.data();
        filters.fill(1.0)?;
        filters.write(|filters| filters[filter * CHANNELS + channel] = weight)?;
        net.forward()?;
        for (index, plane) in nets::data(&net, "y")?.chunks(PIXELS).enumerate() {
            let is_right = |value: &f32| if index == filter { value.is_nan() } else { *value == 0.0 };
            assert!(plane.iter().all(is_right), "with {weight}, channel {index} starts with {}", plane[0]);
        }
    }
    Ok(())
}

/// All channels are one image plus a little noise, which filters of zero mean cancel. The peer is f32 arithmetic on
/// operands that were rounded to TF32 beforehand, which loses no more than any use of tensor cores must.
fn correlated_channels() -> Outcome {
    const ITEMS: usize = 64;
    const CHANNELS: usize = 64;
    const FILTERS: usize = 256;
    const SIDE: usize = 56;
    let widening = format!("convolution_param {{ num_output: {FILTERS} kernel_size: 1 bias_term: false }}");
    let text = [
        TRAIN,
        &input("x", &[ITEMS, CHANNELS, SIDE, SIDE]),
        &input("target", &[ITEMS, FILTERS, SIDE / 4, SIDE / 4]),
        &layer("y", "Convolution", "x", "y", &widening),
        &layer("norm", "BatchNorm", "y", "y", "batch_norm_param { moving_average_fraction: 0 }"),
        &layer("scale", "Scale", "y", "y", "scale_param { bias_term: true }"),
        &layer("relu", "ReLU", "y", "y", ""),
        &layer("pool", "Pooling", "y", "pool", "pooling_param { pool: AVE kernel_size: 4 stride: 4 }"),
        &layer("loss", "EuclideanLoss", "pool target", "loss", ""),
    ]
    .concat();
    let (exact, tested) = (nets::net(&text, Executor::Cpu)?, nets::net(&text, Executor::GpuTf32)?);
    let mut rng = Rng::new(1);
    let mut normal = |count: usize| (0..count).map(|_| rng.normal()).collect::<Vec<_>>();
    let (image, target) = (normal(ITEMS * SIDE * SIDE), normal(ITEMS * FILTERS * SIDE * SIDE / 16));
    let mut filters = normal(FILTERS * CHANNELS);
    for filter in filters.chunks_mut(CHANNELS) {
        let mean = filter.iter().sum::<f32>() / CHANNELS as f32;
        filter.iter_mut().for_each(|weight| *weight = (*weight - mean) / 8.0);
    }
    for spread in [1.0, 0.3, 0.1] {
        let planes = image.chunks(SIDE * SIDE).flat_map(|plane| std::iter::repeat_n(plane, CHANNELS));
        let x: Vec<f32> = planes.flatten().map(|pixel| pixel.max(0.0) + spread * rng.uniform()).collect();
        let gradient_and_variance = |net: &Net, passes, round: fn(f32) -> f32| {
            let rounded = |values: &[f32]| values.iter().copied().map(round).collect::<Vec<_>>();
            nets::set_data(net, "x", &rounded(&x))?;
            nets::set_data(net, "target", &target)?;
            net.params()[0].blob.data().set(&rounded(&filters))?;
            for _ in 0..passes {
                net.clear_param_diffs()?;
                net.forward_backward()?;
            }
            Outcome::Ok([net.params()[0].blob.diff().to_vec()?, net.params()[2].blob.data().to_vec()?])
        };
        let expected = gradient_and_variance(&exact, 1, |value| value)?;
        let peer = gradient_and_variance(&exact, 1, |value| f32::from_bits((value.to_bits() + 0x1000) & !0x1FFF))?;
        let actual = gradient_and_variance(&tested, 3, |value| value)?;
        for (index, what) in ["gradient", "variance"].into_iter().enumerate() {
            let [own, peers] = [&actual, &peer].map(|results| relative_error(&results[index], &expected[index], 0.0));
            assert!(
                own <= 1.5 * peers,
                "with noise of {spread} the {what} is off by {own:.1e}, the peer's {peers:.1e}"
            );
        }
    }
    Ok(())
}
