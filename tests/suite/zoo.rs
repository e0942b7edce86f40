//! The census of well-known public repositories: which of their nets run and train, and which of their solvers step.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use ferrocaffe::{Model, definition};
use ferrocaffe_engine::layers::registry;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Blob, Error, Net, NetBlob, Phase, Result, Solver, shape};
use ferrocaffe_proto::schema::NetParameter;
use ferrocaffe_proto::{files, text};
use ferrocaffe_tests::nets::{self, input, layer};
use ferrocaffe_tests::{Executor, Need, Outcome, Suite, environment};
use tempfile::TempDir;

/// The repositories whose deploy nets need layers that are absent.
const REFUSED: [&str; 3] = ["TheLegendAli+DeepLab-Context", "daijifeng001+MNC", "zhaoweicai+cascade-rcnn"];

/// The repositories whose training nets need more than a data layer that is absent.
const UNTRAINED: [&str; 12] = [
    "TheLegendAli+DeepLab-Context",
    "TimoSaemann+ENet",
    "YuwenXiong+py-R-FCN",
    "daijifeng001+MNC",
    "eric612+MobileNet-YOLO",
    "intel+caffe",
    "mahyarnajibi+SSH",
    "opencv+opencv_contrib",
    "peteanderson80+bottom-up-attention",
    "senlinuc+caffe_ocr",
    "twhui+LiteFlowNet",
    "zhaoweicai+cascade-rcnn",
];
/// These would run, but their forks' SigmoidCrossEntropyLoss balances the classes.
const OTHER_LOSS: [&str; 2] = ["s9xie+hed", "yun-liu+RCF"];

/// Each net runs at the first of these sides that it accepts, or else at its own size.
const SMALL_SIDES: [usize; 4] = [32, 64, 96, 128];

pub fn register(suite: &mut Suite) {
    for (executor, needs) in [(Executor::Cpu, &[Need::Shared][..]), (Executor::Gpu, &[Need::Shared, Need::Gpu])] {
        let name = format!("zoo::deploy_nets_run::{}", executor.name());
        suite.add_needing(needs, &name, move || deploy_nets_run(executor));
        let name = format!("zoo::training_nets_run::{}", executor.name());
        suite.add_needing(needs, &name, move || training_nets_run(executor));
    }
    suite.add_needing(&[Need::Shared], "zoo::solvers_step", solvers_step);
}

/// A file of the census.
struct Entry {
    repository: String,
    path: PathBuf,
}

/// The files of one kind, which last as long as the folder.
fn census(kind: &str) -> Outcome<(TempDir, Vec<Entry>)> {
    let (zoo, folder) = (environment::shared()?.join("zoo"), tempfile::tempdir()?);
    let mut unpack = Command::new("tar");
    let status = unpack.arg("xf").arg(zoo.join("definitions.tar.xz")).arg("-C").arg(folder.path()).status()?;
    assert!(status.success(), "tar, with xz, could not unpack the definitions");
    let table = fs::read_to_string(zoo.join("census.tsv"))?;
    let names = table.lines().filter_map(|row| row.strip_prefix(kind)?.split('\t').nth(1));
    let entry = |name: &str| Entry {
        repository: name.split('/').next().unwrap_or(name).to_owned(),
        path: folder.path().join(name),
    };
    let entries = names.map(entry).collect();
    Ok((folder, entries))
}

fn deploy_nets_run(executor: Executor) -> Outcome {
    let (_folder, entries) = census("deploy")?;
    let mut ran = 0;
    for Entry { repository, path } in entries {
        let read = || {
            let mut net = files::read_net(&path)?;
            net.state.get_or_insert_default().set_phase(Phase::Test);
            definition::strip_fillers(&mut net);
            load(&net, executor).map(|_| net)
        };
        match read() {
            Ok(net) => {
                run(net, executor).map_err(|cause| format!("{repository}: {}", cause.message().unwrap_or("")))?;
                ran += 1;
            }
            Err(error) => assert!(REFUSED.contains(&&*repository), "{error}"),
        }
    }
    assert!(ran >= 66, "only {ran} nets ran");
    Ok(())
}

fn load(definition: &NetParameter, executor: Executor) -> Result<Net> {
    Model::new(definition, None, [], executor.options())?.net()
}

/// The net for one item, as small as it can be.
fn shrunk(mut definition: NetParameter, executor: Executor) -> Result<Net> {
    definition::video_data_to_inputs(&mut definition.layer);
    definition::set_batch_size(&mut definition.layer, 1);
    let at_side = |side: usize| {
        let mut small = definition.clone();
        let inputs = small.layer.iter_mut().flat_map(|layer| &mut layer.input_param);
        for sizes in inputs.flat_map(|input| &mut input.shape).map(|shape| &mut shape.dim) {
            if let [_, _, .., height, width] = &mut sizes[..] {
                (*height, *width) = ((*height).min(side as i64), (*width).min(side as i64));
            }
        }
        load(&small, executor).ok()
    };
    let sides = if env::var_os("FERROCAFFE_ZOO_FULL_SIZE").is_some() { &[][..] } else { &SMALL_SIDES };
    sides.iter().copied().find_map(at_side).map_or_else(|| load(&definition, executor), Ok)
}

/// Gives a net made-up weights and inputs.
fn make_up(net: &Net) -> Outcome {
    let noise = nets::noise(&mut Rng::new(1), 4099);
    let fill = |blob: &Blob, centre: f32, spread: f32| {
        let pattern: Vec<f32> = noise.iter().map(|value| centre + spread * value).collect();
        let repeat = |part: &mut [f32]| part.copy_from_slice(&pattern[..part.len()]);
        blob.data().overwrite(|values| values.chunks_mut(pattern.len()).for_each(repeat))
    };
    for param in net.params() {
        let sizes = param.blob.shape();
        // Scales, biases and variances are positive, and filters keep their inputs' size.
        match sizes.iter().filter(|&&size| size > 1).count() {
            0 | 1 => fill(&param.blob, 0.5, 0.1)?,
            _ => fill(&param.blob, 0.0, (shape::count(&sizes[1..]) as f32).sqrt().recip())?,
        }
    }
    let image = net.inputs().next().map_or(Vec::new(), |first| first.blob.shape());
    for named in net.inputs() {
        fill(&named.blob, 0.5, 0.49)?;
        if let ("im_info", &[_, _, height, width]) = (&*named.name, &image[..]) {
            named.blob.data().write(|info| info[..2].copy_from_slice(&[height as f32, width as f32]))?;
        }
    }
    Ok(())
}

/// A forward pass with made-up weights and data must give finite outputs.
fn run(definition: NetParameter, executor: Executor) -> Outcome {
    let net = shrunk(definition, executor)?;
    make_up(&net)?;
    net.forward()?;
    // A detector may find nothing, so what its host layers read counts too.
    let read = net.layers().iter().filter(|layer| layer.is_on_host()).flat_map(|layer| &layer.bottoms);
    let mut count = 0;
    for output in net.outputs().chain(read.map(|&blob| &net.blobs()[blob])) {
        let values = output.blob.data().to_vec()?;
        values.iter().all(|value| value.is_finite()).then_some(()).ok_or(format!("'{}' is not finite", output.name))?;
        count += values.len();
    }
    Ok((count > 0).then_some(()).ok_or("its outputs are empty")?)
}

/// Input layers stand in for the data layers. A net counts as whole if it would load without that, given its files.
fn training_nets_run(executor: Executor) -> Outcome {
    let (_folder, entries) = census("train")?;
    let (mut ran, mut whole) = (0, 0);
    for Entry { repository, path } in entries.into_iter().filter(|entry| !OTHER_LOSS.contains(&&*entry.repository)) {
        match for_training(&path, &repository, executor) {
            Ok(net) => train(&net).map_err(|cause| format!("{repository}: {}", cause.message().unwrap_or("")))?,
            Err(error) => {
                assert!(UNTRAINED.contains(&&*repository), "{repository}: {error}");
                println!("{repository} is refused: {error}");
                continue;
            }
        }
        let has_all_layers = |net: NetParameter| net.layer.iter().all(|layer| registry::complaint(layer).is_none());
        let is_whole = files::read_net(&path).is_ok_and(has_all_layers);
        println!("{repository} trains {}", if is_whole { "as it is" } else { "from Input layers" });
        (ran, whole) = (ran + 1, whole + usize::from(is_whole));
    }
    assert!(ran >= 30 && whole >= 22, "{ran} nets ran, and {whole} have their data layers");
    Ok(())
}

/// The net for one item, as small as it can be.
fn for_training(path: &Path, repository: &str, executor: Executor) -> Result<Net> {
    let mut net = definition::in_phase(files::read_net_with_any_sources(path)?, &Default::default(), Phase::Train)?;
    definition::strip_fillers(&mut net);
    // SegNet fixes those for its own size of image.
    for param in net.layer.iter_mut().flat_map(|layer| &mut layer.upsample_param) {
        (param.upsample_h, param.upsample_w) = (None, None);
    }
    let at_side = |side: usize| {
        let image = vec![1, 3, side, side];
        let shapes = match repository.split_once('+').map_or("", |(_, name)| name) {
            "caffe-posenet" => vec![image, vec![1, 7, 1, 1]],
            "caffe-vdsr" => vec![vec![1, 1, side, side]],
            "C3D" => vec![vec![1, 3, 16, side / 2, side / 2]],
            "GOTURN" => vec![image.clone(), image],
            "Realtime_Multi-Person_Pose_Estimation" => vec![vec![1, 4, side, side], vec![1, 114, side / 8, side / 8]],
            "temporal-segment-networks" => vec![vec![1, 9, side, side]],
            _ => vec![image],
        };
        let mut small = net.clone();
        definition::reshape_sources(&mut small, &shapes[0], &shapes[1..])?;
        Net::new(&small, executor.options())
    };
    [64, 128, 224].into_iter().find_map(|side| at_side(side).ok()).map_or_else(|| at_side(320), Ok)
}

/// The loss must be finite, and give finite gradients to most layers that learn.
fn train(net: &Net) -> Outcome {
    make_up(net)?;
    for NetBlob { name, blob, .. } in net.inputs() {
        match (&**name, &blob.shape()[..]) {
            (_, [1, 1, 1, 8]) => blob.data().set(&[0.0, 1.0, 0.0, 0.2, 0.1, 0.9, 0.8, 0.0])?,
            ("gt_boxes", _) => blob.data().set(&[10.0, 5.0, 50.0, 60.0, 1.0])?,
            ("rois", _) => blob.data().set(&[0.0, 10.0, 5.0, 50.0, 60.0])?,
            _ => {}
        }
    }
    let loss = net.forward_backward()?;
    let learning = net.params().iter().filter(|param| param.lr_mult != 0.0);
    let sizes = learning.map(|param| param.blob.asum(true)).collect::<Result<Vec<_>>>()?;
    let moved = sizes.iter().filter(|&&size| size > 0.0).count();
    let is_sound =
        loss.is_finite() && loss > 0.0 && sizes.iter().all(|size| size.is_finite()) && 4 * moved > sizes.len();
    Ok(is_sound.then_some(()).ok_or(format!("its loss is {loss}, and its gradients are {sizes:?}"))?)
}

/// Each solver gets a net of one weight in place of its own.
fn solvers_step() -> Outcome {
    let small = [
        input("x", &[1, 1]),
        layer("fc", "InnerProduct", "x", "y", "inner_product_param { num_output: 1 } loss_weight: 1"),
    ];
    let net: NetParameter = text::parse(small.concat().as_bytes(), "net")?;
    let (folder, entries) = census("solver")?;
    let (mut read, mut refusals) = (0, Vec::new());
    for mut param in entries.iter().filter_map(|entry| files::read_solver(&entry.path).ok()) {
        (param.net, param.train_net, param.net_param) = (None, None, Some(net.clone()));
        (param.test_net, param.test_state, param.weights) = Default::default();
        param.test_iter.fill(1);
        param.snapshot_prefix = Some(folder.path().join("snapshot").display().to_string());
        refusals.extend(Solver::new(&param, Executor::Cpu.options()).and_then(|solver| solver.step(2)).err());
        read += 1;
    }
    // The others score their tests in another fork's way, are for no iteration, or have a mistake that Caffe refuses.
    let is_known = |error: &Error| {
        ["eval_type", "max_iter", "test_interval"].iter().any(|cause| error.to_string().contains(cause))
    };
    refusals.iter().for_each(|error| println!("A solver is refused: {error}"));
    assert!(refusals.iter().all(is_known));
    assert!(read >= 44 && read - refusals.len() >= 41, "{read} were read, and {} of them refused", refusals.len());
    Ok(())
}
