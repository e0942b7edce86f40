//! Runs a case on a backend, and compares it with plain loops.

use std::sync::Arc;

use ferrocaffe_cuda::kernels::{self, Card};
use ferrocaffe_cuda::{AlgoFamily, GpuBackend, TEST_TARGET};
use ferrocaffe_engine::ir::{Builder, Graph, Slot, Stage, Var};
use ferrocaffe_engine::plan::{Plan, Target};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Backend, Precision};
use ferrocaffe_tests::{PlanBuffers, Values, relative_error};
use libtest_mimic::{Completion, Failed};

use crate::cases::Case;

/// So many cases run at once, since most of their time is the compiler's.
const THREADS: u64 = 4;

/// The cases whose plans are checked without a GPU.
const PLANNED_SEEDS: u64 = 4;

/// Enough to run a plan step by step, capture it, and replay it.
const RUNS: usize = 3;

/// The graph's outputs, by their slots.
fn run(graph: &Graph, sources: &Values, backend: &dyn Backend, precision: Precision) -> Result<Values, Failed> {
    let plan = Arc::new(Plan::new(graph.clone(), &backend.target().at(precision))?);
    let (buffers, device) = (PlanBuffers::new(&plan, sources, backend)?, backend.memory());
    device.iter().try_for_each(|device| device.finish())?;
    let bindings = buffers.bindings();
    let mut session = backend.open(precision)?;
    let mut program = session.compile(plan.clone())?;
    for stage in [Stage::Setup].into_iter().chain([Stage::Main; RUNS]).take(if device.is_some() { 1 + RUNS } else { 2 })
    {
        // SAFETY: every buffer has its planned size in the backend's memory.
        unsafe { program.run(stage, &bindings)? };
    }
    buffers.outputs()
}

/// The kernel that a test is about.
#[derive(Clone, Copy)]
pub enum Subject {
    Family(AlgoFamily),
    /// A kernel that no algorithm competes with, by a part of its entry point's name.
    Entry(&'static str),
}

#[derive(Clone, Copy)]
pub struct Test {
    pub outputs: for<'g> fn(&'g Case) -> Vec<Var<'g>>,
    pub subject: Subject,
    pub precision: Precision,
    pub seeds: u64,
}

impl Test {
    /// Where an entry point is the subject, the convolutions around it are depthwise, and need no library either.
    fn preferred(&self) -> AlgoFamily {
        if let Subject::Family(family) = self.subject { family } else { AlgoFamily::Depthwise }
    }

    fn graph(&self, seed: u64) -> Result<(Graph, Values), Failed> {
        let case = Case { builder: Builder::default(), rng: Rng::new(seed).into(), sources: Default::default() };
        for (index, value) in (self.outputs)(&case).into_iter().enumerate() {
            case.builder.output(Slot::Diff(index), value, Stage::Main);
        }
        Ok((case.builder.finish()?, case.sources.take()))
    }

    fn plan(&self, graph: Graph, target: Target) -> Result<Plan, Failed> {
        Ok(Plan::new(graph, &target.at(self.precision))?)
    }

    /// How often a graph is compiled. It takes the next variants of its kernels each time.
    fn compilations(&self) -> usize {
        use AlgoFamily::*;
        match self.subject {
            // Each of their steps needs a kernel of its own.
            Subject::Family(Pipelined) => 2,
            Subject::Family(ImplicitGemm | PointwiseDepthwise) => 11,
            Subject::Family(_) => 4,
            Subject::Entry(_) => 1,
        }
    }

    /// How many steps of a plan the preferred family can run.
    fn preferred_steps(&self, plan: &Plan, card: &Card) -> usize {
        let suits = |&step: &usize| !self.preferred().all_launches(plan, step, self.precision, card).is_empty();
        (0..plan.steps.len()).filter(suits).count()
    }

    /// Not every random shape suits a kernel, but a third of the cases must reach it.
    pub fn check_coverage(&self, card: &Card) -> Result<(), Failed> {
        let mut reaching = 0;
        for seed in 0..self.seeds {
            let plan = self.plan(self.graph(seed)?.0, TEST_TARGET)?;
            let mut launches = (0..plan.steps.len()).flat_map(|step| kernels::launches(&plan, step, card)).flatten();
            reaching += u64::from(match self.subject {
                Subject::Family(family) if family.is_ours() => self.preferred_steps(&plan, card) > 0,
                Subject::Family(_) => plan.steps.iter().any(|step| step.node.op.products() > 0),
                Subject::Entry(name) => launches.any(|launch| launch.entry.contains(name)),
            });
        }
        match 3 * reaching >= self.seeds {
            true => Ok(()),
            false => Err(format!("only {reaching} of {} cases reach the kernel", self.seeds).into()),
        }
    }

    fn check_case(&self, seed: u64, backend: &GpuBackend) -> Result<(), Failed> {
        let (graph, sources) = self.graph(seed)?;
        let plan = self.plan(graph.clone(), backend.target())?;
        let expected = run(&graph, &sources, &Reference::default(), Precision::Fp32)?;
        let suited = self.preferred_steps(&plan, &backend.card());
        for compilation in 0..self.compilations() {
            let before = backend.preferred_steps();
            let results = run(&graph, &sources, backend, self.precision)?;
            let ran = backend.preferred_steps() - before;
            if self.preferred().is_ours() && ran != suited {
                return Err(format!("{:?} ran {ran} steps instead of {suited} in {plan}", self.preferred()).into());
            }
            self.compare(&results, &expected)
                .map_err(|fault| format!("compilation {compilation}: {fault} in {plan}"))?;
        }
        Ok(())
    }

    fn compare(&self, results: &Values, expected: &Values) -> Result<(), String> {
        let tolerance = match self.precision {
            Precision::Fp32 => 1e-4,
            Precision::Tf32 => 2e-3,
            Precision::Bf16 | Precision::Int8 => 2e-2,
            Precision::Fp16 => 5e-3,
        };
        let fault = |(slot, actual): (&Slot, &Vec<f32>)| {
            let error = relative_error(actual, &expected[slot], 1.0);
            (error.is_nan() || error > tolerance).then(|| format!("{slot:?} is off by {error:.1e}"))
        };
        let faults = Vec::from_iter(results.iter().filter_map(fault));
        if faults.is_empty() { Ok(()) } else { Err(faults.join(", ")) }
    }

    /// The GPU's plans of the first cases are right, when plain loops run them.
    pub fn check_plans(&self) -> Result<(), Failed> {
        for seed in 0..self.seeds.min(PLANNED_SEEDS) {
            let (graph, sources) = self.graph(seed)?;
            let expected = run(&graph, &sources, &Reference::default(), Precision::Fp32)?;
            let results = run(&graph, &sources, &Reference { target: TEST_TARGET }, self.precision)?;
            self.compare(&results, &expected).map_err(|fault| format!("seed {seed}: {fault}"))?;
        }
        Ok(())
    }

    pub fn run_on_gpu(&self) -> Result<Completion, Failed> {
        let backend = GpuBackend::new(0, Some(self.preferred()))?;
        if !backend.supports(self.preferred(), self.precision) {
            return Ok(Completion::ignored_with("the card cannot run this kernel"));
        }
        self.check_coverage(&backend.card())?;
        // A sanitizer is a hundred times slower.
        let most_seeds = std::env::var("FERROCAFFE_TEST_SEEDS").ok().and_then(|seeds| seeds.parse().ok());
        let share = |first: u64| {
            let backend = GpuBackend::new(0, Some(self.preferred()))?;
            (first..self.seeds.min(most_seeds.unwrap_or(u64::MAX))).step_by(THREADS as usize).try_for_each(|seed| {
                let blame = |failure: Failed| format!("seed {seed}, {}", failure.message().unwrap_or_default()).into();
                self.check_case(seed, &backend).map_err::<Failed, _>(blame)
            })
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..THREADS).map(|first| scope.spawn(move || share(first))));
            threads.into_iter().try_for_each(|thread| thread.join().expect("a case should not panic"))
        })?;
        Ok(Completion::Completed)
    }
}
