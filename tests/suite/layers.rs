//! What Caffe 1.0 cannot settle: layers added since, deliberate differences, and calls on layers and nets.

use ferrocaffe_engine::layers::MemoryData;
use ferrocaffe_engine::{Blob, Net};
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN, input, layer, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite, Tensor, logs};
use log::Level;

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::EXACT, "layers::known_values", known_values);
    suite.add_on(&Executor::EXACT, "layers::batch_norm_is_exact_far_from_zero", batch_norm_far_from_zero);
    suite.add("layers::batch_norm_scale_and_relu_fuse", batch_norm_fuses);
    suite.add_on(&Executor::EXACT, "layers::accuracy_counts_ties_as_wrong", accuracy_ties);
    suite.add_on(&Executor::EXACT, "layers::filter_may_pass_nothing", filter_passes_nothing);
    suite.add_on(&Executor::EXACT, "layers::a_sequence_may_come_in_pieces", sequence_in_pieces);
    suite.add_on(&Executor::DEVICES, "layers::memory_data_copies_or_shares", memory_data);
    suite.add_on(&Executor::DEVICES, "layers::debug_info_logs_caffes_lines", debug_info);
}

fn check(net: &Net, name: &str, diff: bool, expected: &[f32]) -> Outcome {
    let actual = if diff { Tensor::diff_of } else { Tensor::data_of }(&nets::blob(net, name)?)?;
    let expected = Tensor { shape: actual.shape.clone(), values: expected.to_vec() };
    actual.check_against(&expected, 1e-5, &format!("{name} of {}", net.layers()[net.layers().len() - 1].type_name()))
}

fn known_values(executor: Executor) -> Outcome {
    type Row = (&'static str, &'static str, [f32; 5], &'static [f32], [f32; 5]);
    const SATURATED: [f32; 5] = [-1e30, -200.0, 0.0, 200.0, 1e30];
    const RISING: [f32; 5] = [-2.0, -1.0, 0.0, 1.0, 2.0];
    let rows: [Row; 8] = [
        (
            "Swish",
            "",
            RISING,
            &[-0.238_406, -0.268_941, 0.0, 0.731_059, 1.761_594],
            [-0.090_784, 0.072_329, 0.5, 0.927_671, 1.090_784],
        ),
        ("Swish", "", SATURATED, &[0.0, 0.0, 0.0, 200.0, 1e30], [0.0, 0.0, 0.5, 1.0, 1.0]),
        ("Sigmoid", "", SATURATED, &[0.0, 0.0, 0.5, 1.0, 1.0], [0.0, 0.0, 0.25, 0.0, 0.0]),
        ("ELU", "", SATURATED, &[-1.0, -1.0, 0.0, 200.0, 1e30], [0.0, 0.0, 1.0, 1.0, 1.0]),
        ("BNLL", "", SATURATED, &[0.0, 0.0, std::f32::consts::LN_2, 200.0, 1e30], [0.0, 0.0, 0.5, 1.0, 1.0]),
        ("Clip", "clip_param { min: -1 max: 1 }", RISING, &[-1.0, -1.0, 0.0, 1.0, 1.0], [0.0, 1.0, 1.0, 1.0, 0.0]),
        ("Power", "power_param { power: 3 }", RISING, &[-8.0, -1.0, 0.0, 1.0, 8.0], [12.0, 3.0, 0.0, 3.0, 12.0]),
        (
            "Pooling",
            "pooling_param { kernel_h: 1 kernel_w: 2 stride: 2 round_mode: FLOOR }",
            RISING,
            &[-1.0, 1.0],
            [0.0, 1.0, 0.0, 1.0, 0.0],
        ),
    ];
    for (kind, settings, x, y, dx) in rows {
        let net = nets::net(
            &[FORCE_BACKWARD, &input("x", &[1, 1, 1, 5]), &layer("y", kind, "x", "y", settings)].concat(),
            executor,
        )?;
        nets::set_data(&net, "x", &x)?;
        nets::blob(&net, "y")?.diff().fill(1.0)?;
        net.forward_backward()?;
        check(&net, "y", false, y)?;
        check(&net, "x", true, &dx)?;
    }
    Ok(())
}

fn batch_norm_far_from_zero(executor: Executor) -> Outcome {
    let norm = layer("y", "BatchNorm", "x", "y", "batch_norm_param { eps: 0 }");
    let net = nets::net(&[TRAIN, &input("x", &[2, 1, 2, 2]), &norm].concat(), executor)?;
    nets::set_data(&net, "x", &[30_001.0, 29_999.0].repeat(4))?;
    net.forward()?;
    check(&net, "y", false, &[1.0, -1.0].repeat(4))
}

fn batch_norm_fuses() -> Outcome {
    let convolution =
        |name, bottom| layer(name, "Convolution", bottom, name, "convolution_param { num_output: 4 kernel_size: 1 }");
    let definition = [
        TRAIN,
        &input("x", &[2, 4, 5, 5]),
        &convolution("h", "x"),
        &layer("norm", "BatchNorm", "h", "h", ""),
        &layer("scale", "Scale", "h", "h", "scale_param { bias_term: true }"),
        &layer("relu", "ReLU", "h", "h", ""),
        &convolution("y", "h"),
        &layer("loss", "Reduction", "y", "loss", "loss_weight: 1"),
    ];
    let net = nets::net(&definition.concat(), Executor::Fused)?;
    net.forward_backward()?;
    let plan = net.latest_plan()?.ok_or("there is no plan")?;
    let nodes =
        plan.steps.iter().map(|step| &step.node).filter(|node| ["norm", "scale", "relu"].contains(&&*node.layer));
    let touched = nodes.flat_map(|node| node.operands().chain(node.outputs.iter().copied()));
    // Forward: two sums, then one read and one write. Backward: two sums, then two reads and one write.
    assert!(touched.filter(|&value| plan.tensor(value).count() == 200).count() <= 10, "{plan}");
    Ok(())
}

fn accuracy_ties(executor: Executor) -> Outcome {
    let definition = [input("x", &[4, 2]), input("label", &[4]), layer("y", "Accuracy", "x label", "y", "")];
    let net = nets::net(&definition.concat(), executor)?;
    nets::set_data(&net, "x", &[1.0, 1.0, 1.0, 1.0, f32::NAN, 0.0, 2.0, 1.0])?;
    nets::set_data(&net, "label", &[0.0, 1.0, 0.0, 0.0])?;
    net.forward()?;
    check(&net, "y", false, &[0.25])
}

fn filter_passes_nothing(executor: Executor) -> Outcome {
    let definition = [
        FORCE_BACKWARD,
        &input("x", &[3, 1]),
        &input("selector", &[3]),
        &layer("chosen", "Filter", "x selector", "chosen", ""),
        &layer("scaled", "Scale", "chosen", "scaled", "scale_param { filler { value: 2 } }"),
        &layer("loss", "Reduction", "scaled", "loss", "loss_weight: 1"),
    ];
    let net = nets::net(&definition.concat(), executor)?;
    nets::set_data(&net, "x", &[1.0, 2.0, 4.0])?;
    for (selector, loss) in [([1.0, 0.0, 1.0], 10.0), ([0.0; 3], 0.0), ([0.0, 1.0, 0.0], 4.0), ([1.0; 3], 14.0)] {
        nets::set_data(&net, "selector", &selector)?;
        assert_eq!(net.forward_backward()?, loss);
        check(&net, "x", true, &selector.map(|chosen| 2.0 * chosen))?;
    }
    Ok(())
}

/// The number of time steps may change between passes, and the state carries over, also through warm plans.
fn sequence_in_pieces(executor: Executor) -> Outcome {
    for kind in ["LSTM", "RNN"] {
        let recurrent =
            layer("h", kind, "x cont", "h", "recurrent_param { num_output: 3 weight_filler { type: 'uniform' } }");
        let net = nets::net(&[input("x", &[8, 1, 1]), input("cont", &[8, 1]), recurrent].concat(), executor)?;
        let run = |steps: std::ops::Range<usize>| {
            let values = steps.clone().map(|step| (step as f32).cos()).collect();
            Tensor { shape: vec![steps.len(), 1, 1], values }.write_to(&nets::blob(&net, "x")?)?;
            let values = steps.clone().map(|step| f32::from(step > 0)).collect();
            Tensor { shape: vec![steps.len(), 1], values }.write_to(&nets::blob(&net, "cont")?)?;
            net.forward()?;
            nets::data(&net, "h")
        };
        let whole = run(0..8)?;
        for steps in [0..3, 3..4, 4..5, 5..6, 6..7, 7..8] {
            run(steps.clone())?;
            check(&net, "h", false, &whole[3 * steps.start..3 * steps.end])?;
        }
    }
    Ok(())
}

fn memory_data(executor: Executor) -> Outcome {
    let source = layer(
        "source",
        "MemoryData",
        "",
        "x label",
        "memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 }",
    );
    let net = nets::net(&(source + &layer("y", "Power", "x", "y", "power_param { scale: 10 }")), executor)?;
    let source = &net.layers()[0];
    let next_is = |y: &[f32], labels: &[f32]| {
        net.forward()?;
        assert_eq!((&nets::data(&net, "y")?[..], &nets::data(&net, "label")?[..]), (y, labels));
        Outcome::Ok(())
    };
    refused(net.forward(), &["'source'", "Reset"])?;
    let (data, labels) = (nets::vector(&[1.0, 2.0, 3.0, 4.0, 5.0])?, nets::vector(&[6.0, 7.0, 8.0, 9.0])?);
    let reset = |count| source.with_host_layer(|layer: &mut MemoryData| layer.reset_shared(&data, &labels, count));
    reset(4)?;
    next_is(&[10.0, 20.0], &[6.0, 7.0])?;
    refused(reset(3), &["'source'", "3", "batch size 2"])?;
    refused(reset(6), &["6 values", "5"])?;
    next_is(&[30.0, 40.0], &[8.0, 9.0])?;
    next_is(&[10.0, 20.0], &[6.0, 7.0])?;

    source.with_host_layer(|layer: &mut MemoryData| layer.set_batch_size(3))?;
    refused(net.forward(), &["batch size 3", "Reset"])?;
    let shared = Blob::new(&[3])?;
    source.with_host_layer(|layer: &mut MemoryData| layer.reset_shared(&shared, &shared, 3))?;
    for value in [1.0, 2.0, 3.0, 4.0] {
        shared.data().fill(value)?;
        next_is(&[10.0 * value; 3], &[value; 3])?;
    }
    drop(shared);
    next_is(&[40.0; 3], &[4.0; 3])
}

fn debug_info(executor: Executor) -> Outcome {
    let definition = [
        input("x", &[1, 2]),
        layer(
            "fc",
            "InnerProduct",
            "x",
            "y",
            "param { name: 'w' } inner_product_param { num_output: 1 weight_filler { value: 2 } }",
        ),
        layer("relu", "ReLU", "y", "y", ""),
        layer("loss", "Reduction", "y", "loss", "loss_weight: 1"),
    ];
    let solver = nets::solver("base_lr: 0.5 debug_info: true display: 2", &definition.concat(), executor)?;
    nets::set_data(solver.net(), "x", &[-3.0, 4.0])?;
    let (loss, lines) = logs::capture(Level::Info, || solver.step(2));
    assert_eq!(loss?, 0.0);
    let lines: Vec<&str> = lines.iter().filter_map(|line| line.strip_prefix("    [")).collect();
    assert_eq!(
        lines,
        [
            "Forward] Layer x, top blob x data: 3.5",
            "Forward] Layer fc, top blob y data: 2",
            "Forward] Layer fc, param blob w data: 2",
            "Forward] Layer fc, param blob 1 data: 0",
            "Forward] Layer relu, top blob y data: 2",
            "Forward] Layer loss, top blob loss data: 2",
            "Backward] Layer loss, bottom blob y diff: 1",
            "Backward] Layer relu, bottom blob y diff: 1",
            "Backward] Layer fc, param blob 0 diff: 3.5",
            "Backward] Layer fc, param blob 1 diff: 1",
            "Backward] All net params (data, diff): L1 norm = (4, 8); L2 norm = (2.82843, 5.09902)",
        ]
    );
    Ok(())
}
