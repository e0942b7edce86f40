//! What the planner makes of typical blocks for a GPU, and that each rewriting and each algorithm is right.

use std::sync::Arc;

use ferrocaffe_cuda::kernels::Card;
use ferrocaffe_cuda::{AlgoFamily, GpuBackend};
use ferrocaffe_engine::ir::Stage;
use ferrocaffe_engine::plan::{Location, Value};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Precision};
use ferrocaffe_proto::text;
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN, input, layer, noise};
use ferrocaffe_tests::{Executor, Need, Outcome, Suite, Tensor};
use libtest_mimic::Completion;

/// Each stored image is rounded by up to 2e-3.
const BF16_TOLERANCE: f64 = 2e-2;

pub fn register(suite: &mut Suite) {
    suite.add("fusion::a_small_classifier_has_no_elementwise_pass_over_an_image", small_classifier);
    suite.add("fusion::batch_norm_stores_only_the_convolution_and_the_activation", batch_norm_in_training);
    suite.add("fusion::strided_pointwise_gradients_are_summed_and_gated_while_small", strided_pair);
    suite.add("fusion::inference_is_one_step_for_each_convolution", inference);
    suite.add("fusion::inference_takes_no_more_memory_than_is_live", live_memory);
    suite.add("fusion::a_solver_step_updates_each_parameter_in_one_step", solver_step);
    suite.add_on(&Executor::OPTIMISED, "fusion::convolutions", |executor| convolutions(executor.options()).map(drop));
    suite.add_on(&Executor::OPTIMISED, "fusion::pixels_that_a_stride_skips_are_not_computed", skipped_pixels);
    suite.add_on(&Executor::OPTIMISED, "fusion::batch_norm_is_folded_into_a_deconvolution", folded_deconvolution);
    suite.add_on(&Executor::DEVICES, "fusion::large_batch_norm_far_from_zero", large_batch_norm);
    suite.add_on(&[Executor::Fused, Executor::Gpu], "fusion::siblings_share_their_gradients_passes", siblings);
    suite.add_on(&[Executor::Fused, Executor::Cuda], "fusion::lrn_and_pooling_are_one_step", lrn_and_pooling);
    suite.add_on(&[Executor::Fused, Executor::Gpu], "fusion::pooling_keeps_padded_channels", padded_pooling);
    suite.add_on(&[Executor::Fused, Executor::Cuda], "fusion::bf16", bf16);
    for family in AlgoFamily::ALL {
        for &precision in precisions_of(family) {
            let name = format!("fusion::convolutions::gpu_{precision}_{family:?}");
            suite.add_skippable(&[Need::Cuda], &name, move || convolutions_preferring(family, precision));
        }
    }
    suite.add("fusion::convolutions::reach_our_kernels", convolutions_reach_our_kernels);
}

/// In the order of their steps, these images would leave gaps that are too small for the next.
fn live_memory() -> Outcome {
    const PIXELS: usize = 64 * 64;
    let widths = [("a", "x", 16), ("b", "a", 16), ("c", "b", 32), ("d", "c", 8), ("e", "d", 40), ("f", "e", 8)];
    let layers =
        widths.map(|(name, bottom, width)| convolution(name, bottom, &format!("num_output: {width} kernel_size: 1")));
    let net = nets::net(&(input("x", &[1, 8, 64, 64]) + &layers.concat()), Executor::Fused)?;
    net.forward()?;
    let arena = net.latest_plan()?.ok_or("no pass has run")?.arena_bytes;
    assert_eq!(arena / size_of::<f32>() / PIXELS, 48);
    Ok(())
}

pub fn convolution(name: &str, bottom: &str, settings: &str) -> String {
    layer(name, "Convolution", bottom, name, &format!("convolution_param {{ {settings} }}"))
}

pub fn normalised(name: &str) -> String {
    layer(&format!("{name}/bn"), "BatchNorm", name, name, "")
        + &layer(&format!("{name}/scale"), "Scale", name, name, "scale_param { bias_term: true }")
}

pub fn relu(name: &str) -> String {
    layer(&format!("{name}/relu"), "ReLU", name, name, "")
}

fn classified(bottom: &str) -> String {
    input("label", &[4])
        + &layer("scores", "InnerProduct", bottom, "scores", "inner_product_param { num_output: 3 }")
        + &layer("loss", "SoftmaxWithLoss", "scores label", "loss", "")
}

/// The steps of the latest pass that read or write at least so many elements, without those of the set-up.
pub fn steps(net: &Net, elements: usize) -> Outcome<Vec<String>> {
    let plan = net.latest_plan()?.ok_or("no pass has run")?;
    let nodes = plan.steps[plan.stage(Stage::Main)].iter().map(|step| &step.node);
    let large =
        nodes.filter(|node| node.inputs.iter().chain(&node.outputs).any(|&v| plan.tensor(v).count() >= elements));
    Ok(large.map(|node| format!("{} {}", node.summary(), node.outputs.len())).collect())
}

fn small_classifier() -> Outcome {
    let definition = input("x", &[4, 3, 64, 64])
        + &convolution("a", "x", "num_output: 8 kernel_size: 3 pad: 1")
        + &layer("p", "Pooling", "a", "p", "pooling_param { kernel_size: 2 stride: 2 }")
        + &relu("p")
        + &convolution("b", "p", "num_output: 8 kernel_size: 3 pad: 1")
        + &relu("b")
        + &layer("q", "Pooling", "b", "q", "pooling_param { pool: AVE global_pooling: true }")
        + &classified("q");
    let net = nets::net(&definition, Executor::Fused)?;
    net.forward_backward()?;
    let expected = [
        "repack 1",
        "convolve+bias 1",
        "pool+relu 2",
        "convolve+bias+relu 1",
        "pool 1",
        "pool-gradient+gate 1",
        "convolve-input-gradient+gate 1",
        "convolve-filter-gradient 1",
        "reduce 1",
        "pool-gradient 1",
        "convolve-filter-gradient 1",
        "reduce 1",
    ];
    assert_eq!(steps(&net, 4 * 8 * 32 * 32)?, expected);
    // The first bias's gradient is summed on the small side of pooling.
    assert!(!steps(&net, 4 * 8 * 64 * 64)?.iter().any(|step| step.starts_with("reduce")));
    Ok(())
}

fn batch_norm_in_training() -> Outcome {
    let pointwise = "num_output: 8 kernel_size: 1 bias_term: false";
    let definition = TRAIN.to_owned()
        + &input("x", &[4, 8, 16, 16])
        + &convolution("a", "x", pointwise)
        + &normalised("a")
        + &relu("a")
        + &convolution("b", "a", pointwise)
        + &layer("q", "Pooling", "b", "q", "pooling_param { pool: AVE global_pooling: true }")
        + &classified("q");
    let net = nets::net(&definition, Executor::Fused)?;
    net.forward_backward()?;
    let formulas =
        steps(&net, 4 * 8 * 16 * 16)?.into_iter().filter(|step| step.starts_with("map") || step.starts_with("reduce"));
    // The activation; then both sums of the backward pass, and its result.
    assert_eq!(formulas.collect::<Vec<_>>(), ["map 1", "reduce 2", "map 1"]);
    let all = steps(&net, 8)?;
    // One small step updates both stored sums, and inverts the deviation.
    assert!(all.windows(2).any(|pair| pair == ["convolve+moments 3", "map 3"]), "{all:?}");
    Ok(())
}

/// ResNet's step to a smaller image: two strided pointwise convolutions of one rectified image.
fn strided_pair() -> Outcome {
    let strided = "num_output: 8 kernel_size: 1 stride: 2";
    let definition = input("x", &[4, 8, 16, 16])
        + &convolution("a", "x", "num_output: 8 kernel_size: 1")
        + &relu("a")
        + &convolution("b", "a", strided)
        + &convolution("c", "a", strided)
        + &layer("sum", "Eltwise", "b c", "sum", "")
        + &classified("sum");
    let net = nets::net(&definition, Executor::Fused)?;
    net.forward_backward()?;
    let expected = ["copy 1", "convolve+bias+relu 1", "pool 1", "pool-gradient>reduce 2", "convolve-filter-gradient 1"];
    assert_eq!(steps(&net, 4 * 8 * 16 * 16)?, expected);
    Ok(())
}

/// Three pointwise convolutions of one image, and a branch that only adds to its gradient.
fn inception() -> String {
    FORCE_BACKWARD.to_owned()
        + &input("x", &[2, 24, 5, 6])
        + &convolution("a", "x", "num_output: 8 kernel_size: 1")
        + &convolution("b", "x", "num_output: 5 kernel_size: 1")
        + &convolution("c", "b", "num_output: 4 kernel_size: 3 pad: 1")
        + &layer("d", "Pooling", "x", "d", "pooling_param { pool: AVE kernel_size: 3 pad: 1 }")
        + &convolution("e", "x", "num_output: 3 kernel_size: 1 bias_term: false")
        + &layer("all", "Concat", "a c d e", "all", "")
}

fn siblings(executor: Executor) -> Outcome {
    let net = agrees_with_the_reference(&inception(), "all", executor.options(), 1e-4)?;
    let gradients = steps(&net, 2 * 24 * 5 * 6)?.into_iter().filter(|step| step.starts_with("convolve-"));
    assert_eq!(gradients.collect::<Vec<_>>(), ["convolve-filter-gradient 1", "convolve-input-gradient+add 1"]);
    Ok(())
}

fn lrn_and_pooling(executor: Executor) -> Outcome {
    let definition = FORCE_BACKWARD.to_owned()
        + &input("x", &[2, 4, 12, 9])
        + &convolution("a", "x", "num_output: 24 kernel_size: 1")
        + &relu("a")
        + &layer("lrn", "LRN", "a", "lrn", "")
        + &layer("p", "Pooling", "lrn", "p", "pooling_param { kernel_size: 3 stride: 2 }");
    let net = agrees_with_the_reference(&definition, "p", executor.options(), 1e-4)?;
    let windows = steps(&net, 1)?.into_iter().filter(|step| step.contains("lrn") || step.contains("pool"));
    assert_eq!(windows.collect::<Vec<_>>(), ["lrn-pool 2", "lrn-pool-gradient+gate 1"]);
    Ok(())
}

fn padded_pooling(executor: Executor) -> Outcome {
    let definition = FORCE_BACKWARD.to_owned()
        + &input("x", &[2, 4, 8, 8])
        + &convolution("a", "x", "num_output: 13 kernel_size: 3 pad: 1")
        + &layer("p", "Pooling", "a", "p", "pooling_param { kernel_size: 2 stride: 2 }");
    let net = agrees_with_the_reference(&definition, "p", executor.options(), 1e-4)?;
    let large = steps(&net, 2 * 13 * 8 * 8)?;
    assert!(!large.iter().any(|step| step.starts_with("copy")), "{large:?}");
    Ok(())
}

fn inference() -> Outcome {
    let same = "num_output: 8 kernel_size: 3 pad: 1 bias_term: false";
    let definition = input("x", &[1, 8, 6, 6])
        + &convolution("a", "x", same)
        + &normalised("a")
        + &relu("a")
        + &convolution("b", "a", same)
        + &normalised("b")
        + &layer("sum", "Eltwise", "a b", "sum", "")
        + &relu("sum");
    let net = nets::net(&definition, Executor::Fused)?;
    net.forward()?;
    assert_eq!(steps(&net, 1)?, ["copy 1", "convolve+bias+relu 1", "convolve+bias+add+relu 1", "copy 1"]);
    Ok(())
}

/// The end of a stage of Caffe's ResNets, and readers that need the same pixels or others.
fn skipped_pixels(executor: Executor) -> Outcome {
    let agreeing = ["stride: 2", "stride: 3", "stride_h: 2 stride_w: 1"].map(|stride| ([stride; 2], true));
    let others = [(["stride: 2", "stride: 3"], false), (["stride: 2 pad: 1"; 2], false)];
    for ([first, second], skips) in agreeing.into_iter().chain(others) {
        let definition = input("x", &[2, 8, 14, 11])
            + &convolution("a", "x", "num_output: 16 kernel_size: 3 pad: 1")
            + &convolution("b", "a", "num_output: 16 kernel_size: 3 pad: 2 dilation: 2")
            + &relu("b")
            + &convolution("c", "b", "num_output: 16 kernel_size: 1")
            + &layer("sum", "Eltwise", "a c", "sum", "")
            + &relu("sum")
            + &convolution("left", "sum", &format!("num_output: 8 kernel_size: 1 {first}"))
            + &convolution("right", "sum", &format!("num_output: 4 kernel_size: 1 {second}"));
        let [expected, actual] = inference_beside_the_reference(&definition, executor)?;
        let plan = actual.latest_plan()?.ok_or("no pass has run")?;
        let of_b =
            plan.steps.iter().filter(|step| &*step.node.layer == "b").find_map(|step| step.node.op.convolution());
        assert_eq!(of_b.ok_or("b is missing")?.axes[0].output < 14, skips, "{plan}");
        // They are still there for whoever asks.
        let [expected, actual] = [expected, actual].map(|net| Tensor::data_of(&nets::blob(&net, "sum")?));
        actual?.check_against(&expected?, 1e-4, "the sum")?;
    }
    Ok(())
}

fn folded_deconvolution(executor: Executor) -> Outcome {
    for (groups, is_folded) in [(1, true), (2, false)] {
        let settings = format!("convolution_param {{ num_output: 6 kernel_size: 4 stride: 2 pad: 1 group: {groups} }}");
        let definition = input("x", &[2, 8, 7, 5])
            + &layer("up", "Deconvolution", "x", "up", &settings)
            + &layer("scale", "Scale", "up", "up", "scale_param { bias_term: true }")
            + &relu("up");
        let [_, actual] = inference_beside_the_reference(&definition, executor)?;
        let large = steps(&actual, 2 * 6 * 14 * 10)?;
        assert_eq!(!large.iter().any(|step| step.starts_with("map")), is_folded, "{large:?}");
    }
    Ok(())
}

/// Compares the outputs of a warm net. Returns the reference's net, and that one.
fn inference_beside_the_reference(definition: &str, executor: Executor) -> Outcome<[Net; 2]> {
    let both = [nets::net(definition, Executor::Reference)?, nets::net(definition, executor)?];
    for net in &both {
        let mut rng = Rng::new(1);
        for storage in net.params().iter().map(|param| param.blob.data()).chain([nets::blob(net, "x")?.data()]) {
            storage.set(&noise(&mut rng, storage.len()))?;
        }
        (0..4).try_for_each(|_| net.forward().map(drop))?;
    }
    for (expected, actual) in both[0].outputs().zip(both[1].outputs()) {
        Tensor::data_of(&actual.blob)?.check_against(&Tensor::data_of(&expected.blob)?, 1e-4, "an output")?;
    }
    Ok(both)
}

fn solver_step() -> Outcome {
    let definition = input("x", &[4, 100]) + &classified("x");
    let solver =
        nets::solver("type: 'Adam' base_lr: 0.1 momentum: 0.9 weight_decay: 0.1", &definition, Executor::Fused)?;
    solver.step(1)?;
    // The new and the old weights, their diff and both histories come from one formula.
    assert_eq!(steps(solver.net(), 300)?, ["matmul+bias 1", "matmul 1", "map 5"]);
    // The gradient waits for that formula in the diff.
    let plan = solver.net().latest_plan()?.ok_or("no pass has run")?;
    let is_in_arena = |value: &Value| value.tensor.count() == 300 && matches!(value.location, Location::Arena(_));
    assert!(!plan.values.iter().any(is_in_arena), "{plan}");
    Ok(())
}

/// A thin strided layer, wide groups, a pointwise layer, a sum in an epilogue, depthwise, and three axes. The one ReLU is last and
/// its gradient is not taken, so that no rounding can tip it.
fn convolutions(options: NetOptions) -> Outcome<Net> {
    let tolerance = match options.precision {
        None | Some(Precision::Fp32) => 1e-4,
        Some(Precision::Tf32 | Precision::Fp16) => 5e-3,
        Some(Precision::Bf16 | Precision::Int8) => BF16_TOLERANCE,
    };
    let definition = FORCE_BACKWARD.to_owned()
        + &input("x", &[2, 3, 23, 19])
        + &convolution("thin", "x", "num_output: 16 kernel_size: 5 stride: 2 pad: 1")
        + &convolution("grouped", "thin", "num_output: 16 kernel_size: 3 pad: 1 group: 2")
        + &convolution("pointwise", "grouped", "num_output: 16 kernel_size: 1")
        + &layer("sum", "Eltwise", "thin pointwise", "sum", "")
        + &convolution("rectified", "sum", "num_output: 8 kernel_size: 3 group: 2")
        + &relu("rectified")
        + &convolution("depthwise", "sum", "num_output: 16 group: 16 kernel_size: [3, 2] stride: 2 pad: 2 dilation: 2")
        + &convolution("spatial", "depthwise", "num_output: 3 kernel_size: 2 axis: 0");
    agrees_with_the_reference(&definition, "spatial", options, tolerance)
}

/// Those in which a family can run some step of [`convolutions`].
fn precisions_of(family: AlgoFamily) -> &'static [Precision] {
    match family {
        AlgoFamily::SmallGemm | AlgoFamily::PointwiseDepthwise => &[],
        AlgoFamily::ImplicitGemm | AlgoFamily::Pipelined => &[Precision::Tf32, Precision::Bf16],
        _ => Precision::ALL,
    }
}

fn convolutions_preferring(family: AlgoFamily, precision: Precision) -> Outcome<Completion> {
    let gpu = Arc::new(GpuBackend::new(0, Some(family))?);
    if !gpu.supports(family, precision) {
        return Ok(Completion::ignored_with("the card cannot run this family"));
    }
    convolutions(NetOptions { backend: Some(gpu.clone()), precision: Some(precision), device: None })?;
    // Only plain convolutions have an engine on every card and in every version of cuDNN.
    let is_certain = family.is_ours() || matches!(family, AlgoFamily::Cudnn | AlgoFamily::CublasLt);
    match gpu.preferred_steps() {
        0 if is_certain => Err(format!("{family:?} ran no step").into()),
        0 => Ok(Completion::ignored_with("cuDNN has no such engine")),
        _ => Ok(Completion::Completed),
    }
}

fn convolutions_reach_our_kernels() -> Outcome {
    for &precision in Precision::ALL {
        let net = convolutions(NetOptions { precision: Some(precision), ..Executor::Fused.options() })?;
        let plan = net.latest_plan()?.ok_or("no pass has run")?;
        for family in AlgoFamily::ALL.into_iter().filter(|family| family.is_ours()) {
            let suits = |step| !family.all_launches(&plan, step, precision, &Card::H100).is_empty();
            let is_tested = precisions_of(family).contains(&precision);
            assert!(!is_tested || (0..plan.steps.len()).any(suits), "{family:?} in {precision}");
        }
    }
    Ok(())
}

/// Every operation that can meet bf16, with no kink for the rounding to tip.
fn bf16(executor: Executor) -> Outcome {
    let definition = FORCE_BACKWARD.to_owned()
        + TRAIN
        + &input("x", &[4, 3, 12, 10])
        + &convolution("a", "x", "num_output: 12 kernel_size: 3 pad: 1 bias_term: false")
        + &normalised("a")
        + &layer("lrn", "LRN", "a", "lrn", "")
        + &convolution("b", "lrn", "num_output: 5 kernel_size: 1 bias_term: false")
        + &layer("odd", "LRN", "b", "odd", "")
        + &layer("both", "Concat", "lrn odd", "both", "")
        + &layer("pool", "Pooling", "both", "pool", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }")
        + &convolution("depthwise", "pool", "num_output: 17 kernel_size: 3 group: 17")
        + &layer("scores", "InnerProduct", "depthwise", "scores", "inner_product_param { num_output: 3 }");
    let options = NetOptions { precision: Some(Precision::Bf16), ..executor.options() };
    let net = agrees_with_the_reference(&definition, "scores", options, BF16_TOLERANCE)?;
    let plan = net.latest_plan()?.ok_or("no pass has run")?.to_string();
    // A card before Ampere runs it in fp32.
    let is_granted = net.precision()? == Precision::Bf16;
    assert!(is_granted || matches!(executor, Executor::Cuda));
    for op in ["lrn(", "concat(", "pool("] {
        assert_eq!(plan.lines().any(|line| line.contains(op) && line.contains("bf16")), is_granted, "{op}");
    }
    Ok(())
}

/// Compares the outputs and all gradients of a warm net, given a random gradient of one blob.
pub fn agrees_with_the_reference(definition: &str, top: &str, options: NetOptions, tolerance: f64) -> Outcome<Net> {
    let definition = text::parse(definition.as_bytes(), "net")?;
    let (expected, actual) = (Net::new(&definition, Executor::Reference.options())?, Net::new(&definition, options)?);
    for (net, rounds) in [(&expected, 1), (&actual, 4)] {
        let mut rng = Rng::new(1);
        let given = net.params().iter().map(|param| param.blob.data());
        for storage in given.chain([nets::blob(net, "x")?.data(), nets::blob(net, top)?.diff()]) {
            storage.set(&noise(&mut rng, storage.len()))?;
        }
        for _ in 0..rounds {
            net.clear_param_diffs()?;
            net.forward_backward()?;
        }
    }
    let results = |net: &Net| -> Outcome<Vec<Tensor>> {
        let outputs = net.outputs().map(|output| Tensor::data_of(&output.blob));
        let diffs = net.inputs().map(|input| &input.blob).chain(net.params().iter().map(|param| &param.blob));
        outputs.chain(diffs.map(Tensor::diff_of)).collect()
    };
    for (index, (actual, expected)) in results(&actual)?.iter().zip(results(&expected)?).enumerate() {
        actual.check_against(&expected, tolerance, &format!("result {index}"))?;
    }
    Ok(actual)
}

/// A blob that is large enough for statistics in one pass, whose mean dwarfs its spread and whose first item is odd.
fn large_batch_norm(executor: Executor) -> Outcome {
    const ITEMS: usize = 16;
    const PLANE: usize = 256 * 256;
    const CHANNELS: usize = 4;
    let definition =
        TRAIN.to_owned() + &input("x", &[ITEMS, CHANNELS, 256, 256]) + &layer("y", "BatchNorm", "x", "y", "");
    let net = nets::net(&definition, executor)?;
    let mut values = noise(&mut Rng::new(1), ITEMS * CHANNELS * PLANE);
    values
        .iter_mut()
        .enumerate()
        .for_each(|(index, value)| *value += if index < CHANNELS * PLANE { 103.0 } else { 100.0 });
    nets::set_data(&net, "x", &values)?;
    net.forward()?;
    let normalised = nets::data(&net, "y")?;
    for channel in 0..CHANNELS {
        let planes = normalised.chunks(PLANE).skip(channel).step_by(CHANNELS);
        let moment =
            |power| planes.clone().flatten().map(|&y| f64::from(y).powi(power)).sum::<f64>() / (ITEMS * PLANE) as f64;
        assert!(moment(1).abs() < 1e-4 && (moment(2) - 1.0).abs() < 1e-4, "{} {}", moment(1), moment(2));
    }
    Ok(())
}
