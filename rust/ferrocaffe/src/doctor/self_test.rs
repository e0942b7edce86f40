//! Runs each family of kernels on a backend, and compares every result with the reference's.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{fmt, thread};

use ferrocaffe_engine::ir::Op;
use ferrocaffe_engine::memory::DeviceView;
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::random::{self, Rng};
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Access, Backend, Blob, ErrorKind, Net, NetOptions, Precision, Result, context, error, shape};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::cases::{CASES, Case, INDEX_LIMIT, Mode};

const MIB: usize = 1 << 20;
const SMALLEST_BATCH: usize = 2;

/// A GPU runs a plan step by step, then tunes and captures it, and then replays it.
const PASSES_UNTIL_WARM: usize = 3;

/// So many seeds are one thread's piece of work, and share one net.
const SEEDS_PER_NET: u64 = 25;

/// cuDNN needs more than a thread's usual stack.
const STACK_BYTES: usize = 32 * MIB;

pub fn family_count() -> usize {
    CASES.len()
}

/// The sizes of a test.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    pub batch: usize,
    /// How many nets run at once.
    pub threads: usize,
    /// How much of the device's memory is written and read back.
    pub memory_bytes: usize,
}

impl Fit {
    /// For a device with so many bytes free, or for the host.
    pub fn to(free: Option<usize>, full: bool) -> Self {
        let (free, cores) = (free.unwrap_or(usize::MAX), thread::available_parallelism().map_or(1, usize::from));
        Self {
            batch: (free / (32 * MIB)).clamp(SMALLEST_BATCH, if full { 16 } else { 4 }),
            threads: (free / (256 * MIB)).clamp(1, cores.min(8)),
            memory_bytes: (free / 8).min(if full { 256 * MIB } else { 16 * MIB }),
        }
    }
}

/// A backend of a device, with one choice of kernels.
pub struct Variant {
    /// It may be empty.
    pub name: String,
    pub backend: Arc<dyn Backend>,
    /// It differs from an earlier one only in convolutions and matrix products.
    pub products_only: bool,
    pub precisions: &'static [Precision],
}

impl Variant {
    pub fn new(name: impl ToString, backend: Arc<dyn Backend>) -> Self {
        Self { name: name.to_string(), backend, products_only: false, precisions: Precision::ALL }
    }
}

/// The greatest error of any element.
#[derive(Clone, Debug, Default)]
pub struct Deviation {
    pub error: f64,
    pub seed: u64,
    /// The blob that has it.
    pub place: String,
}

/// One family, in one variant and precision, over all seeds.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub family: &'static str,
    pub variant: String,
    pub precision: Precision,
    pub tolerance: f64,
    pub deviation: Result<Deviation>,
}

impl Outcome {
    pub fn share_of_tolerance(&self) -> f64 {
        self.deviation.as_ref().map_or(f64::INFINITY, |deviation| deviation.error / self.tolerance)
    }

    pub fn has_passed(&self) -> bool {
        self.share_of_tolerance() <= 1.0
    }

    pub(super) fn is_out_of_memory(&self) -> bool {
        self.deviation.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::OutOfMemory)
    }

    pub(super) fn to_json(&self) -> Value {
        let deviation = self.deviation.as_ref().ok();
        json!({
            "family": self.family,
            "variant": self.variant,
            "precision": self.precision.to_string(),
            "passed": self.has_passed(),
            "tolerance": self.tolerance,
            "error": deviation.map(|deviation| deviation.error),
            "seed": deviation.map(|deviation| deviation.seed),
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}): ", self.family, format!("{} {}", self.variant, self.precision).trim())?;
        match &self.deviation {
            Ok(Deviation { error, seed, place }) => {
                write!(f, "{place} is off by {error:.1e} at seed {seed}, where {:.1e} is allowed", self.tolerance)
            }
            Err(cause) => write!(f, "{cause}"),
        }
    }
}

pub struct SelfTest<'a> {
    pub variants: &'a [Variant],
    pub seeds: RangeInclusive<u64>,
    pub fit: Fit,
    /// Gets a family's name before each piece of work on it.
    pub announce: &'a (dyn Fn(&str) + Sync),
}

impl SelfTest<'_> {
    /// The outcomes, in the same order on every run.
    pub fn run(&self) -> Vec<Outcome> {
        let mut outcomes = self.run_cases(&Vec::from_iter(CASES.iter()), self.fit.batch, self.fit.threads);
        // Others may take the memory that was free, so what ran out of it goes again, alone and smaller.
        for (case, outcomes) in CASES.iter().zip(&mut outcomes) {
            if outcomes.iter().any(Outcome::is_out_of_memory) {
                *outcomes = self.run_cases(&[case], SMALLEST_BATCH, 1).concat();
            }
        }
        outcomes.concat()
    }

    /// For each case, the worst outcome of each of its tests.
    fn run_cases(&self, cases: &[&'static Case], batch: usize, threads: usize) -> Vec<Vec<Outcome>> {
        let pieces = (0..cases.len()).flat_map(|index| {
            let piece =
                move |first: u64| (index, first..=first.saturating_add(SEEDS_PER_NET - 1).min(*self.seeds.end()));
            self.seeds.clone().step_by(SEEDS_PER_NET as usize).map(piece)
        });
        let (queue, worst) = (Mutex::new(pieces), Mutex::new(vec![Vec::<Outcome>::new(); cases.len()]));
        let work = || {
            for (index, seeds) in std::iter::from_fn(|| queue.lock().next()) {
                let outcomes = self.run_case(cases[index], batch, seeds).unwrap_or_else(|cause| {
                    let (family, variant) = (&cases[index].family, "reference".to_owned());
                    vec![Outcome { family, variant, precision: Precision::Fp32, tolerance: 0.0, deviation: Err(cause) }]
                });
                let worst = &mut worst.lock()[index];
                for (position, outcome) in outcomes.into_iter().enumerate() {
                    match worst.get_mut(position) {
                        Some(earlier) if outcome.share_of_tolerance() > earlier.share_of_tolerance() => {
                            *earlier = outcome
                        }
                        Some(_) => {}
                        None => worst.push(outcome),
                    }
                }
            }
        };
        thread::scope(|scope| {
            let spawn = |_: &usize| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).is_ok();
            if (0..threads).filter(spawn).count() == 0 {
                work();
            }
        });
        worst.into_inner()
    }

    /// It fails only if the reference does.
    fn run_case(&self, case: &'static Case, batch: usize, seeds: RangeInclusive<u64>) -> Result<Vec<Outcome>> {
        let definition = case.definition(batch);
        let build = |backend: Arc<dyn Backend>, precision| {
            Net::new(&definition, NetOptions { backend: Some(backend), precision: Some(precision), device: None })
        };
        let pass = |net: &Net, seed| {
            (self.announce)(&case.family);
            run_pass(case, net, seed)
        };
        let oracle = build(Arc::new(Reference::default()), Precision::Fp32)?;
        let expected = seeds.map(|seed| Ok((seed, pass(&oracle, seed)?))).collect::<Result<Vec<_>>>()?;
        let plan = oracle.latest_plan()?.ok_or_else(|| error!(Internal, "a pass had no plan"))?;
        let measure = |variant: &Variant, precision| {
            let net = build(variant.backend.clone(), precision)?;
            let mut worst = Deviation { seed: expected[0].0, ..Deviation::default() };
            for (seed, expected) in [&expected[0]; PASSES_UNTIL_WARM - 1].into_iter().chain(&expected) {
                for ((place, actual), (_, expected)) in pass(&net, *seed)?.into_iter().zip(expected) {
                    let error = greatest_error(&actual, expected);
                    if error > worst.error {
                        worst = Deviation { error, seed: *seed, place };
                    }
                }
            }
            Ok(worst)
        };
        let arithmetic = Arithmetic::of(&plan);
        let outcome = |(variant, precision): (&Variant, _)| Outcome {
            family: &case.family,
            variant: variant.name.clone(),
            precision,
            tolerance: arithmetic.tolerance(precision),
            deviation: measure(variant, precision),
        };
        Ok(self.tests_of(&arithmetic).map(outcome).collect())
    }

    /// Each variant in each precision that it offers, and that makes a difference to the case.
    fn tests_of(&self, arithmetic: &Arithmetic) -> impl Iterator<Item = (&Variant, Precision)> {
        let tests = self.variants.iter().flat_map(|variant| variant.precisions.iter().map(move |&at| (variant, at)));
        tests.filter(|&(variant, precision)| {
            let matters = match precision {
                Precision::Fp32 => arithmetic.products > 0 || !variant.products_only,
                Precision::Tf32 => arithmetic.products > 0,
                Precision::Fp16 | Precision::Bf16 => arithmetic.has_image_convolution,
                Precision::Int8 => false,
            };
            matters && variant.backend.precision(Some(precision)) == precision
        })
    }
}

/// Fills a net from the seed, runs it, and returns its outputs and gradients with their names.
fn run_pass(case: &Case, net: &Net, seed: u64) -> Result<Vec<(String, Vec<f32>)>> {
    let mut rng = Rng::new(seed);
    let mut fill = |storage: ferrocaffe_engine::Storage, value: &dyn Fn(f32) -> f32| {
        storage.overwrite(|values| values.fill_with(|| value(rng.uniform())))
    };
    let is_exact = case.mode == Mode::Exact;
    let signed = |draw: f32| if is_exact { (3.0 * draw).floor() - 1.0 } else { 2.0 * draw - 1.0 };
    for input in net.inputs() {
        let index = |draw: f32| (draw * INDEX_LIMIT as f32).floor();
        fill(input.blob.data(), if input.name == "index" { &index } else { &signed })?;
    }
    for param in net.params() {
        match param.blob.shape().len() {
            1 if is_exact => fill(param.blob.data(), &|draw| (2.0 * draw).floor() - 0.5),
            // Variances must be positive, and no scale should hide its channel.
            1 => fill(param.blob.data(), &|draw| draw + 0.5),
            _ => fill(param.blob.data(), &signed),
        }?;
    }
    context::set_random_seed(seed);

    let read = |name: String, storage: ferrocaffe_engine::Storage| Ok((name, storage.to_vec()?));
    let outputs = net.outputs().map(|output| read(format!("'{}'", output.name), output.blob.data()));
    if case.mode == Mode::Inference {
        net.forward()?;
        return outputs.collect();
    }
    for output in net.outputs().filter(|output| output.name != "loss") {
        fill(output.blob.diff(), &signed)?;
    }
    net.clear_param_diffs()?;
    net.forward_backward()?;
    let inputs = net.inputs().map(|input| read(format!("the gradient of '{}'", input.name), input.blob.diff()));
    let params = net.params().iter().enumerate();
    let params = params.map(|(index, param)| read(format!("the gradient of parameter {index}"), param.blob.diff()));
    outputs.chain(inputs).chain(params).collect()
}

/// The greatest difference, as a share of the expected element's size plus a typical one's. A sum that happens to be
/// small is rounded like the rest, and one wrong element among thousands still shows.
fn greatest_error(actual: &[f32], expected: &[f32]) -> f64 {
    let squares: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    let typical = (squares / expected.len() as f64).sqrt().max(f32::MIN_POSITIVE.into());
    let error = |(&actual, &expected): (&f32, &f32)| {
        let error = (f64::from(actual) - f64::from(expected)).abs() / (typical + f64::from(expected).abs());
        if error.is_nan() { f64::INFINITY } else { error }
    };
    actual.iter().zip(expected).map(error).fold(0.0, f64::max)
}

/// What decides how far rounding can take a plan's results.
struct Arithmetic {
    steps: usize,
    /// The terms of its longest sum.
    longest_sum: usize,
    /// Its convolutions and matrix products.
    products: usize,
    has_image_convolution: bool,
}

impl Arithmetic {
    fn of(plan: &Plan) -> Self {
        let nodes = || plan.steps.iter().map(|step| &step.node).filter(|node| !node.outputs.is_empty());
        let terms = nodes().map(|node| {
            let results = plan.tensor(node.outputs[0]).count();
            match (&node.op, node.op.convolution()) {
                (_, Some(geometry)) => geometry.products() / results,
                (Op::MatMul(product), _) => product.depth,
                (Op::Reduce { domain, .. }, _) => shape::count(domain) / results,
                (Op::Softmax { axis }, _) => plan.tensor(node.outputs[0]).shape[*axis],
                _ => 1,
            }
        });
        let convolutions = || nodes().filter_map(|node| node.op.convolution());
        Self {
            steps: plan.steps.len(),
            longest_sum: terms.max().unwrap_or(1),
            products: convolutions().count() + nodes().filter(|node| matches!(node.op, Op::MatMul(_))).count(),
            has_image_convolution: convolutions().any(|geometry| geometry.axes.len() == 2),
        }
    }

    /// Roundings are independent, so `n` of them add up to `sqrt(n)` times one. The factors put the limit more than ten
    /// standard deviations out, and keep that of `fp32` well below what TF32 would give.
    fn tolerance(&self, precision: Precision) -> f64 {
        let operand_unit = match precision {
            Precision::Fp32 => 0.0,
            // Tensor cores may cut the mantissa off instead of rounding it.
            Precision::Tf32 | Precision::Fp16 => 0.5_f64.powi(10),
            Precision::Bf16 | Precision::Int8 => 0.5_f64.powi(8),
        };
        let sums = f64::from(f32::EPSILON) * ((self.longest_sum + self.steps) as f64).sqrt();
        32.0 * sums + 8.0 * operand_unit * (self.products as f64).sqrt()
    }
}

/// Sends random numbers to each of these devices in turn, as a blob travels, and fails unless they come back unchanged.
pub fn transfer(route: &[&Arc<dyn Backend>], bytes: usize, seed: u64) -> Result<()> {
    let shape = [bytes.div_ceil(size_of::<f32>())];
    let (sent, received) = (Blob::new(&shape)?.data(), Blob::new(&shape)?.data());
    let pattern = (0..).map(|index| random::uniform_at(seed, 0, index));
    sent.overwrite(|values| values.iter_mut().zip(pattern.clone()).for_each(|(value, due)| *value = due))?;
    for memory in route.iter().filter_map(|backend| backend.memory()) {
        DeviceView::new(&sent, &memory, Access::Write)?;
    }
    // The sender's host memory still holds the right numbers, and would hide a download that does nothing.
    received.copy_from(&sent)?;
    match received.read(|values| values.iter().zip(pattern).filter(|(value, due)| *value != due).count())? {
        0 => Ok(()),
        wrong => Err(error!(Device, "{wrong} of {} numbers came back changed", shape[0])),
    }
}
