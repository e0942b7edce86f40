//! Builds small graphs, and runs them on the CPU backend and on the reference.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use ferrocaffe_cpu::{Extension, InstructionSet, backend_with_extension};
use ferrocaffe_engine::ir::{Axis, Builder, Calibration, Graph, Lrn, Slot, Stage, Var};
use ferrocaffe_engine::memory::{HostBuffer, Lineage};
use ferrocaffe_engine::plan::{Plan, Target};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Backend, Bindings, BufferHandle, Precision, Program, Result, shape};

/// The contents of slots.
pub type Contents = BTreeMap<Slot, Vec<f32>>;

/// A graph under construction, with the contents of its sources.
pub struct Case {
    pub builder: Builder,
    pub calibration: RefCell<Calibration>,
    /// Whether its outputs are diffs.
    pub trains: Cell<bool>,
    rng: RefCell<Rng>,
    contents: RefCell<Contents>,
    outputs: RefCell<usize>,
}

impl Case {
    pub fn new(seed: u64) -> Self {
        let (builder, calibration, contents, outputs) = Default::default();
        Self { builder, calibration, trains: true.into(), rng: Rng::new(seed).into(), contents, outputs }
    }

    /// A number from `least` to `most`.
    pub fn size(&self, least: usize, most: usize) -> usize {
        least + self.rng.borrow_mut().below(most - least + 1)
    }

    pub fn flip(&self) -> bool {
        self.size(0, 1) == 1
    }

    pub fn choose<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.size(0, choices.len() - 1)]
    }

    /// Often at the edge of a vector or a tile.
    pub fn channels(&self) -> usize {
        if self.flip() { self.size(1, 70) } else { self.choose(&[1, 2, 3, 4, 8, 16, 17, 20, 24, 32, 50, 64, 65]) }
    }

    pub fn axis(&self, most_dilation: usize) -> Axis {
        let (kernel, stride, dilation) = (self.size(1, 5), self.choose(&[1, 1, 2, 3]), self.size(1, most_dilation));
        let (pad, reach) = (self.size(0, kernel), (kernel - 1) * dilation + 1);
        let input = reach.saturating_sub(2 * pad).max(1) + self.size(0, 9);
        Axis { input, output: (input + 2 * pad - reach) / stride + 1, kernel, stride, pad, dilation }
    }

    pub fn numbers(&self, count: usize) -> Vec<f32> {
        let mut rng = self.rng.borrow_mut();
        (0..count).map(|_| 2.0 * rng.uniform() - 1.0).collect()
    }

    /// A source and its slot.
    pub fn slot(&self, shape: &[usize], values: Vec<f32>, stable: bool) -> (Var<'_>, Slot) {
        let slot = Slot::Data(self.contents.borrow().len());
        self.contents.borrow_mut().insert(slot, values);
        (self.builder.source(slot, shape.to_vec(), stable), slot)
    }

    pub fn given(&self, shape: &[usize], values: Vec<f32>) -> Var<'_> {
        self.slot(shape, values, false).0
    }

    pub fn source(&self, shape: &[usize]) -> Var<'_> {
        self.given(shape, self.numbers(shape::count(shape)))
    }

    pub fn stable(&self, shape: &[usize]) -> Var<'_> {
        self.slot(shape, self.numbers(shape::count(shape)), true).0
    }

    /// A source that may be stable.
    pub fn weights(&self, shape: &[usize]) -> Var<'_> {
        self.slot(shape, self.numbers(shape::count(shape)), self.flip()).0
    }

    /// A source that, if it has four axes, may reach its reader channels-last.
    pub fn in_any_layout(&self, shape: &[usize]) -> Var<'_> {
        self.through_any_layout(self.source(shape))
    }

    pub fn through_any_layout<'g>(&self, value: Var<'g>) -> Var<'g> {
        let changes_nothing = Lrn { size: 1, alpha: 0.0, beta: 0.75, k: 1.0 };
        if value.shape().len() == 4 && self.flip() { value.lrn(changes_nothing) } else { value }
    }

    pub fn output(&self, value: Var<'_>) -> Slot {
        let index = self.outputs.replace_with(|&mut count| count + 1);
        let slot = if self.trains.get() { Slot::Diff(index) } else { Slot::Data(usize::MAX - index) };
        self.builder.output(slot, value, Stage::Main);
        slot
    }

    /// Makes a value an output after a random epilogue, or adds it to a slot in place.
    pub fn output_with_epilogue<'g>(&'g self, mut value: Var<'g>) {
        let shape = value.shape();
        if self.size(0, 3) == 0 {
            let (old, slot) = self.slot(&shape, self.numbers(value.count()), false);
            return self.builder.output(slot, old + value, Stage::Main);
        }
        if self.flip() {
            value = value + self.source(&shape);
        }
        if self.flip() {
            value = value.relu();
        }
        if self.flip() {
            value = value.gate(self.source(&shape));
        }
        self.output(value);
    }

    pub fn finish(self) -> (Graph, Contents) {
        (
            Graph { calibration: self.calibration.take().into(), ..self.builder.finish().unwrap() },
            self.contents.into_inner(),
        )
    }
}

/// Memory with a fence on each side. What is not given a value is NaN, so that reading it shows.
struct Fenced {
    buffer: HostBuffer,
    count: usize,
}

impl Fenced {
    const FENCE: usize = 64;
    const POISON: u32 = 0x7FC1_2345;

    fn new(count: usize) -> Self {
        let mut fenced = Self { buffer: HostBuffer::new(count + 2 * Self::FENCE).unwrap(), count };
        fenced.all().fill(f32::from_bits(Self::POISON));
        fenced
    }

    fn all(&mut self) -> &mut [f32] {
        // SAFETY: the buffer has so many elements, and no program is running.
        unsafe { std::slice::from_raw_parts_mut(self.buffer.as_ptr(), self.buffer.capacity()) }
    }

    fn inside(&mut self) -> &mut [f32] {
        let count = self.count;
        let (before, rest) = self.all().split_at_mut(Self::FENCE);
        let (inside, after) = rest.split_at_mut(count);
        assert!(before.iter().chain(&*after).all(|value| value.to_bits() == Self::POISON), "a write outside a buffer");
        inside
    }
}

/// A program and its memory.
pub struct Loaded {
    pub plan: Arc<Plan>,
    program: Box<dyn Program>,
    /// The slots, the arena and the constants.
    memory: Vec<Fenced>,
    bindings: Bindings,
}

impl Loaded {
    pub fn new(backend: &dyn Backend, graph: &Graph) -> Self {
        Self::at(backend, graph, Precision::Fp32)
    }

    pub fn at(backend: &dyn Backend, graph: &Graph, precision: Precision) -> Self {
        let plan = Arc::new(Plan::new(graph.clone(), &backend.target().at(precision)).unwrap());
        let program = backend.open(precision).unwrap().compile(plan.clone()).unwrap();
        let counts = plan.slots.iter().map(|used| used.count).chain([plan.arena_bytes / 4, plan.constants_bytes / 4]);
        let mut memory: Vec<Fenced> = counts.map(Fenced::new).collect();
        let mut slots: Vec<_> =
            memory.iter_mut().map(|fenced| BufferHandle::from_host(fenced.inside().as_mut_ptr())).collect();
        let (constants, arena) = (slots.pop().unwrap(), slots.pop().unwrap());
        Self { plan, program, memory, bindings: Bindings { slots, arena, constants } }
    }

    pub fn stage(&mut self, stage: Stage) -> Result<f32> {
        // SAFETY: the memory has the sizes that the plan gives.
        unsafe { self.program.run(stage, &self.bindings) }
    }

    /// Fills the slots, runs the set-up and the main stage, and returns the slots that were written.
    pub fn run(&mut self, contents: &Contents) -> Result<Contents> {
        for (used, memory) in self.plan.slots.iter().zip(&mut self.memory) {
            contents.get(&used.slot).inspect(|values| memory.inside().copy_from_slice(values));
        }
        self.program.note_lineages(&self.plan.values.iter().map(|_| Lineage::unique()).collect::<Vec<_>>());
        self.stage(Stage::Setup)?;
        self.stage(Stage::Main)?;
        let all: Vec<Vec<f32>> = self.memory.iter_mut().map(|memory| memory.inside().to_vec()).collect();
        let written = self.plan.slots.iter().zip(all).filter(|(used, _)| used.written.is_some());
        Ok(written.map(|(used, values)| (used.slot, values)).collect())
    }
}

/// One instruction set with several thread counts.
pub struct Bench {
    pub backends: Vec<Arc<dyn Backend>>,
    pub precision: Precision,
    most_cases: u64,
}

impl Bench {
    /// An emulator is a hundred times slower, so `FERROCAFFE_TEST_SEEDS` limits the cases, and leaves one thread count.
    pub fn new(set: InstructionSet, extension: Extension, precision: Precision) -> Self {
        let limit = std::env::var("FERROCAFFE_TEST_SEEDS").ok().and_then(|seeds| seeds.parse().ok());
        let threads = if limit.is_some() { &[2][..] } else { &[1, 2, 7] };
        let backends =
            threads.iter().map(|&threads| backend_with_extension(set, Some(extension), threads).unwrap()).collect();
        Self { backends, precision, most_cases: limit.unwrap_or(u64::MAX) }
    }

    /// Where images are rounded depends on what is fused, so in a narrow precision it gets the backend's plan.
    fn reference(&self) -> Reference {
        match self.precision {
            Precision::Fp32 => Reference::default(),
            _ => Reference { target: Target { packs_filters: false, ..self.backends[0].target() } },
        }
    }

    /// Compares random cases with the reference. `tolerance` is relative to the greatest finite value of an output.
    pub fn compare(&self, cases: u64, tolerance: f32, build: impl Fn(&Case)) {
        self.compare_by(cases, build, |actual, expected, greatest| (actual - expected).abs() <= tolerance * greatest);
    }

    /// `is_close` is given a value, what it should be, and the greatest that is expected of its output, or 1.
    pub fn compare_by(&self, cases: u64, build: impl Fn(&Case), is_close: impl Fn(f32, f32, f32) -> bool) {
        let bits = |contents: &Contents| contents.values().flatten().map(|value| value.to_bits()).collect::<Vec<_>>();
        for seed in 0..cases.min(self.most_cases) {
            let case = Case::new(seed);
            case.trains.set(self.precision == Precision::Fp32);
            build(&case);
            let (graph, contents) = case.finish();
            let expected = Loaded::at(&self.reference(), &graph, self.precision).run(&contents).unwrap();
            for backend in &self.backends {
                let mut loaded = Loaded::at(&**backend, &graph, self.precision);
                let actual = loaded.run(&contents).unwrap();
                assert!(!actual.is_empty() && actual.keys().eq(expected.keys()));
                for ((slot, actual), expected) in actual.iter().zip(expected.values()) {
                    let greatest =
                        expected.iter().map(|value| value.abs()).filter(|value| value.is_finite()).fold(1.0, f32::max);
                    for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
                        assert!(
                            actual == expected
                                || (actual.is_nan() && expected.is_nan())
                                || is_close(actual, expected, greatest),
                            "seed {seed} on {}: {slot:?}[{index}] is {actual:e}, not {expected:e}\n{}{:?}",
                            backend.description(),
                            loaded.plan,
                            graph.nodes.iter().map(|node| &node.op).collect::<Vec<_>>(),
                        );
                    }
                }
                assert!(bits(&actual) == bits(&loaded.run(&contents).unwrap()), "seed {seed}: a second run differs");
            }
        }
    }
}
