//! Trained models as their authors published them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use ferrocaffe_cpu::{InstructionSet, backend_with};
use ferrocaffe_cuda::kernels::{self, Source};
use ferrocaffe_engine::plan::{Plan, Stage, Target};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{
    Backend, Bindings, Device, Net, NetOptions, Precision, Program, Result, Session, memory, settings,
};
use ferrocaffe_proto::files;
use ferrocaffe_tests::{Executor, Need, Outcome, Suite, Tensor, TensorFile, environment, logs, nets, values_named};
use parking_lot::Mutex;

use crate::meter;

const MODELS: [&str; 5] = ["mtcnn_pnet", "mtcnn_rnet", "ultraface_slim", "wechat_qr_detect", "wechat_qr_sr"];
/// Of each value, as docs/opencv.md promises.
const ABSOLUTE_TOLERANCE: f32 = 2e-5;
/// Of a whole output, whose values may all be small.
const RELATIVE_TOLERANCE: f64 = 1e-3;
/// A GPU replays a plan from its third run on, and reading an inner blob makes a new plan.
const ROUNDS: usize = 5;
const PYRAMID_SIZES: usize = 200;
const SMALL_PLAN_CACHE: &[(&str, &str)] = &[("FERROCAFFE_PLAN_CACHE_MIB", "1")];

pub fn register(suite: &mut Suite) {
    const NEW_SIZES: &str = "pretrained::new_sizes_need_no_library_and_little_tuning::gpu_tf32";
    suite.add_needing(&[Need::Shared, Need::Cuda], NEW_SIZES, || environment::alone(NEW_SIZES, &[], new_sizes));
    for executor in Executor::DEVICES {
        let needs = &[Need::Shared, Need::Gpu][..if executor.is_gpu() { 2 } else { 1 }];
        let mut add = |name: &str, test: Box<dyn FnOnce() -> Outcome + Send>| {
            suite.add_needing(needs, &format!("pretrained::{name}::{}", executor.name()), test);
        };
        for model in MODELS {
            add(model, Box::new(move || gives_its_stored_outputs(model, executor)));
        }
        let name = format!("pretrained::a_pyramid_takes_bounded_memory::{}", executor.name());
        let pyramid = move || a_pyramid_takes_bounded_memory(executor);
        // A GPU's budget is eight times the setting.
        let cache = if executor.is_gpu() { &[("FERROCAFFE_PLAN_CACHE_MIB", "0")] } else { SMALL_PLAN_CACHE };
        let with_small_cache = move || environment::alone(&name, cache, pyramid);
        add("a_pyramid_takes_bounded_memory", Box::new(with_small_cache));
        let needs = &[Need::OpenNsfw, Need::Gpu][..needs.len()];
        suite.add_needing(needs, &format!("pretrained::open_nsfw::{}", executor.name()), move || open_nsfw(executor));
    }
    let name = "pretrained::new_sizes_add_no_kernel_or_memory";
    let with_small_cache = || environment::alone(name, SMALL_PLAN_CACHE, new_sizes_add_no_kernel_or_memory);
    suite.add_needing(&[Need::Shared], name, with_small_cache);
    suite.add_needing(
        &[Need::Shared],
        "pretrained::added_layers_give_ultraface_boxes",
        added_layers_give_ultraface_boxes,
    );
    suite.add_needing(&[Need::Shared], "pretrained::ssd_moves_nothing_in_vain", ssd_moves_nothing_in_vain);
}

fn load(model: &str, options: NetOptions) -> Outcome<Net> {
    let folder = environment::shared()?.join("pretrained").join(model);
    let net = Net::new(&files::read_net(&folder.join("deploy.prototxt"))?, options)?;
    assert_eq!(net.load_weights(&folder.join("weights.caffemodel"))?, [""; 0]);
    Ok(net)
}

fn gives_its_stored_outputs(model: &str, executor: Executor) -> Outcome {
    let net = load(model, executor.options())?;
    let file = TensorFile::read(&environment::shared()?.join("pretrained").join(model).join("tensors.safetensors"))?;
    for round in 0..ROUNDS {
        file.with_role("input").try_for_each(|(name, tensor)| tensor.write_to(&nets::blob(&net, name)?))?;
        net.forward()?;
        for (name, expected) in file.with_role("output") {
            let actual = Tensor::data_of(&nets::blob(&net, name)?)?;
            actual.check_against(expected, RELATIVE_TOLERANCE, &format!("{name}, round {round}"))?;
            check_each(&actual.values, &expected.values, &format!("{model} on {}, {name}", executor.name()), round);
        }
    }
    Ok(())
}

fn check_each(actual: &[f32], expected: &[f32], what: &str, round: usize) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let errors = actual.iter().zip(expected).map(|(a, b)| (a - b).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    assert!(worst <= ABSOLUTE_TOLERANCE, "{what} is off by up to {worst} in round {round}");
    if round + 1 == ROUNDS {
        println!("{what} is off by up to {worst:.1e}");
    }
}

/// The input is that of `data/open_nsfw/make_outputs.py`.
fn open_nsfw(executor: Executor) -> Outcome {
    let folder = environment::open_nsfw()?;
    let net = Net::new(&files::read_net(&folder.join("deploy.prototxt"))?, executor.options())?;
    assert_eq!(net.load_weights(&folder.join("resnet_50_1by2_nsfw.caffemodel"))?, [""; 0]);
    let pixel = |index: usize| {
        let (image, channel, row, column) =
            (index / (3 * 224 * 224), index / (224 * 224) % 3, index / 224 % 224, index % 224);
        ((channel * 37 + row * row / 97 + column * (1 + image) + row * column % (5 + 18 * image)) % 256) as f32 - 117.0
    };
    let input = Tensor { shape: vec![2, 3, 224, 224], values: (0..2 * 3 * 224 * 224).map(pixel).collect() };
    for round in 0..ROUNDS {
        input.write_to(&nets::blob(&net, "data")?)?;
        net.forward()?;
        for name in ["prob", "fc_nsfw", "pool"] {
            let what = format!("open_nsfw on {}, {name}", executor.name());
            check_each(&nets::data(&net, name)?, &values_named("open_nsfw/caffe.txt", name)?, &what, round);
        }
    }
    Ok(())
}

fn added_layers_give_ultraface_boxes() -> Outcome {
    let folder = environment::shared()?.join("pretrained/ultraface_slim");
    let boxes = include_str!("../../examples/models/ultraface_boxes.prototxt");
    let net = nets::net(&(std::fs::read_to_string(folder.join("deploy.prototxt"))? + boxes), Executor::Cpu)?;
    net.load_weights(&folder.join("weights.caffemodel"))?;
    TensorFile::read(&folder.join("tensors.safetensors"))?.tensors["input/input"]
        .write_to(&nets::blob(&net, "input")?)?;
    net.forward()?;
    check_each(&nets::data(&net, "faces")?, &values_named("photos/opencv.txt", "faces")?, "the faces", 0);
    Ok(())
}

/// Different heights and widths, from the largest down to P-Net's least.
fn pyramid(step: usize) -> impl DoubleEndedIterator<Item = [usize; 4]> {
    (0..PYRAMID_SIZES).rev().map(move |level| [1, 3, 12 + level * step * 3 / 4, 12 + level * step])
}

fn a_pyramid_takes_bounded_memory(executor: Executor) -> Outcome {
    // A kernel's scratch grows with the threads, so the bound below is for a fixed number of them.
    let backend = (!executor.is_gpu()).then(|| backend_with(InstructionSet::best(), 2)).transpose()?;
    let options = NetOptions { backend, ..executor.options() };
    let (net, oracle) = (load("mtcnn_pnet", options)?, load("mtcnn_pnet", Executor::Reference.options())?);
    let noise = nets::noise(&mut Rng::new(1), 3 * 211 * 211);
    let run = |net: &Net, shape: &[usize]| {
        let values = noise[..shape.iter().product()].to_vec();
        Tensor { shape: shape.to_vec(), values }.write_to(&nets::blob(net, "data")?)?;
        net.forward()?;
        Tensor::data_of(&nets::blob(net, "conv4-2")?)
    };
    let (mut sizes, device_bytes) = (pyramid(1), memory::live_device_bytes());
    let (outcome, first) = meter::measure(|| run(&net, &sizes.next().ok_or("no size")?));
    outcome?;
    let (first_device_bytes, start) = (memory::live_device_bytes(), Instant::now());
    let (outcome, rest) = meter::measure(|| sizes.try_for_each(|shape| run(&net, &shape).map(drop)));
    outcome?;
    let growth = [device_bytes, first_device_bytes, memory::live_device_bytes()];
    // Other tests use the device too, so its memory is only shown here, and checked on a GPU's plans below.
    eprintln!("first size: {first:?}; the others: {rest:?} in {:?}; device bytes: {growth:?}", start.elapsed());
    assert!(rest.peak_bytes < 2 << 20, "the later sizes took {} more bytes", rest.peak_bytes);
    for shape in pyramid(1).rev().take(20).step_by(3) {
        run(&net, &shape)?.check_against(&run(&oracle, &shape)?, 1e-4, &format!("{shape:?}"))?;
    }
    Ok(())
}

/// Each size runs three times, so that it is captured too.
fn new_sizes() -> Outcome {
    const SIZES: usize = 40;
    let cache = tempfile::tempdir()?;
    settings::set("cache_dir", &cache.path().to_string_lossy())?;
    let (net, oracle) =
        (load("mtcnn_pnet", Executor::GpuTf32.options())?, load("mtcnn_pnet", Executor::Cpu.options())?);
    let noise = nets::noise(&mut Rng::new(1), 3 * 211 * 211);
    let mut tuned = Vec::new();
    for shape in pyramid(1).step_by(PYRAMID_SIZES / SIZES) {
        let run = |net: &Net| {
            let values = noise[..shape.iter().product()].to_vec();
            Tensor { shape: shape.to_vec(), values }.write_to(&nets::blob(net, "data")?)?;
            net.forward()?;
            Tensor::data_of(&nets::blob(net, "conv4-2")?)
        };
        let expected = run(&oracle)?;
        for visit in 0..3 {
            let (result, records) = logs::capture(log::Level::Debug, || run(&net));
            result?.check_against(&expected, 1e-2, &format!("{shape:?}, visit {visit}"))?;
            tuned.extend(records.iter().any(|record| record.contains(" runs as ")).then_some(visit));
            assert!(!records.iter().any(|record| record.contains("left to a library")), "{shape:?}: {records:?}");
        }
    }
    assert!((12..SIZES).contains(&tuned.len()) && tuned.iter().all(|&visit| visit == 1), "{tuned:?}");
    Ok(())
}

/// Makes a GPU's plans, notes the kernels that they would compile, and runs nothing.
#[derive(Clone, Default)]
struct KernelCensus(Arc<Mutex<HashSet<Source>>>);

// SAFETY: its programs touch no memory.
unsafe impl Backend for KernelCensus {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        "CPU: a census of a GPU's kernels".to_owned()
    }

    fn target(&self) -> Target {
        ferrocaffe_cuda::TARGET
    }

    fn open(&self, _: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: as above.
unsafe impl Session for KernelCensus {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        for (index, step) in plan.steps.iter().enumerate() {
            let mut launches = kernels::launches(&plan, index, &kernels::Card::H100)?;
            launches.extend(kernels::depthwise(&plan, &step.node, 0));
            launches.extend((!step.node.epilogue.is_empty()).then(|| kernels::epilogue(&plan, &step.node)));
            self.0.lock().extend(launches.into_iter().map(|launch| launch.source));
        }
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: it touches no memory.
unsafe impl Program for KernelCensus {
    unsafe fn run(&mut self, _: Stage, _: &Bindings) -> Result<f32> {
        Ok(0.0)
    }
}

impl KernelCensus {
    fn options(&self) -> NetOptions {
        NetOptions { backend: Some(Arc::new(self.clone())), ..NetOptions::default() }
    }
}

fn new_sizes_add_no_kernel_or_memory() -> Outcome {
    for sizes in [pyramid(9).collect::<Vec<_>>(), pyramid(9).rev().collect(), pyramid(1).collect()] {
        let census = KernelCensus::default();
        let run = |net: &Net, shape: &[usize]| {
            nets::blob(net, "data")?.reshape(shape)?;
            Outcome::Ok(net.forward().map(drop)?)
        };
        let (net, mut first) = (load("mtcnn_pnet", census.options())?, None);
        let (outcome, all) = meter::measure(|| {
            sizes.iter().try_for_each(|shape| {
                run(&net, shape)?;
                let kernels = census.0.lock();
                let new: Vec<_> = kernels.difference(first.get_or_insert_with(|| kernels.clone())).collect();
                assert!(new.is_empty(), "after {:?}, {shape:?} needs {new:#?}", sizes[0]);
                Outcome::Ok(())
            })
        });
        outcome?;
        let fresh = load("mtcnn_pnet", census.options())?;
        let (outcome, largest) = meter::measure(|| run(&fresh, sizes.iter().max().ok_or("no size")?));
        outcome?;
        assert!(all.peak_bytes < 2 * largest.peak_bytes, "all sizes took {all:?}, and the largest alone {largest:?}");
    }
    Ok(())
}

/// Prior boxes are computed once, and Permute only renames what convolutions have stored channels-last.
fn ssd_moves_nothing_in_vain() -> Outcome {
    let net = load("wechat_qr_detect", Executor::Cpu.options())?;
    let before_detection = 0..net.layer_index("detection_output").ok_or("no detection_output")?;
    net.forward()?;
    net.forward_range(before_detection)?;
    let plan = net.latest_plan()?.ok_or("no plan")?;
    let of_type = |stage, kind: &str| {
        let layers = plan.steps[plan.stage(stage)].iter().filter_map(|step| net.layer(&step.node.layer));
        layers.filter(|layer| layer.type_name() == kind).count()
    };
    assert_eq!([of_type(Stage::Main, "PriorBox"), of_type(Stage::Main, "Permute")], [0, 0], "{plan}");
    assert!(of_type(Stage::Setup, "PriorBox") > 0);
    Ok(())
}
