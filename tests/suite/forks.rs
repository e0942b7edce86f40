//! What the layers of Caffe's forks do where neither OpenCV nor PyTorch can say, and what they refuse.

use std::sync::Arc;

use ferrocaffe_engine::layers::registry;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, Solver, error};
use ferrocaffe_proto::schema::{LayerParameter, NetParameter};
use ferrocaffe_proto::weights::{StoredBlob, StoredLayer};
use ferrocaffe_proto::{decode, text};
use ferrocaffe_tests::nets::{self, input, layer, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite, Tensor, environment};

pub fn register(suite: &mut Suite) {
    suite.add("forks::mistakes_are_named", mistakes_are_named);
    suite.add("forks::their_field_numbers_mean_nothing_here", their_field_numbers_mean_nothing_here);
    suite.add("forks::normalize_takes_any_stored_scale", normalize_takes_any_stored_scale);
    suite.add("forks::python_settings_are_checked", python_settings_are_checked);
    let name = "forks::a_registered_python_type_comes_first";
    suite.add(name, move || environment::alone(name, &[], a_registered_python_type_comes_first));
    suite.add("forks::precisions_and_engines_change_nothing", precisions_and_engines_change_nothing);
    suite.add("forks::old_layers_are_upgraded", old_layers_are_upgraded);
    suite.add("forks::the_rate_warms_up", the_rate_warms_up);
    suite.add("forks::the_rate_drops_on_a_plateau", the_rate_drops_on_a_plateau);
    suite.add_on(&Executor::EXACT, "forks::the_margin_grows_with_each_pass", the_margin_grows_with_each_pass);
    suite.add("forks::a_crf_starts_from_its_stated_weights", a_crf_starts_from_its_stated_weights);
    suite.add_on(&Executor::EXACT, "forks::frozen_bn_does_not_learn", frozen_bn_does_not_learn);
    suite.add_on(&Executor::EXACT, "forks::dropout_can_sample_in_tests", dropout_can_sample_in_tests);
    suite.add_on(&Executor::EXACT, "forks::lstm_clips_its_gradients", lstm_clips_its_gradients);
    suite.add_on(&Executor::EXACT, "forks::batches_keep_their_boxes_apart", batches_keep_their_boxes_apart);
    suite.add_on(&Executor::EXACT, "forks::no_proposal_leaves_empty_tops", no_proposal_leaves_empty_tops);
    suite.add_on(&Executor::EXACT, "forks::positions_out_of_range_are_refused", positions_out_of_range_are_refused);
    suite.add_on(&Executor::EXACT, "forks::prior_boxes_follow_the_shapes", prior_boxes_follow_the_shapes);
    suite.add_on(&Executor::EXACT, "forks::detections_come_and_go", detections_come_and_go);
}

/// A layer with the top `y`, on inputs of these shapes called `a`, `b` and `c`.
fn alone(kind: &str, shapes: &[&[usize]], settings: &str, executor: Executor) -> ferrocaffe_engine::Result<Net> {
    let names = &["a", "b", "c"][..shapes.len()];
    let inputs: String = names.iter().zip(shapes).map(|(name, shape)| input(name, shape)).collect();
    nets::net(&(inputs + &layer("subject", kind, &names.join(" "), "y", settings)), executor)
}

fn expect_top(net: &Net, shape: &[usize], values: &[f32]) -> Outcome {
    net.forward()?;
    Tensor::data_of(&nets::blob(net, "y")?)?.check_against(
        &Tensor { shape: shape.to_vec(), values: values.to_vec() },
        1e-6,
        "y",
    )
}

fn mistakes_are_named() -> Outcome {
    const IMAGE: &[usize] = &[2, 6, 4, 4];
    let cases: [(&str, &[&[usize]], &str, &str); 31] = [
        ("CenterLoss", &[IMAGE, &[3]], "center_loss_param { num_output: 2 }", "2 labels"),
        ("DetectionEvaluate", &[&[1, 1, 2, 7], &[2]], "detection_evaluate_param { num_classes: 2 }", "AnnotatedData"),
        ("AutoCrop", &[IMAGE, IMAGE], "", "cannot align"),
        ("BN", &[IMAGE], "bn_param { bn_mode: LEARN frozen: true }", "SegNet"),
        (
            "Convolution",
            &[IMAGE],
            "convolution_param { num_output: 1 kernel_size: 1 kernel_depth: 1 }",
            "Convolution3D",
        ),
        ("Convolution3D", &[IMAGE], "convolution_param { num_output: 1 kernel_size: 1 kernel_depth: 1 }", "5 axes"),
        ("Correlation", &[IMAGE, IMAGE], "correlation_param { kernel_size: 1 max_displacement: 2 }", "no pixel"),
        ("DenseBlock", &[IMAGE], "phase: TRAIN", "TEST"),
        ("InfogainLoss", &[IMAGE, IMAGE, IMAGE], "loss_param { weight_by_label_freqs: true }", "SoftmaxWithLoss"),
        ("MultiStageMeanfield", &[IMAGE, IMAGE, IMAGE], "", "2x3x4x4"),
        ("Normalize", &[IMAGE], "normalize_param { normalize_type: 'L3' }", "L3"),
        ("Proposal", &[IMAGE, IMAGE, &[1, 3]], "", "9 anchors"),
        (
            "PSROIPooling",
            &[IMAGE, &[1, 5]],
            "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 1 }",
            "8 channels",
        ),
        (
            "SoftmaxWithLoss",
            &[&[2, 3], &[2]],
            "loss_param { weight_by_label_freqs: true class_weighting: 1 }",
            "3 classes",
        ),
        ("VideoData", &[], "", "Input layer"),
        ("Warp", &[IMAGE, IMAGE], "", "an x and a y"),
        ("Yolov3DetectionOutput", &[IMAGE], "", "mask_group_num"),
        ("Axpy", &[&[2, 5], IMAGE, IMAGE], "", "2x5"),
        ("ConvolutionDepthwise", &[IMAGE], "convolution_param { num_output: 8 kernel_size: 1 }", "num_output 8"),
        ("DetectionOutput", &[&[1, 8], &[1, 5], &[1, 2, 8]], "detection_output_param { num_classes: 2 }", "1x4"),
        ("Interp", &[IMAGE], "", "zoom_factor"),
        ("Interp", &[IMAGE], "interp_param { zoom_factor: 2 pad_beg: -4 }", "no pixel"),
        ("Interp", &[IMAGE], "interp_param { zoom_factor: 2000000000 }", "limit"),
        ("Permute", &[IMAGE], "permute_param { order: [1, 1] }", "twice"),
        ("Permute", &[IMAGE], "permute_param { order: 4 }", "axis 4"),
        ("Pooling", &[IMAGE], "pooling_param { kernel_size: 2 ceil_mode: true round_mode: FLOOR }", "ceil_mode"),
        ("PriorBox", &[IMAGE, IMAGE], "prior_box_param { min_size: 3 max_size: 2 }", "max_size 2"),
        ("ROIPooling", &[IMAGE, &[5, 4]], "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", "5x4"),
        ("ShuffleChannel", &[IMAGE], "shuffle_channel_param { group: 4 }", "6 channels"),
        ("Upsample", &[IMAGE], "upsample_param { scale: 1.5 }", "1.5"),
        ("Upsample", &[IMAGE, &[2, 6, 2, 2]], "", "2x6x2x2"),
    ];
    cases.into_iter().try_for_each(|(kind, shapes, settings, fact)| {
        refused(alone(kind, shapes, settings, Executor::Reference), &["'subject'", fact])
    })
}

/// Field 202 is Permute's in SSD's fork, and something else in others.
fn their_field_numbers_mean_nothing_here() -> Outcome {
    let file = b"\xa2\x06\x08\x0a\x01x\xd2\x0c\x02\x08\x03";
    assert_eq!(decode::<NetParameter>(file, "file")?.layer, [text::parse::<LayerParameter>(b"name: 'x'", "text")?]);
    Ok(())
}

fn normalize_takes_any_stored_scale() -> Outcome {
    let layers = [
        input("a", &[1, 2]),
        layer("bias", "Bias", "a", "b", "bias_param { filler { value: 1 } }"),
        layer("unit", "Normalize", "b", "y", ""),
    ];
    let net = nets::net(&layers.concat(), Executor::Cpu)?;
    let bias =
        StoredLayer { name: "bias".into(), blobs: vec![Some(net.params()[0].blob.to_stored(false)?)], input: None };
    assert_eq!(
        net.load_stored(vec![bias, StoredLayer { name: "unit".into(), blobs: Vec::new(), input: None }], "file")?,
        ["unit"]
    );
    nets::set_data(&net, "a", &[2.0, 3.0])?;
    expect_top(&net, &[1, 2], &[0.6, 0.8])?;
    let scale = StoredBlob { shape: vec![1], data: vec![10.0], ..StoredBlob::default() };
    net.load_stored(vec![StoredLayer { name: "unit".into(), blobs: vec![Some(scale)], input: None }], "file")?;
    expect_top(&net, &[1, 2], &[6.0, 8.0])
}

fn positions_out_of_range_are_refused(executor: Executor) -> Outcome {
    let net = alone("Upsample", &[&[1, 1, 1, 3], &[1, 1, 1, 3]], "upsample_param { scale_h: 1 scale_w: 2 }", executor)?;
    nets::set_data(&net, "a", &[1.0, 2.0, 3.0])?;
    nets::set_data(&net, "b", &[0.0, 6.0, 1.0])?;
    refused(net.forward(), &["'subject'", "mask position 6"])?;
    nets::set_data(&net, "b", &[4.0, -1.0, 4.0])?;
    expect_top(&net, &[1, 1, 1, 6], &[0.0, 0.0, 0.0, 0.0, 3.0, 0.0])?;

    let net =
        alone("ROIPooling", &[&[1, 1, 1, 2], &[1, 5]], "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", executor)?;
    nets::set_data(&net, "a", &[-5.0, -4.0])?;
    nets::set_data(&net, "b", &[1.0, 0.0, 0.0, 1.0, 1.0])?;
    refused(net.forward(), &["'subject'", "image 1"])?;
    nets::set_data(&net, "b", &[0.0, f32::NAN, f32::NEG_INFINITY, 1e30, f32::INFINITY])?;
    expect_top(&net, &[1, 1, 1, 1], &[-4.0])?;
    nets::blob(&net, "b")?.reshape(&[0, 5])?;
    expect_top(&net, &[0, 1, 1, 1], &[])
}

fn prior_boxes_follow_the_shapes(executor: Executor) -> Outcome {
    let net = alone("PriorBox", &[&[1, 1, 1, 1], &[1, 1, 8, 8]], "prior_box_param { min_size: 4 }", executor)?;
    expect_top(&net, &[1, 2, 4], &[0.25, 0.25, 0.75, 0.75, 0.1, 0.1, 0.1, 0.1])?;
    // Only the image changes, and no step reads it.
    nets::blob(&net, "b")?.reshape(&[1, 1, 8, 16])?;
    let wide = [0.375, 0.25, 0.625, 0.75, 0.1, 0.1, 0.1, 0.1];
    expect_top(&net, &[1, 2, 4], &wide)?;
    let fixed = "prior_box_param { min_size: 4 img_h: 8 img_w: 16 }";
    expect_top(&alone("PriorBox", &[&[1, 1, 1, 1], &[1, 1, 3, 3]], fixed, executor)?, &[1, 2, 4], &wide)
}

fn detections_come_and_go(executor: Executor) -> Outcome {
    // The boxes overlap by a half, so the second stays only while the threshold is not lowered.
    let detector = |eta: f32| {
        let settings = format!(
            "detection_output_param {{ num_classes: 1 background_label_id: -1 code_type: CORNER_SIZE \
             confidence_threshold: 0.5 nms_param {{ nms_threshold: 0.6 eta: {eta} }} }}"
        );
        let net = alone("DetectionOutput", &[&[1, 8], &[1, 2], &[1, 2, 8]], &settings, executor)?;
        nets::set_data(&net, "a", &[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0, 0.0])?;
        nets::set_data(&net, "b", &[0.9, 0.8])?;
        nets::set_data(&net, "c", &[[0.0, 0.0, 0.8, 0.4].repeat(2), vec![0.5; 8]].concat())?;
        Outcome::Ok(net)
    };
    let rows = [0.0, 0.0, 0.9, 0.0, 0.0, 0.8, 0.4, 0.0, 0.0, 0.8, 0.0, 0.0, 0.4, 0.4];
    expect_top(&detector(0.5)?, &[1, 1, 1, 7], &rows[..7])?;
    let net = detector(1.0)?;
    for _ in 0..2 {
        nets::set_data(&net, "b", &[f32::NAN, 0.5])?;
        expect_top(&net, &[1, 1, 0, 7], &[])?;
        nets::set_data(&net, "b", &[0.9, 0.8])?;
        expect_top(&net, &[1, 1, 2, 7], &rows)?;
    }
    Ok(())
}

/// Faster R-CNN's Python layer, over one pixel with nine anchors.
fn python_proposal(settings: &str) -> ferrocaffe_engine::Result<Net> {
    let python =
        format!("python_param {{ module: 'rpn.proposal_layer' layer: 'ProposalLayer' param_str: '{settings}' }}");
    alone("Python", &[&[1, 18, 1, 1], &[1, 36, 1, 1], &[1, 3]], &python, Executor::Cpu)
}

fn python_settings_are_checked() -> Outcome {
    python_proposal("feat_stride: 8\\nscales:\\n- 1\\n- 2\\n- 4.5")?;
    refused(python_proposal("feat_stride: 16, pre_nms: 5"), &["'subject'", "'pre_nms'"])?;
    refused(python_proposal("feat_stride: [4, 8]"), &["'subject'", "feat_stride", "one whole number"])
}

fn a_registered_python_type_comes_first() -> Outcome {
    python_proposal("")?;
    registry::register("Python", Arc::new(|_| Err(error!(Definition, "the program's own was asked"))))?;
    refused(python_proposal(""), &["the program's own was asked"])
}

fn precisions_and_engines_change_nothing() -> Outcome {
    let convolution = "forward_type: FLOAT16 forward_math: FLOAT16 engine: 'MKLDNN' convolution_param { num_output: 1 \
                       kernel_size: 1 weight_filler { value: 1.0001 } engine: MKL2017 conv_algos_override: '1,1,1' }";
    let layers = [
        "default_forward_type: FLOAT16 default_backward_math: FLOAT global_grad_scale: 256 engine: 'MKL2017'"
            .to_owned(),
        input("a", &[1, 1, 1, 1]),
        layer("conv", "Convolution", "a", "b", convolution),
        layer("sum", "Eltwise", "a b", "y", "eltwise_param { engine: MKLDNN }"),
    ];
    let net = nets::net(&layers.concat(), Executor::Cpu)?;
    nets::set_data(&net, "a", &[1.0])?;
    expect_top(&net, &[1, 1, 1, 1], &[2.0001])
}

fn old_layers_are_upgraded() -> Outcome {
    let definition = "input: 'a' input_shape { dim: [1, 1, 2, 1, 1] }
        layers { type: POOLING3D bottom: 'a' top: 'b' pooling_param { pool: AVE kernel_size: 1 kernel_depth: 2 } }
        layers { type: BN bottom: 'b' top: 'y' bn_param { bn_mode: INFERENCE scale_filler { value: 2 } } }";
    let net = nets::net(definition, Executor::Cpu)?;
    nets::set_data(&net, "a", &[1.0, 4.0])?;
    expect_top(&net, &[1; 5], &[5.0])
}

fn the_rate_warms_up() -> Outcome {
    // The weight's gradient is 1, so each step is the rate.
    let net = layer("weight", "Parameter", "", "y", "parameter_param { shape { dim: 1 } } loss_weight: 1");
    for (settings, rates) in [
        ("warmup_iter: 4 warmup_start_lr: 1", [1.0, 5.0, 9.0, 13.0, 17.0, 17.0]),
        ("rampup_interval: 4 rampup_lr: 1", [1.0, 2.0, 5.0, 10.0, 17.0, 17.0]),
    ] {
        let solver = nets::solver(&format!("base_lr: 17 {settings}"), &net, Executor::Cpu)?;
        for rate in rates {
            let before = nets::weights(solver.net())?[0][0];
            solver.step(1)?;
            assert_eq!(before - nets::weights(solver.net())?[0][0], rate, "{settings}");
        }
    }
    Ok(())
}

fn the_rate_drops_on_a_plateau() -> Outcome {
    // The input is the loss, less the weight's share. That weight's gradient is 1.
    let weight = layer("weight", "Parameter", "", "y", "parameter_param { shape { dim: 1 } } loss_weight: 1");
    let net = weight + &input("x", &[1]) + &layer("loss", "Power", "x", "z", "loss_weight: 1");
    let folder = tempfile::tempdir()?;
    for format in ["BINARYPROTO", "HDF5"] {
        let definition = format!(
            "lr_policy: 'plateau' base_lr: 4 gamma: 0.5 plateau_winsize: [2, 3] snapshot_prefix: {:?} snapshot_format: {format} net_param {{ {net} }}",
            folder.path().join("run")
        );
        let new_solver =
            || Outcome::Ok(Solver::new(&text::parse(definition.as_bytes(), "solver")?, Executor::Cpu.options())?);
        let (mut solver, mut rates) = (new_solver()?, Vec::new());
        for loss in [5.0, 6.0, 4.0, 7.0, 7.0, 7.0, 7.0, 7.0, 7.0, 7.0, 7.0, 7.0] {
            let before = nets::weights(solver.net())?[0][0];
            nets::set_data(solver.net(), "x", &[loss - before])?;
            solver.step(1)?;
            rates.push(before - nets::weights(solver.net())?[0][0]);
            let state = solver.snapshot()?.state;
            solver = new_solver()?;
            solver.restore(&state)?;
        }
        assert_eq!(rates, [4.0, 4.0, 4.0, 4.0, 2.0, 2.0, 2.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
        refused(solver.seek(3, 0), &["plateau"])?;
    }
    Ok(())
}

fn the_margin_grows_with_each_pass(executor: Executor) -> Outcome {
    let settings = "margin_inner_product_param { num_output: 2 base: 60 gamma: 0.5 iteration: 1 lambda_min: 16 }";
    let layers =
        input("x", &[1, 2]) + &input("label", &[1]) + &layer("fc", "MarginInnerProduct", "x label", "z y", settings);
    let net = nets::net(&layers, executor)?;
    [30.0, 24.0, 20.0, 60.0 / 3.5, 16.0].into_iter().try_for_each(|lambda| expect_top(&net, &[1], &[lambda]))
}

fn a_crf_starts_from_its_stated_weights() -> Outcome {
    let crf = |settings: &str| {
        let settings = format!("multi_stage_meanfield_param {{ {settings} }}");
        alone("MultiStageMeanfield", &[&[1, 2, 1, 1], &[1, 2, 1, 1], &[1, 3, 1, 1]], &settings, Executor::Cpu)
    };
    // One pixel sends itself its probabilities, which are halves.
    let net = crf("spatial_filter_weight: 3 bilateral_filter_weights_str: '5 7'")?;
    net.require_weights_for(net.output_indices())?;
    expect_top(&net, &[1, 2, 1, 1], &[4.0, 5.0])?;
    let net = crf("")?;
    refused(net.require_weights_for(net.output_indices()), &["'subject'"])
}

fn frozen_bn_does_not_learn(executor: Executor) -> Outcome {
    for (frozen, changed) in [(true, [false; 4]), (false, [true; 4])] {
        let settings =
            format!("param {{ lr_mult: 1 }} param {{ lr_mult: 1 }} bn_param {{ frozen: {frozen} }} loss_weight: 1");
        let net = input("x", &[2, 1]) + &layer("bn", "BN", "x", "y", &settings);
        let solver = nets::solver("base_lr: 1 weight_decay: 0.1", &net, executor)?;
        nets::set_data(solver.net(), "x", &[1.0, 3.0])?;
        let before = nets::weights(solver.net())?;
        solver.step(1)?;
        let after = nets::weights(solver.net())?;
        assert_eq!([0, 1, 2, 3].map(|index| before[index] != after[index]), changed);
    }
    Ok(())
}

fn dropout_can_sample_in_tests(executor: Executor) -> Outcome {
    let net =
        alone("Dropout", &[&[4000]], "dropout_param { dropout_ratio: 0.75 sample_weights_test: true }", executor)?;
    ferrocaffe_engine::context::set_random_seed(1);
    nets::set_data(&net, "a", &[1.0; 4000])?;
    let draw = || net.forward().map_err(Into::into).and_then(|_| nets::data(&net, "y"));
    let (first, second) = (draw()?, draw()?);
    let [dropped, kept] = [0.0, 4.0].map(|value| first.iter().filter(|&&own| own == value).count());
    assert!(dropped + kept == 4000 && (850..1150).contains(&kept) && first != second, "{kept} were kept");
    Ok(())
}

fn lstm_clips_its_gradients(executor: Executor) -> Outcome {
    let settings = "lstm_param { num_output: 1 clipping_threshold: 0.125 bias_filler { value: 1 } }";
    let net = nets::net(
        &(nets::FORCE_BACKWARD.to_owned() + &input("a", &[1, 1, 1]) + &layer("lstm", "Lstm", "a", "y", settings)),
        executor,
    )?;
    net.forward()?;
    nets::blob(&net, "y")?.diff().set(&[-100.0])?;
    net.backward()?;
    // At the first step the forget gate has nothing to forget.
    assert_eq!(net.params()[2].blob.diff().to_vec()?, [-0.125, 0.0, -0.125, -0.125]);
    Ok(())
}

/// The forks take only one image, or let the boxes of several suppress each other.
fn batches_keep_their_boxes_apart(executor: Executor) -> Outcome {
    let yolo = "yolov3_detection_output_param { num_classes: 2 num_box: 1 mask_group_num: 1 mask: 0 biases: [9, 5] \
                anchors_scale: 8 }";
    let proposal = "proposal_param { ratio: 1 scale: [1, 2] min_size: 0 }";
    let cases: [(&str, &[&[usize]], &str); 2] = [
        ("Yolov3DetectionOutput", &[&[1, 7, 3, 4]], yolo),
        ("Proposal", &[&[1, 4, 3, 4], &[1, 8, 3, 4], &[1, 3]], proposal),
    ];
    for (kind, shapes, settings) in cases {
        let (net, mut rng) = (alone(kind, shapes, settings, executor)?, Rng::new(2));
        let mut images =
            [0, 1].map(|_| Vec::from_iter(net.inputs().map(|input| nets::noise(&mut rng, input.blob.count()))));
        for (image, side) in images.iter_mut().zip([40.0, 60.0]) {
            image.get_mut(2).into_iter().for_each(|info| *info = vec![side, side, 1.0]);
        }
        let rows_of = |batch: &[Vec<Vec<f32>>]| {
            for (index, (input, shape)) in net.inputs().zip(shapes).enumerate() {
                let values = batch.iter().flat_map(|image| image[index].clone()).collect();
                Tensor { shape: [&[batch.len()], &shape[1..]].concat(), values }.write_to(&input.blob)?;
            }
            net.forward()?;
            nets::data(&net, "y")
        };
        let (first, mut second) = (rows_of(&images[..1])?, rows_of(&images[1..])?);
        second.iter_mut().step_by(if kind == "Proposal" { 5 } else { 7 }).for_each(|image| *image = 1.0);
        assert!(!first.is_empty() && !second.is_empty());
        assert_eq!(rows_of(&images)?, [first, second].concat());
    }
    Ok(())
}

fn no_proposal_leaves_empty_tops(executor: Executor) -> Outcome {
    let layers = [
        input("scores", &[1, 2, 1, 1]) + &input("offsets", &[1, 4, 1, 1]) + &input("im_info", &[1, 3]),
        layer("rois", "Proposal", "scores offsets im_info", "rois", "proposal_param { ratio: 1 scale: 1 }"),
        layer(
            "pool",
            "PSROIPooling",
            "scores rois",
            "y",
            "psroi_pooling_param { output_dim: 2 group_size: 1 spatial_scale: 1 }",
        ),
    ];
    let net = nets::net(&layers.concat(), executor)?;
    nets::set_data(&net, "scores", &[0.25, 0.75])?;
    nets::set_data(&net, "im_info", &[8.0, 8.0, 1.0])?;
    expect_top(&net, &[0, 2, 1, 1], &[])?;
    nets::set_data(&net, "im_info", &[80.0, 80.0, 1.0])?;
    expect_top(&net, &[1, 2, 1, 1], &[0.25, 0.75])
}
