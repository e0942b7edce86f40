//! What is too large is refused at once, and what is merely large costs in proportion.

use std::sync::Arc;
use std::time::Duration;

use ferrocaffe_engine::plan::{Plan, Stage, Target};
use ferrocaffe_engine::{Backend, Bindings, Device, Net, NetOptions, Precision, Program, Result, Session};
use ferrocaffe_proto::text;
use ferrocaffe_tests::nets::{self, TRAIN, input, layer, refused};
use ferrocaffe_tests::{Executor, Need, Outcome, Suite};

use crate::meter::measure;

/// Ten times the layers may cost this many times as much: tables double as they grow and caches overflow, but anything
/// quadratic comes near 100.
const TIME_GROWTH: f64 = 30.0;
const MEMORY_GROWTH: f64 = 20.0;
const ATTEMPTS: usize = 8;

type Family = fn(usize) -> String;

pub fn register(suite: &mut Suite) {
    suite.add_needing(&[Need::Gpu], "limits::a_card_is_given_back_with_its_last_net::gpu", card_is_given_back);
    suite.add("limits::oversize_blobs_are_refused_at_once", oversize_blobs);
    let families: [(&str, Family); 4] =
        [("residual", residual), ("chain", chain), ("fan", fan), ("sequence", sequence)];
    for (name, family) in families {
        let name = format!("limits::cost_is_linear_for_a_{name}");
        suite.add(&format!("{name}::cpu"), move || cost_is_linear(family, &Executor::Cpu.options()));
        suite.add(&format!("{name}::planned"), move || {
            let target = Executor::Fused.options().backend.ok_or("there is no backend")?.target();
            cost_is_linear(family, &NetOptions { backend: Some(Arc::new(Idle(target))), ..NetOptions::default() })
        });
    }
}

fn oversize_blobs() -> Outcome {
    let on = |shape: &[usize], kind, settings| input("x", shape) + &layer("big", kind, "x", "y", settings);
    let gigabytes = "inner_product_param { num_output: 1000000 weight_filler { type: 'gaussian' } }";
    let steps = input("x", &[1_000_000, 1, 1]) + &input("cont", &[1_000_000, 1]);
    for (definition, fact) in [
        (input("big", &[65_536, 32_768]), "65536x32768"),
        (input("big", &[1 << 62, 1 << 62, 0]), "limit"),
        (input("big", &[1; 33]), "33 axes"),
        (on(&[1, 3000], "InnerProduct", gigabytes), "1000000x3000"),
        // The weights alone are within the limit, but must not be filled first.
        (on(&[3000, 1000], "InnerProduct", gigabytes), "3000x1000000"),
        (on(&[2, 2], "Tile", "tile_param { tiles: 2000000000 }"), "2x4000000000"),
        (
            on(&[1, 1, 9, 9], "Convolution", "convolution_param { num_output: 1 kernel_size: 1 pad: 100000 }"),
            "200009x200009",
        ),
        (
            on(&[1, 1, 9, 9], "Deconvolution", "convolution_param { num_output: 1 kernel_size: 1 stride: 4000000000 }"),
            "limit",
        ),
        (steps + &layer("big", "LSTM", "x cont", "y", "recurrent_param { num_output: 1 }"), "1000000 time steps"),
    ] {
        let (result, cost) = measure(|| nets::net(&definition, Executor::Cpu));
        refused(result, &["'big'", fact])?;
        assert!(cost.time < Duration::from_secs(1) && cost.peak_bytes < 16 << 20, "{cost:?} for {definition}");
    }
    Ok(())
}

fn with_loss(body: String, last: &str) -> String {
    [TRAIN, &input("x0", &[2, 4, 3, 3]), &body, &layer("loss", "Reduction", last, "loss", "loss_weight: 1")].concat()
}

fn residual(layers: usize) -> String {
    let block = |index: usize| {
        let (from, branch, to) = (format!("x{index}"), format!("branch{index}"), format!("x{}", index + 1));
        [
            layer(&branch, "Convolution", &from, &branch, "convolution_param { num_output: 4 kernel_size: 1 }"),
            layer(&format!("norm{index}"), "BatchNorm", &branch, &branch, ""),
            layer(&to, "Eltwise", &format!("{from} {branch}"), &to, ""),
            layer(&format!("relu{index}"), "ReLU", &to, &to, ""),
        ]
        .concat()
    };
    // Each block also gets a Split.
    with_loss((0..layers / 5).map(block).collect(), &format!("x{}", layers / 5))
}

fn chain(layers: usize) -> String {
    let link = |index: usize| {
        layer(
            &format!("x{}", index + 1),
            ["Bias", "TanH"][index % 2],
            &format!("x{index}"),
            &format!("x{}", index + 1),
            "",
        )
    };
    with_loss((0..layers).map(link).collect(), &format!("x{layers}"))
}

fn fan(layers: usize) -> String {
    let names: Vec<String> = (0..layers).map(|index| format!("branch{index}")).collect();
    let branches: String = names.iter().map(|name| layer(name, "Scale", "hub", name, "")).collect();
    with_loss(
        layer("hub", "Bias", "x0", "hub", "") + &branches + &layer("all", "Eltwise", &names.join(" "), "all", ""),
        "all",
    )
}

/// Caffe unrolls each step into five layers.
fn sequence(layers: usize) -> String {
    let lstm = layer("h", "LSTM", "x cont", "h", "recurrent_param { num_output: 3 }");
    with_loss([input("x", &[layers / 5, 2, 3]), input("cont", &[layers / 5, 2]), lstm].concat(), "h")
}

/// A backend that has plans made for it, and runs nothing.
#[derive(Clone, Copy)]
struct Idle(Target);

// SAFETY: its programs touch no memory.
unsafe impl Backend for Idle {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        "nothing".to_owned()
    }

    fn target(&self) -> Target {
        self.0
    }

    fn open(&self, _: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(*self))
    }
}

// SAFETY: as above.
unsafe impl Session for Idle {
    fn compile(&mut self, _: Arc<Plan>) -> Result<Box<dyn Program>> {
        Ok(Box::new(*self))
    }
}

// SAFETY: it touches no memory.
unsafe impl Program for Idle {
    unsafe fn run(&mut self, _: Stage, _: &Bindings) -> Result<f32> {
        Ok(0.0)
    }
}

fn cost_is_linear(family: Family, options: &NetOptions) -> Outcome {
    // For building the net, and then for planning and running its first pass.
    let costs = |layers: usize, repeats: u32| {
        let definition = family(layers);
        let (mut times, mut bytes) = ([Duration::ZERO; 2], [0; 2]);
        for _ in 0..repeats {
            let (net, building) = measure(|| Net::new(&text::parse(definition.as_bytes(), "net")?, options.clone()));
            let net = net?;
            let (loss, running) = measure(|| net.forward_backward());
            assert!(loss?.is_finite());
            times = [times[0] + building.time / repeats, times[1] + running.time / repeats];
            bytes = [building.peak_bytes, running.peak_bytes];
        }
        Outcome::Ok((times, bytes))
    };
    // A busy host only ever adds time, so the best attempt counts. Anything quadratic fails them all.
    let mut least_growth = [f64::INFINITY; 2];
    for _ in 0..ATTEMPTS {
        let ((small_times, small_bytes), (times, bytes)) = (costs(500, 5)?, costs(5000, 1)?);
        for (part, name) in ["building", "the first pass"].into_iter().enumerate() {
            let growth = bytes[part] as f64 / small_bytes[part] as f64;
            assert!(growth <= MEMORY_GROWTH, "{name} takes {} bytes, then {}", small_bytes[part], bytes[part]);
            // Some kernels count a thread's time in ticks this long.
            let growth = times[part].div_duration_f64(small_times[part].max(Duration::from_millis(10)));
            least_growth[part] = least_growth[part].min(growth);
        }
        if least_growth.iter().all(|&growth| growth <= TIME_GROWTH) {
            return Ok(());
        }
    }
    Err(format!("the times of building and of the first pass grow by {least_growth:?}").into())
}

/// A library that is unloaded with its class loader would else leave its pool, handles and modules on the card.
fn card_is_given_back() -> Outcome {
    let backend = ferrocaffe_engine::context::gpu_provider()?.open(0)?;
    let memory = Arc::downgrade(&backend.memory().ok_or("a GPU has memory")?);
    let definition = input("x", &[4, 1000]) + &layer("y", "TanH", "x", "y", "");
    let options = NetOptions { backend: Some(backend), ..NetOptions::default() };
    let net = Net::new(&text::parse(definition.as_bytes(), "net")?, options)?;
    (0..3).try_for_each(|_| net.forward().map(drop))?;
    assert!(memory.strong_count() > 0);
    drop(net);
    assert_eq!(memory.strong_count(), 0);
    Ok(())
}
