//! Every variant of every kernel agrees with plain loops, on seeded random shapes.
//!
//! It runs on OpenCL's first device. `FERROCAFFE_REQUIRE_OPENCL=1` fails without one, `FERROCAFFE_TEST_SEEDS` limits the
//! cases of each test, and `FERROCAFFE_TEST_AS_GPU=1` gives a CPU's driver the unrolled kernels of a GPU.

mod cases;

use std::env;
use std::sync::Arc;

use cases::{Case, Outputs};
use ferrocaffe_engine::ir::{Graph, Stage};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::provider::Provider;
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Backend, Precision};
use ferrocaffe_opencl::{AlgoFamily, Hardware, OpenCl, OpenClBackend, Options, Preference, TILE_COUNT};
use ferrocaffe_tests::{PlanBuffers, Values, relative_error};
use itertools::Itertools;
use libtest_mimic::{Arguments, Completion, Failed, Trial};

fn is_set(variable: &str) -> bool {
    env::var(variable).is_ok_and(|value| value == "1")
}

/// The graph's outputs after each of so many runs.
fn run(
    graph: &Graph,
    sources: &Values,
    backend: &dyn Backend,
    precision: Precision,
    runs: usize,
) -> Result<Vec<Values>, Failed> {
    let plan = Arc::new(Plan::new(graph.clone(), &backend.target().at(precision))?);
    let mut program = backend.open(precision)?.compile(plan.clone())?;
    // Each run has new buffers, which its kernels must follow.
    let run_once = |_| {
        let buffers = PlanBuffers::new(&plan, sources, backend)?;
        let bindings = buffers.bindings();
        for stage in [Stage::Setup, Stage::Main] {
            // SAFETY: every buffer has its planned size in the backend's memory.
            unsafe { program.run(stage, &bindings)? };
        }
        buffers.outputs()
    };
    (0..runs).map(run_once).collect()
}

#[derive(Clone, Copy)]
struct Test {
    outputs: Outputs,
    seeds: u64,
    options: Options,
    precision: Precision,
    runs: usize,
}

impl Test {
    fn new(outputs: Outputs, seeds: u64) -> Self {
        Self {
            outputs,
            seeds,
            options: Options { preferred: None, hardware: wide },
            precision: Precision::Fp32,
            runs: 1,
        }
    }

    fn preferring(self, family: AlgoFamily, variant: Option<usize>) -> Self {
        Self { options: Options { preferred: Some(Preference { family, variant }), ..self.options }, ..self }
    }

    fn on(self, hardware: fn(Hardware) -> Hardware) -> Self {
        Self { options: Options { hardware, ..self.options }, ..self }
    }

    fn check_case(&self, seed: u64, backend: &OpenClBackend) -> Result<(), Failed> {
        let (graph, sources) = Case::graph(seed, self.outputs)?;
        let expected = run(&graph, &sources, &Reference::default(), Precision::Fp32, 1)?.remove(0);
        let tolerance = if self.precision == Precision::Fp16 { 2e-3 } else { 1e-5 };
        let runs = run(&graph, &sources, backend, self.precision, self.runs)?;
        assert!(runs.len() == 1 || runs.iter().all_equal(), "seed {seed}: tuning has changed a result");
        for (slot, actual) in runs.into_iter().flatten() {
            let error = relative_error(&actual, &expected[&slot], 1.0);
            if error.is_nan() || error > tolerance {
                let plan = Plan::new(graph, &backend.target().at(self.precision))?;
                let pairs = actual.iter().zip(&expected[&slot]).enumerate();
                let wrong = Vec::from_iter(pairs.filter(|(_, (a, b))| a.is_nan() || (*a - *b).abs() > 1e-3).take(6));
                return Err(format!("seed {seed}: {slot:?} is off by {error:.1e}, as at {wrong:?}, in {plan}").into());
            }
        }
        Ok(())
    }

    fn run(&self) -> Result<Completion, Failed> {
        let backend = OpenClBackend::new(0, self.options)?;
        // A simulator is a hundred times slower.
        let most_seeds = env::var("FERROCAFFE_TEST_SEEDS").ok().and_then(|seeds| seeds.parse().ok());
        (0..self.seeds.min(most_seeds.unwrap_or(u64::MAX))).try_for_each(|seed| self.check_case(seed, &backend))?;
        match self.options.preferred {
            Some(Preference { variant: Some(_), .. }) if backend.preferred_steps() == 0 => {
                Ok(Completion::ignored_with("the device has no room for this tile"))
            }
            Some(preferred) if backend.preferred_steps() == 0 => Err(format!("no step ran as {preferred:?}").into()),
            _ => Ok(Completion::Completed),
        }
    }
}

/// With enough compute units for small products and reductions to be split.
fn wide(hardware: Hardware) -> Hardware {
    let is_gpu = hardware.is_gpu || is_set("FERROCAFFE_TEST_AS_GPU");
    Hardware { compute_units: hardware.compute_units.max(16), is_gpu, ..hardware }
}

fn compiling(hardware: Hardware) -> Hardware {
    Hardware { interpreted_elements: 0, ..wide(hardware) }
}

fn unrolling(hardware: Hardware) -> Hardware {
    Hardware { is_gpu: true, ..wide(hardware) }
}

/// Only the smallest tile fits, and so the second run tunes among few kernels.
fn phone(hardware: Hardware) -> Hardware {
    Hardware { group: hardware.group.min(64), local_bytes: 10 << 10, launch_products: 50_000, ..unrolling(hardware) }
}

/// No tile fits, nor any scratch memory.
fn tiny(hardware: Hardware) -> Hardware {
    Hardware {
        group: hardware.group.min(8),
        workspace_bytes: 0,
        launch_products: 50_000,
        has_subgroups: false,
        ..hardware
    }
}

fn main() {
    let is_skipped = OpenCl.device_count().is_err() && !is_set("FERROCAFFE_REQUIRE_OPENCL");
    let mut trials = Vec::new();
    let mut add = |name: &str, test: Test| {
        trials.push(Trial::ignorable_test(name, move || test.run()).with_ignored_flag(is_skipped));
    };
    for tile in 0..TILE_COUNT {
        let tiled = |outputs, seeds| Test::new(outputs, seeds).preferring(AlgoFamily::ImplicitGemm, Some(tile));
        add(&format!("tile_{tile}::packed"), tiled(Case::packed_products, 12));
        add(&format!("tile_{tile}::unaligned"), tiled(Case::unaligned_products, 12));
    }
    add("direct::planar", Test::new(Case::unaligned_products, 8).preferring(AlgoFamily::Direct, None));
    add("direct::volumes", Test::new(Case::volumes, 8));
    add("dot", Test::new(Case::matrix_products, 16).preferring(AlgoFamily::Dot, None));
    add("depthwise", Test::new(Case::depthwise, 24).preferring(AlgoFamily::Depthwise, None));
    add("first_layer", Test::new(Case::first_layer, 12));
    add("pooling::looped", Test::new(Case::pooling, 24).on(|hardware| Hardware { is_gpu: false, ..hardware }));
    add("pooling::unrolled", Test::new(Case::pooling, 24).on(unrolling));
    add("lrn", Test::new(Case::lrn, 12));
    add("lines", Test::new(Case::lines, 12));
    add("indices", Test::new(Case::indices, 8));
    add("copies", Test::new(Case::copies, 8));
    add("moments", Test::new(Case::moments, 8));
    add("formulas::interpreted", Test::new(Case::formulas, 24));
    add("formulas::compiled", Test::new(Case::formulas, 6).on(compiling));
    let halves = Test { precision: Precision::Fp16, ..Test::new(Case::image_chain, 12) };
    add("fp16::interpreted", halves);
    add("fp16::compiled", Test { seeds: 2, ..halves.on(compiling) });
    for (name, outputs) in
        [("products", Case::packed_products as Outputs), ("depthwise", Case::depthwise), ("formulas", Case::formulas)]
    {
        add(&format!("tuned::{name}"), Test { runs: 3, ..Test::new(outputs, 4).on(unrolling) });
    }
    add("phone", Test { runs: 3, ..Test::new(Case::packed_products, 2).on(phone) });
    for (name, outputs) in
        [("products", Case::packed_products as Outputs), ("lines", Case::lines), ("moments", Case::moments)]
    {
        add(&format!("tiny::{name}"), Test::new(outputs, 3).on(tiny));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
