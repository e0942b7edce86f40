//! Bad labels, missing data and snapshots that cannot be written.

use std::fs;

use ferrocaffe_engine::Solver;
use ferrocaffe_tests::nets::{self, input, layer, refused};
use ferrocaffe_tests::{Executor, Outcome, Suite, environment};

use super::classifier;

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::EXACT, "faults::bad_labels_change_no_weight", bad_labels);
    suite.add_on(&Executor::DEVICES, "faults::a_missing_image_is_named", missing_image);
    suite.add("faults::a_solver_survives_an_unwritable_snapshot", unwritable_snapshot);
    suite.add("faults::a_failed_restore_leaves_the_solver", failed_restore);
}

fn training_net() -> String {
    classifier() + &layer("loss", "SoftmaxWithLoss", "scores label", "loss", "")
}

/// The weights and the history.
fn learned(solver: &Solver) -> Outcome<Vec<Vec<f32>>> {
    let history = solver.history().iter().map(|blob| blob.data().to_vec()).collect::<Result<_, _>>()?;
    Ok([nets::weights(solver.net())?, history].concat())
}

fn bad_labels(executor: Executor) -> Outcome {
    let readers = [
        ("SoftmaxWithLoss", "scores index", ""),
        ("HingeLoss", "scores index", ""),
        ("MultinomialLogisticLoss", "shares index", ""),
        ("InfogainLoss", "scores index matrix", ""),
        ("Accuracy", "scores index", ""),
        ("BatchReindex", "matrix index", ""),
        ("Embed", "index", "embed_param { input_dim: 3 num_output: 2 }"),
    ];
    // Indices that exist before the pass are checked in another place than those that it computes.
    for (source, (kind, bottoms, settings)) in
        ["Flatten", "Power"].into_iter().flat_map(|source| readers.map(|reader| (source, reader)))
    {
        let definition = [
            classifier(),
            input("matrix", &[3, 3]),
            layer("shares", "Softmax", "scores", "shares", ""),
            layer("index", source, "label", "index", "flatten_param { axis: 0 } power_param { scale: 0.5 }"),
            layer("reader", kind, bottoms, "result", settings),
            layer("loss", "Reduction", "scores", "loss", "loss_weight: 1"),
        ];
        let solver = nets::solver("base_lr: 0.01 momentum: 0.9", &definition.concat(), executor)?;
        let scale = if source == "Power" { 2.0 } else { 1.0 };
        let step_with = |index: f32| {
            nets::set_data(solver.net(), "label", &[0.0, index * scale])?;
            Outcome::Ok(solver.step(1))
        };
        for _ in 0..4 {
            step_with(2.0)??;
        }
        let before = learned(&solver)?;
        for index in [3.0, -1.0, 1e9, f32::INFINITY, f32::NAN] {
            refused(step_with(index)?, &["'reader'", &index.to_string(), "0 to 2"])?;
            assert_eq!((solver.iteration(), &learned(&solver)?), (4, &before), "{kind} on {source} with {index}");
        }
        assert!(step_with(1.0)??.is_finite());
        assert_ne!(learned(&solver)?, before);
    }
    Ok(())
}

fn missing_image(executor: Executor) -> Outcome {
    let (folder, images) = (tempfile::tempdir()?, environment::data().join("conformance/formats/imagedata_png/images"));
    let list = folder.path().join("list.txt");
    let settings = format!("image_data_param {{ source: '{}' root_folder: '{}/' }}", list.display(), images.display());
    let run = || {
        let net = nets::net(&layer("images", "ImageData", "", "data label", &settings), executor)?;
        (0..3).try_for_each(|_| net.forward().map(drop))
    };
    refused(run(), &["'images'", "list.txt"])?;
    fs::write(&list, "0.png 0\n1.png 1\nabsent.png 2\n")?;
    refused(run(), &["'images'", "absent.png"])
}

fn unwritable_snapshot() -> Outcome {
    let root = tempfile::tempdir()?;
    let folder = root.path().join("snapshots");
    let build = |more: &str| {
        let settings = format!("base_lr: 0.1 max_iter: 3 snapshot_prefix: '{}/model' {more}", folder.display());
        nets::solver(&settings, &training_net(), Executor::Cpu)
    };
    let facts = [folder.to_str().ok_or("the path is not text")?, "No such file or directory"];
    refused(build("snapshot: 2"), &facts)?;
    let solver = build("")?;
    refused(solver.solve(&mut ()), &facts)?;
    assert_eq!(solver.iteration(), 0, "the fault must show before training");

    fs::create_dir(&folder)?;
    let solver = build("snapshot: 2")?;
    fs::remove_dir(&folder)?;
    refused(solver.step(2), &facts)?;
    fs::create_dir(&folder)?;
    solver.solve(&mut ())?;
    let mut names = fs::read_dir(&folder)?.map(|entry| Ok(entry?.file_name())).collect::<Outcome<Vec<_>>>()?;
    names.sort();
    assert_eq!(names, ["model_iter_3.caffemodel", "model_iter_3.solverstate"]);
    Ok(())
}

fn failed_restore() -> Outcome {
    for format in ["BINARYPROTO", "HDF5"] {
        let folder = tempfile::tempdir()?;
        let prefix = folder.path().join("model");
        let settings =
            format!("base_lr: 0.1 momentum: 0.9 snapshot_prefix: '{}' snapshot_format: {format}", prefix.display());
        let solver = nets::solver(&settings, &training_net(), Executor::Cpu)?;
        solver.step(2)?;
        let (files, saved) = (solver.snapshot()?, learned(&solver)?);
        solver.step(1)?;
        let before = learned(&solver)?;

        refused(solver.restore(&files.weights), &[".solverstate"])?;
        let adam = nets::solver(&format!("{settings} type: 'Adam'"), &training_net(), Executor::Cpu)?;
        refused(adam.restore(&files.state), &["4 blobs of history", "Adam"])?;
        let weights = fs::read(&files.weights)?;
        fs::write(&files.weights, &weights[..weights.len() / 2])?;
        refused(solver.restore(&files.state), &["model_iter_2.caffemodel"])?;
        assert_eq!((solver.iteration(), learned(&solver)?), (3, before));

        fs::write(&files.weights, weights)?;
        solver.restore(&files.state)?;
        assert_eq!((solver.iteration(), learned(&solver)?), (2, saved));
    }
    Ok(())
}
