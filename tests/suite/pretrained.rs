//! Trained models as their authors published them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use ferrocaffe_cuda::kernels::{self, Source};
use ferrocaffe_engine::plan::{Plan, Stage, Target};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Backend, Bindings, Device, Net, NetOptions, Precision, Program, Result, Session, memory};
use ferrocaffe_proto::files;
use ferrocaffe_tests::{Executor, Need, Outcome, Suite, Tensor, TensorFile, environment, nets};
use parking_lot::Mutex;

use crate::meter;

const MODELS: [&str; 5] = ["mtcnn_pnet", "mtcnn_rnet", "ultraface_slim", "wechat_qr_detect", "wechat_qr_sr"];
const TOLERANCE: f32 = 1e-3;
const PYRAMID_SIZES: usize = 200;

pub fn register(suite: &mut Suite) {
    for executor in Executor::DEVICES {
        let needs = &[Need::Shared, Need::Gpu][..if executor.is_gpu() { 2 } else { 1 }];
        let mut add = |name: &str, test: Box<dyn FnOnce() -> Outcome + Send>| {
            suite.add_needing(needs, &format!("pretrained::{name}::{}", executor.name()), test);
        };
        for model in MODELS {
            add(model, Box::new(move || gives_its_stored_outputs(model, executor)));
        }
        add("a_pyramid_takes_bounded_memory", Box::new(move || a_pyramid_takes_bounded_memory(executor)));
    }
    suite.add_needing(&[Need::Shared], "pretrained::new_sizes_need_no_new_kernel", new_sizes_need_no_new_kernel);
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
    // A GPU replays a plan from its third run on, and reading an inner blob makes a new plan.
    for round in 0..5 {
        file.with_role("input").try_for_each(|(name, tensor)| tensor.write_to(&nets::blob(&net, name)?))?;
        net.forward()?;
        for (name, expected) in file.with_role("output") {
            let actual = Tensor::data_of(&nets::blob(&net, name)?)?;
            actual.check_against(expected, TOLERANCE.into(), &format!("{name}, round {round}"))?;
            let worst = actual.values.iter().zip(&expected.values).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(worst <= TOLERANCE, "{name} is off by up to {worst} in round {round}");
            if round == 4 {
                println!("{model} on {}: {name} is off by up to {worst:.1e}", executor.name());
            }
        }
    }
    Ok(())
}

/// Different heights and widths, from the largest down to P-Net's least.
fn pyramid(step: usize) -> impl DoubleEndedIterator<Item = [usize; 4]> {
    (0..PYRAMID_SIZES).rev().map(move |level| [1, 3, 12 + level * step * 3 / 4, 12 + level * step])
}

fn a_pyramid_takes_bounded_memory(executor: Executor) -> Outcome {
    let (net, oracle) = (load("mtcnn_pnet", executor.options())?, load("mtcnn_pnet", Executor::Reference.options())?);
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
    println!("first size: {first:?}; the others: {rest:?} in {:?}; device bytes: {growth:?}", start.elapsed());
    // The eight plans that are kept each have their own small tables and filters.
    assert!(rest.peak_bytes < 2 << 20, "the later sizes took {} more bytes", rest.peak_bytes);
    for shape in pyramid(1).rev().take(20).step_by(3) {
        run(&net, &shape)?.check_against(&run(&oracle, &shape)?, 1e-4, &format!("{shape:?}"))?;
    }
    Ok(())
}

/// Makes a GPU's plans, notes the kernels that they would compile, and runs nothing.
#[derive(Clone, Default)]
struct KernelCensus(Arc<Mutex<HashSet<Source>>>);

impl Backend for KernelCensus {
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

impl Session for KernelCensus {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        for (index, step) in plan.steps.iter().enumerate() {
            let mut launches = kernels::launches(&plan, index, 132)?;
            launches.extend(kernels::depthwise(&plan, &step.node));
            launches.extend((!step.node.epilogue.is_empty()).then(|| kernels::epilogue(&plan, &step.node)));
            self.0.lock().extend(launches.into_iter().map(|launch| launch.source));
        }
        Ok(Box::new(self.clone()))
    }
}

impl Program for KernelCensus {
    unsafe fn run(&mut self, _: Stage, _: &Bindings) -> Result<f32> {
        Ok(0.0)
    }
}

impl KernelCensus {
    fn options(&self) -> NetOptions {
        NetOptions { backend: Some(Arc::new(self.clone())), ..NetOptions::default() }
    }
}

fn new_sizes_need_no_new_kernel() -> Outcome {
    for sizes in [pyramid(9).collect::<Vec<_>>(), pyramid(9).rev().collect(), pyramid(1).collect()] {
        let census = KernelCensus::default();
        let (net, mut first) = (load("mtcnn_pnet", census.options())?, None);
        for shape in &sizes {
            nets::blob(&net, "data")?.reshape(shape)?;
            net.forward()?;
            let kernels = census.0.lock();
            let new: Vec<_> = kernels.difference(first.get_or_insert_with(|| kernels.clone())).collect();
            assert!(new.is_empty(), "after {:?}, {shape:?} needs {new:#?}", sizes[0]);
        }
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
