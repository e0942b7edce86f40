//! Training and running detectors at their real sizes, where kernels take other paths than in the stored cases.

use std::sync::Arc;

use ferrocaffe_engine::boxes::{AveragePrecision, Verdict};
use ferrocaffe_engine::ir::Op;
use ferrocaffe_engine::plan::Target;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Solver, context};
use ferrocaffe_proto::text;
use ferrocaffe_tests::nets::{self, FORCE_BACKWARD, TRAIN, input, layer, refused};
use ferrocaffe_tests::{Executor, Outcome, Retargeted, Suite, Tensor};

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::OPTIMISED, "detectors::crowds_match_as_in_the_reference", crowds_match);
    suite.add_on(&[Executor::Fused, Executor::Gpu], "detectors::a_device_suppresses_as_the_host_does", suppression);
    suite.add_on(&Executor::EXACT, "detectors::wrong_objects_change_no_weight", wrong_objects_change_no_weight);
    suite.add("detectors::a_device_without_matching_has_the_cpu_do_it", the_cpu_stands_in);
    suite.add("detectors::average_precisions_follow_their_definitions", average_precisions);
    suite.add("detectors::a_test_gives_the_mean_average_precision", a_test_gives_the_mean);
    suite.add("detectors::targets_are_drawn_in_their_shares", targets_are_drawn_in_their_shares);
}

/// Multiples of 1/64, so that overlaps are exact, and many are equal.
fn random_box(rng: &mut Rng) -> [f32; 4] {
    let [left, top, width, height] = [48, 48, 16, 16].map(|limit| rng.below(limit) as f32);
    [left, top, left + width + 1.0, top + height + 1.0].map(|place| place / 64.0)
}

fn random_priors(rng: &mut Rng, count: usize) -> Vec<f32> {
    [(0..count).flat_map(|_| random_box(rng)).collect(), vec![0.25; 4 * count]].concat()
}

fn random_objects(rng: &mut Rng, images: usize, count: usize) -> Vec<f32> {
    let row = |_| {
        [&[rng.below(images + 1) as f32 - 1.0, 1.0 + rng.below(2) as f32, 0.0], &random_box(rng)[..], &[0.0]].concat()
    };
    (0..count).flat_map(row).collect()
}

/// Few different values, so that ranks tie, and never nearly do.
fn coarse(rng: &mut Rng, count: usize, levels: usize) -> Vec<f32> {
    (0..count).map(|_| rng.below(levels) as f32 / levels as f32).collect()
}

fn box_inputs(images: usize, boxes: usize) -> String {
    [input("loc", &[images, 4 * boxes]), input("conf", &[images, 3 * boxes]), input("priors", &[1, 2, 4 * boxes])]
        .concat()
}

fn crowds_match(executor: Executor) -> Outcome {
    for (images, boxes, objects) in [(1, 1, 0), (3, 40, 200), (2, 3000, 9), (2, 1500, 700)] {
        let loss = layer("y", "MultiBoxLoss", "loc conf priors label", "y", "multibox_loss_param { num_classes: 3 }");
        let definition =
            [FORCE_BACKWARD, &box_inputs(images, boxes), &input("label", &[1, 1, objects, 8]), &loss].concat();
        let run = |executor| {
            let (net, rng) = (nets::net(&definition, executor)?, &mut Rng::new(boxes as u64));
            let scores = coarse(rng, images * boxes, 50).into_iter().flat_map(|background| [background, 0.0, 0.5]);
            nets::set_data(&net, "conf", &scores.collect::<Vec<_>>())?;
            nets::set_data(&net, "loc", &nets::noise(rng, 4 * images * boxes))?;
            nets::set_data(&net, "priors", &random_priors(rng, boxes))?;
            nets::set_data(&net, "label", &random_objects(rng, images, objects))?;
            let (loss, diff) = (net.forward_backward()?, |name| Tensor::diff_of(&nets::blob(&net, name)?));
            Outcome::Ok([Tensor::scalar(loss), diff("loc")?, diff("conf")?])
        };
        for (actual, expected) in run(executor)?.iter().zip(run(Executor::Reference)?) {
            actual.check_against(&expected, 1e-5, &format!("{boxes} boxes and {objects} objects"))?;
        }
    }
    Ok(())
}

fn suppression(executor: Executor) -> Outcome {
    for (images, boxes, settings) in [
        (1, 1, "keep_top_k: 1"),
        (2, 900, "keep_top_k: 50 confidence_threshold: 0.9 clip: true"),
        (3, 5000, "keep_top_k: 200 nms_param { top_k: 400 nms_threshold: 0.45 }"),
        (1, 5000, "keep_top_k: 1024 background_label_id: -1 nms_param { nms_threshold: 0.6 }"),
        (2, 4000, "keep_top_k: 750 nms_param { top_k: 2500 nms_threshold: 0.1 }"),
        (2, 100, "keep_top_k: 9 confidence_threshold: 1"),
    ] {
        let settings = format!("detection_output_param {{ num_classes: 3 {settings} }}");
        let definition = box_inputs(images, boxes) + &layer("y", "DetectionOutput", "loc conf priors", "y", &settings);
        let (device, host) = (nets::net(&definition, executor)?, nets::net(&definition, Executor::Cpu)?);
        // A GPU replays a plan from its third run on.
        for seed in 0..if executor.is_gpu() { 4 } else { 1 } {
            let run = |net: &Net| {
                let rng = &mut Rng::new(seed);
                nets::set_data(net, "conf", &coarse(rng, 3 * images * boxes, 300))?;
                nets::set_data(net, "loc", &coarse(rng, 4 * images * boxes, 8))?;
                nets::set_data(net, "priors", &random_priors(rng, boxes))?;
                net.forward()?;
                Tensor::data_of(&nets::blob(net, "y")?)
            };
            run(&device)?.check_against(&run(&host)?, 0.0, &settings)?;
        }
        let plan = device.latest_plan()?.ok_or("no plan ran")?;
        assert!(plan.steps.iter().any(|step| matches!(step.node.op, Op::SuppressBoxes(_))));
    }
    Ok(())
}

/// A solver whose offsets and scores are parameters, for two images and 40 boxes.
fn box_solver(options: NetOptions) -> Outcome<Solver> {
    let parameter =
        |name, size| layer(name, "Parameter", "", name, &format!("parameter_param {{ shape {{ dim: [2, {size}] }} }}"));
    let net = [
        parameter("loc", 160),
        parameter("conf", 120),
        input("priors", &[1, 2, 160]),
        input("label", &[1, 1, 5, 8]),
        layer(
            "loss",
            "MultiBoxLoss",
            "loc conf priors label",
            "y",
            "multibox_loss_param { num_classes: 3 } loss_weight: 2",
        ),
    ];
    let definition = format!("lr_policy: 'fixed' base_lr: 1 momentum: 0.5 net_param {{ {} }}", net.concat());
    let solver = Solver::new(&text::parse(definition.as_bytes(), "solver")?, options)?;
    nets::set_data(solver.net(), "priors", &random_priors(&mut Rng::new(1), 40))?;
    Ok(solver)
}

fn wrong_objects_change_no_weight(executor: Executor) -> Outcome {
    let solver = box_solver(executor.options())?;
    let objects = |image: f32, label: f32| [image, label, 0.0, 0.1, 0.1, 0.4, 0.4, 0.0].repeat(5);
    for (image, label, fact) in [(2.0, 1.0, "image 2"), (0.0, 3.0, "label 3"), (1.0, 0.0, "background")] {
        nets::set_data(solver.net(), "label", &objects(image, label))?;
        refused(solver.step(1), &["'loss'", fact])?;
    }
    assert!(nets::weights(solver.net())?.concat().iter().all(|&weight| weight == 0.0));
    nets::set_data(solver.net(), "label", &objects(-1.0, -1.0))?;
    assert_eq!(solver.step(1)?, 0.0);
    nets::set_data(solver.net(), "label", &objects(1.0, 2.0))?;
    assert!(solver.step(1)? > solver.step(1)?);
    Ok(())
}

fn the_cpu_stands_in() -> Outcome {
    let device = Executor::Fused.options().backend.ok_or("no backend")?;
    let target = Target { takes_box_matching: false, ..device.target() };
    // SAFETY: the target asks for less than the backend's own.
    let backend = Arc::new(unsafe { Retargeted::new(device, target) });
    let train = |options| {
        let (solver, mut rng, mut values) = (box_solver(options)?, Rng::new(3), Vec::new());
        for _ in 0..4 {
            nets::set_data(solver.net(), "label", &random_objects(&mut rng, 2, 5))?;
            values.extend([solver.step(1)?, solver.net().forward()?]);
            solver.net().backward()?;
            values.extend(solver.net().params()[0].blob.diff().to_vec()?);
        }
        values.extend(nets::weights(solver.net())?.concat());
        Outcome::Ok(Tensor { shape: vec![values.len()], values })
    };
    let actual = train(NetOptions { backend: Some(backend), ..NetOptions::default() })?;
    actual.check_against(&train(Executor::Cpu.options())?, 1e-5, "losses, gradients and weights")
}

fn average_precisions() -> Outcome {
    let mut rng = Rng::new(4);
    for _ in 0..300 {
        let verdicts = Vec::from_iter((0..rng.below(30)).map(|_| Verdict { score: 0.0, is_right: rng.below(2) == 0 }));
        let right_among = |count: usize| verdicts[..count].iter().filter(|verdict| verdict.is_right).count();
        let objects = (right_among(verdicts.len()) + rng.below(3)).max(1);
        let precision = |count: usize| right_among(count) as f64 / count as f64;
        // The best precision where the recall is at least a fraction.
        let raised = |above: usize, below: usize| {
            (1..=verdicts.len())
                .filter(|&count| right_among(count) * below >= above * objects)
                .map(precision)
                .fold(0.0, f64::max)
        };
        let hits = (1..=verdicts.len()).filter(|&count| verdicts[count - 1].is_right);
        for (name, expected) in [
            ("Integral", hits.map(precision).sum::<f64>() / objects as f64),
            ("MaxIntegral", (1..=objects).map(|found| raised(found, objects)).sum::<f64>() / objects as f64),
            ("11point", (0..=10).map(|point| raised(point, 10)).sum::<f64>() / 11.0),
            ("101point", (0..=100).map(|point| raised(point, 100)).sum::<f64>() / 101.0),
        ] {
            let actual = AveragePrecision::named(name).ok_or(name)?.of(&verdicts, objects);
            assert!(
                (actual - expected).abs() < 1e-12,
                "{name} is {actual}, not {expected}, for {objects}: {verdicts:?}"
            );
        }
    }
    Ok(())
}

fn a_test_gives_the_mean() -> Outcome {
    let folder = tempfile::tempdir()?;
    let sizes = folder.path().join("sizes.txt");
    std::fs::write(&sizes, "a photo 10 10\n")?;
    let solver = |version: &str, settings: &str| {
        let evaluate = format!("detection_evaluate_param {{ num_classes: 3 {settings} }}");
        let net = input("found", &[1, 1, 2, 7])
            + &input("label", &[1, 1, 1, 8])
            + &layer("y", "DetectionEvaluate", "found label", "y", &evaluate);
        nets::solver(
            &format!("test_iter: 2 test_interval: 1 eval_type: 'detection' ap_version: '{version}'"),
            &net,
            Executor::Cpu,
        )
    };
    // The better detection overlaps the object by 4/9, which is 9/16 in pixels. The second class has no object.
    for (version, settings, expected) in [
        ("Integral", String::new(), (1.0 / 3.0 + 2.0 / 4.0) / 4.0),
        ("11point", String::new(), 0.25),
        ("11point", format!("name_size_file: {sizes:?}"), 0.5),
    ] {
        let solver = solver(version, &settings)?;
        let found = [0.0, 1.0, 0.9, 0.0, 0.0, 0.2, 0.2, 0.0, 1.0, 0.8, 0.0, 0.0, 0.3, 0.3];
        nets::set_data(&solver.test_nets()[0], "found", &found)?;
        nets::set_data(&solver.test_nets()[0], "label", &[0.0, 1.0, 0.0, 0.0, 0.0, 0.3, 0.3, 0.0])?;
        let scores = solver.test(0, &mut ())?.ok_or("the test was stopped")?.scores;
        assert!(matches!(scores[0].values[..], [mean] if (mean - expected).abs() < 1e-6), "{scores:?}, not {expected}");
    }
    refused(solver("12point", ""), &["ap_version '12point'"])?;
    refused(solver("11point", "name_size_file: 'absent.txt'"), &["absent.txt"])
}

fn targets_are_drawn_in_their_shares() -> Outcome {
    let python =
        |module, class, text| format!("python_param {{ module: 'rpn.{module}' layer: '{class}' param_str: '{text}' }}");
    let for_anchors = python("anchor_target_layer", "AnchorTargetLayer", "feat_stride: 2, scales: [4]");
    let for_regions = python("proposal_target_layer", "ProposalTargetLayer", "num_classes: 3");
    let layers = [
        TRAIN.to_owned(),
        input("scores", &[1, 6, 100, 100])
            + &input("objects", &[9, 5])
            + &input("info", &[1, 3])
            + &input("rois", &[400, 5]),
        layer("anchors", "Python", "scores objects info", "anchor_labels a b c", &for_anchors),
        layer("regions", "Python", "rois objects", "drawn region_labels d e f", &for_regions),
    ];
    context::set_random_seed(1);
    let net = nets::net(&layers.concat(), Executor::Cpu)?;
    let object = |index: usize| [40 + 20 * index, 40, 103 + 20 * index, 103, 2].map(|value| value as f32);
    nets::set_data(&net, "objects", &(0..9).flat_map(object).collect::<Vec<_>>())?;
    nets::set_data(&net, "info", &[400.0, 400.0, 1.0])?;
    nets::set_data(&net, "rois", &[0.0, 41.0, 41.0, 100.0, 100.0, 0.0, 300.0, 300.0, 350.0, 350.0].repeat(200))?;
    let draw = || net.forward().map_err(Into::into).and_then(|_| nets::data(&net, "anchor_labels"));
    let (first, second) = (draw()?, draw()?);
    let count = |labels: &[f32], label: f32| labels.iter().filter(|&&own| own == label).count();
    assert!([count(&first, 1.0), count(&first, 0.0)] == [128, 128] && first != second);
    assert_eq!(nets::data(&net, "region_labels")?, [vec![2.0; 32], vec![0.0; 96]].concat());
    Ok(())
}
