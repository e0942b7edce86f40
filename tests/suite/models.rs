//! Layers without weights, layers of one name, NVIDIA's BatchNorm, and the means of a test.

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::solver::Means;
use ferrocaffe_engine::{Net, Solver};
use ferrocaffe_proto::weights::{self, StoredBlob, StoredLayer};
use ferrocaffe_tests::nets::{self, TRAIN, input, layer, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite, relative_error};

pub fn register(suite: &mut Suite) {
    suite.add("models::only_stated_values_stand_in_for_weights", stand_ins);
    suite.add("models::only_dependent_blobs_are_refused", dependent_blobs);
    suite.add_on(&Executor::DEVICES, "models::layers_of_one_name_train_save_and_load", layers_of_one_name);
    suite.add_on(&Executor::EXACT, "models::nvidias_batch_norm_trains_as_batch_norm_and_scale", nvidias_batch_norm);
    suite.add("models::nvidias_early_batch_norm_has_its_scale_first", nvidias_early_batch_norm);
    suite.add_on(&Executor::EXACT, "models::accuracies_of_classes_are_those_of_all_samples", accuracies_of_classes);
}

fn assert_close(actual: &[f32], expected: &[f32]) {
    let error = relative_error(actual, expected, 1e-6);
    assert!(actual.len() == expected.len() && error < 1e-5, "{actual:?} is not {expected:?}");
}

fn record(name: &str, blobs: &[(&[usize], &[f32])]) -> StoredLayer {
    let blob = |&(shape, data): &(&[usize], &[f32])| {
        Some(StoredBlob { shape: shape.to_vec(), data: data.to_vec(), ..StoredBlob::default() })
    };
    StoredLayer { name: name.to_owned(), blobs: blobs.iter().map(blob).collect(), input: None }
}

/// The layers follow `h`, the top of a Scale whose parameter `w` gets weights. The file also lists `listed`.
fn after_a_loaded_layer(layers: &str) -> Outcome<Net> {
    let first = input("x", &[1, 2, 4, 4]) + &layer("loaded", "Scale", "x", "h", "param { name: 'w' }");
    let net = nets::net(&(first + layers), Executor::Cpu)?;
    net.load_stored(vec![record("loaded", &[(&[2], &[2.0, 3.0])]), record("listed", &[])], "given")?;
    Ok(net)
}

fn require(net: &Net, blob: &str) -> ferrocaffe_engine::Result<()> {
    net.require_weights_for(&Vec::from_iter(net.blob_index(blob)))
}

fn stand_ins() -> Outcome {
    let filters = |rest: &str| format!("convolution_param {{ num_output: 2 kernel_size: 2 {rest} }}");
    for (kind, settings, is_fine) in [
        ("Convolution", &*filters(""), false),
        ("Convolution", &filters("weight_filler { type: 'xavier' }"), false),
        ("Convolution", &filters("weight_filler { std: 0.1 }"), false),
        ("Convolution", &filters("bias_filler { value: 1 }"), false),
        ("Convolution", &filters("weight_filler { value: 1 } bias_filler { type: 'gaussian' }"), false),
        ("Convolution", &filters("weight_filler { type: 'constant' }"), true),
        ("Deconvolution", &filters("weight_filler { type: 'bilinear' }"), true),
        ("InnerProduct", "inner_product_param { num_output: 2 }", false),
        ("BatchNorm", "", false),
        ("BatchNorm", "batch_norm_param { scale_filler { value: 1 } }", false),
        ("BatchNorm", "batch_norm_param { use_global_stats: false }", true),
        ("BatchNorm", "batch_norm_param { use_global_stats: false scale_bias: true }", false),
        ("Scale", "", false),
        ("Scale", "scale_param { filler { value: 0.017 } bias_term: true }", true),
        ("Scale", "blobs { shape { dim: 2 } data: [1, 2] }", true),
        ("Scale", "param { name: 'w' }", true),
        ("Scale", "param { name: 'w' } scale_param { bias_term: true }", false),
        ("Bias", "", false),
        ("PReLU", "", false),
        ("PReLU", "prelu_param { filler { value: 0.1 } }", true),
        ("Normalize", "", true),
        ("Normalize", "norm_param { channel_shared: false }", false),
    ] {
        let net = after_a_loaded_layer(&layer("new", kind, "h", "y", settings))?;
        require(&net, "h")?;
        let outcome = require(&net, "y");
        assert_eq!(outcome.is_ok(), is_fine, "{kind} {settings}");
        if !is_fine {
            refused(outcome, &["'y'", "'new'"])?;
        }
    }
    let unscaled = layer("listed", "Normalize", "h", "y", "norm_param { channel_shared: false }");
    Ok(require(&after_a_loaded_layer(&unscaled)?, "y")?)
}

fn dependent_blobs() -> Outcome {
    let layers = [
        layer("copy", "TanH", "h", "a", ""),
        layer("first", "PReLU", "a", "a", ""),
        layer("second", "Bias", "a", "b", ""),
        layer("other", "Sigmoid", "h", "c", ""),
        layer("cropped", "Crop", "c b", "cropped", ""),
        layer("joined", "Eltwise", "b c", "joined", ""),
    ];
    let net = after_a_loaded_layer(&layers.concat())?;
    ["c", "cropped"].into_iter().try_for_each(|blob| require(&net, blob))?;
    refused(require(&net, "a"), &["the layer 'first',"])?;
    refused(require(&net, "joined"), &["'first', 'second'"])?;
    net.load_stored(vec![record("first", &[(&[2], &[1.0, 1.0])])], "a second file")?;
    refused(require(&net, "joined"), &["the layer 'second',"])
}

fn towers(second_name: &str, second_params: &str) -> String {
    let tower = |name, bottom, top, params: &str| {
        let product = "inner_product_param { num_output: 2 weight_filler { type: 'xavier' } }";
        layer(name, "InnerProduct", bottom, top, &format!("{params} {product}"))
    };
    let samples = "dummy_data_param { shape { dim: [2, 3] } data_filler [{ value: 1 }, { value: -2 }] }";
    [
        layer("samples", "DummyData", "", "left right", samples),
        tower("tower", "left", "a", "param { name: 'w' } param { name: 'b' }"),
        layer("tower", "TanH", "a", "a", ""),
        tower(second_name, "right", "b", second_params),
        layer("loss", "EuclideanLoss", "a b", "loss", ""),
    ]
    .concat()
}

fn layers_of_one_name(executor: Executor) -> Outcome {
    let shared = "param { name: 'w' } param { name: 'b' }";
    let train = |second_name| -> Outcome<Solver> {
        let settings = "base_lr: 0.05 random_seed: 1 test_iter: 1 test_interval: 10";
        let solver = nets::solver(settings, &towers(second_name, shared), executor)?;
        solver.step(3)?;
        Ok(solver)
    };
    let (solver, reference) = (train("tower")?, train("twin")?);
    let trained = nets::weights(solver.net())?;
    assert_close(&trained.concat(), &nets::weights(reference.net())?.concat());
    assert_close(&[solver.test(0, &mut ())?.ok_or("it stopped")?.loss], &[reference.net().forward()?]);

    let folder = tempfile::tempdir()?;
    let [binary, hdf5] = ["weights.caffemodel", "weights.h5"].map(|name| folder.path().join(name));
    solver.net().save(&binary)?;
    solver.net().save_hdf5(&hdf5, true)?;
    assert_eq!(weights::read(&hdf5)?.len(), 1);
    for file in [binary, hdf5] {
        let net = nets::net(&towers("tower", shared), executor)?;
        assert_eq!((net.load_weights(&file)?, nets::weights(&net)?), (Vec::new(), trained.clone()));
    }
    ["", "param { name: 'w' }"]
        .into_iter()
        .try_for_each(|params| refused(nets::net(&towers("tower", params), executor), &["'tower'", "share"]))
}

fn nvidias_batch_norm(executor: Executor) -> Outcome {
    let shape = [3, 2, 4, 4];
    let solver = |normalisation: &str| {
        let net = [
            &input("x", &shape),
            &input("target", &shape),
            &*layer("before", "Bias", "x", "h", ""),
            normalisation,
            &layer("loss", "EuclideanLoss", "h target", "loss", ""),
        ];
        nets::solver("base_lr: 0.01 weight_decay: 0.1 test_iter: 1 test_interval: 99", &net.concat(), executor)
    };
    let norm = |rest| {
        layer("norm", "BatchNorm", "h", "h", &format!("batch_norm_param {{ moving_average_fraction: 0.8 {rest} }}"))
    };
    let one = solver(&norm("scale_filler { value: 2 } bias_filler { value: 0.5 } engine: CUDNN"))?;
    let scale = "scale_param { filler { value: 2 } bias_term: true bias_filler { value: 0.5 } }";
    let two = solver(&(norm("") + &layer("scale", "Scale", "h", "h", scale)))?;
    let mut rng = Rng::new(1);
    for _ in 0..4 {
        for name in ["x", "target"] {
            let values = nets::noise(&mut rng, shape.iter().product());
            for net in [one.net(), &one.test_nets()[0], two.net(), &two.test_nets()[0]] {
                nets::set_data(net, name, &values)?;
            }
        }
        assert_close(&[one.step(1)?], &[two.step(1)?]);
        assert_close(&[one.test_nets()[0].forward()?], &[two.test_nets()[0].forward()?]);
    }
    // The fork reads the mean and the variance without dividing them.
    let (stored, mut expected) = (nets::weights(one.net())?, nets::weights(two.net())?);
    let weight = expected[3][0];
    expected[1..3].iter_mut().flatten().for_each(|sum| *sum /= weight);
    assert_close(&stored.concat(), &expected.concat());
    Ok(())
}

fn nvidias_early_batch_norm() -> Outcome {
    let settings = "param { lr_mult: 2 } param { lr_mult: 3 } batch_norm_param { scale_filler { value: 1 } eps: 0 }";
    let net = nets::net(&(input("x", &[1, 2]) + &layer("norm", "BatchNorm", "x", "y", settings)), Executor::Cpu)?;
    assert_eq!(Vec::from_iter(net.params().iter().map(|param| param.lr_mult)), [0.0, 0.0, 0.0, 2.0, 3.0]);
    let values = [[2.0, 3.0], [10.0, 20.0], [1.0, -1.0], [4.0, 16.0]];
    let mut blobs: Vec<(&[usize], &[f32])> = values.iter().map(|pair| (&[1, 2, 1, 1][..], &pair[..])).collect();
    blobs.push((&[1, 1, 1, 1], &[77.0]));
    net.load_stored(vec![record("norm", &blobs)], "given")?;
    nets::set_data(&net, "x", &[5.0, 3.0])?;
    net.forward()?;
    assert_close(&nets::data(&net, "y")?, &[14.0, 23.0]);
    Ok(())
}

/// Sorted labels, which a layer computes. Class 3 never occurs, and a whole batch of class 4 is ignored.
fn accuracies_of_classes(executor: Executor) -> Outcome {
    const BATCH: usize = 4;
    let definition = [
        TRAIN,
        &input("scores", &[BATCH, 5]),
        &input("halves", &[BATCH]),
        &layer("labels", "Power", "halves", "labels", "power_param { scale: 2 }"),
        &layer("accuracy", "Accuracy", "scores labels", "all classes", "accuracy_param { ignore_label: 4 }"),
    ];
    let (net, mut rng) = (nets::net(&definition.concat(), executor)?, Rng::new(2));
    for _ in 0..5 {
        let mut labels: Vec<usize> = (0..5 * BATCH).map(|_| rng.below(3)).chain([4; BATCH]).collect();
        labels.sort();
        let (mut means, mut hits, mut counts) = (Means::default(), [0.0; 5], [0.0_f32; 5]);
        for batch in labels.chunks(BATCH) {
            let mut scores = [[0.0; 5]; BATCH];
            for (row, &label) in scores.iter_mut().zip(batch).filter(|(_, label)| **label != 4) {
                row[if rng.below(4) == 0 { 3 } else { label }] = 1.0;
                hits[label] += row[label];
                counts[label] += 1.0;
            }
            nets::set_data(&net, "scores", scores.as_flattened())?;
            nets::set_data(&net, "halves", &Vec::from_iter(batch.iter().map(|&label| label as f32 / 2.0)))?;
            let of_pass = &means.run_pass(&net)?[1].values;
            assert!((0..5).all(|class| batch.contains(&class) || of_pass[class] == 0.0));
        }
        let scores = means.scores();
        assert_close(&scores[0].values, &[hits.iter().sum::<f32>() / counts.iter().sum::<f32>()]);
        assert_close(&scores[1].values, &[0, 1, 2, 3, 4].map(|class| hits[class] / counts[class].max(1.0)));
    }
    Ok(())
}
