//! What the layers of Caffe's forks do where neither OpenCV nor PyTorch can say, and what they refuse.

use ferrocaffe_engine::Net;
use ferrocaffe_proto::schema::{LayerParameter, NetParameter};
use ferrocaffe_proto::weights::{StoredBlob, StoredLayer};
use ferrocaffe_proto::{decode, text};
use ferrocaffe_tests::nets::{self, input, layer, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite, Tensor};

pub fn register(suite: &mut Suite) {
    suite.add("forks::mistakes_are_named", mistakes_are_named);
    suite.add("forks::their_field_numbers_mean_nothing_here", their_field_numbers_mean_nothing_here);
    suite.add("forks::normalize_takes_any_stored_scale", normalize_takes_any_stored_scale);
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
    let cases: [(&str, &[&[usize]], &str, &str); 14] = [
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
    let bias = StoredLayer { name: "bias".into(), blobs: vec![Some(net.params()[0].blob.to_stored(false)?)] };
    assert_eq!(net.load_stored(vec![bias, StoredLayer { name: "unit".into(), blobs: Vec::new() }], "file")?, ["unit"]);
    nets::set_data(&net, "a", &[2.0, 3.0])?;
    expect_top(&net, &[1, 2], &[0.6, 0.8])?;
    let scale = StoredBlob { shape: vec![1], data: vec![10.0], ..StoredBlob::default() };
    net.load_stored(vec![StoredLayer { name: "unit".into(), blobs: vec![Some(scale)] }], "file")?;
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
