//! Which kernels to launch for a step, and with what. Nothing here needs a device.

mod arguments;
mod depthwise;
mod formulas;
mod implicit_gemm;
mod interpreter;
mod movement;
mod statistics;
mod windows;

use std::fmt;

use arguments::Arguments;
pub(crate) use arguments::{Argument, Fault, Operand};
pub(crate) use depthwise::{launches as depthwise, variants as depthwise_variants};
use ferrocaffe_engine::ir::Op;
use ferrocaffe_engine::plan::Plan;
pub(crate) use formulas::{dot, suits_dot};
pub(crate) use implicit_gemm::{TILES, candidates as tile_candidates, launches as implicit_gemm, variants as tiles};
pub(crate) use windows::direct_convolution;

/// The largest work-group of any kernel.
pub(crate) const MAX_GROUP: usize = 256;

/// The elements of a pack, where they are not taken one by one.
const WIDE: usize = 4;

/// What launches must know of a device.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Hardware {
    pub compute_units: usize,
    /// The work-items of the largest work-group to use: a power of two.
    pub group: usize,
    pub local_bytes: usize,
    /// The most scratch memory that a step may take to be faster.
    pub workspace_bytes: usize,
    /// A product of more multiply-adds is cut into several launches, lest a watchdog end it.
    pub launch_products: usize,
    /// A formula over fewer elements is interpreted until its plan is tuned.
    pub interpreted_elements: usize,
    pub has_subgroups: bool,
    /// Only a GPU's plans are tuned, and only its compiler is given long unrolled loops.
    pub is_gpu: bool,
}

/// A file of `kernels/opencl`.
#[derive(Clone, Copy, Debug)]
struct File {
    name: &'static str,
    text: &'static str,
}

macro_rules! file_named {
    ($name:literal) => {
        $crate::kernels::File {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels/opencl/", $name)),
        }
    };
}
use file_named;

/// The name tells all, and is quicker to compare.
impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for File {}

impl std::hash::Hash for File {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// All that makes one program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    /// Those after `common.cl`.
    headers: Vec<File>,
    /// It goes after the first header.
    generated: String,
    file: File,
    definitions: Vec<(&'static str, usize)>,
    pub group: usize,
    has_halves: bool,
    pub uses_subgroups: bool,
    /// The most registers of a work-item that leave room for enough work-groups, for a compiler that takes a limit.
    pub registers: Option<usize>,
}

impl Source {
    pub fn text(&self) -> String {
        let mut text = format!("#define GROUP {}\n#define HALVES {}\n", self.group, u8::from(self.has_halves));
        text.extend(self.definitions.iter().map(|(name, value)| format!("#define {name} {value}\n")));
        let mut headers = self.headers.iter().map(|header| header.text);
        text.extend([file_named!("common.cl").text].into_iter().chain(headers.next()).chain([&*self.generated]));
        text.extend(headers.chain([self.file.text]));
        text
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GROUP={} HALVES={}", self.group, u8::from(self.has_halves))?;
        self.definitions.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// One launch of one kernel.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub source: Source,
    pub entry: &'static str,
    pub arguments: Arguments,
    pub groups: usize,
    pub workspace_bytes: usize,
    /// Its multiply-adds, if those may take long.
    pub products: usize,
}

impl Launch {
    /// So many work-items in work-groups of this size, each of which moves packs of `width` elements.
    fn new(file: File, entry: &'static str, group: usize, width: usize, items: usize, arguments: Arguments) -> Self {
        let source = Source {
            headers: Vec::new(),
            generated: String::new(),
            file,
            definitions: vec![("WIDTH", width)],
            group,
            has_halves: false,
            uses_subgroups: false,
            registers: None,
        };
        Self { source, entry, arguments, groups: items.div_ceil(group), workspace_bytes: 0, products: 0 }
    }

    fn defining(mut self, definitions: impl IntoIterator<Item = (&'static str, usize)>) -> Self {
        self.source.definitions.extend(definitions);
        self
    }
}

/// [`WIDE`] if it divides all these sizes, or else 1.
fn width_for(sizes: &[usize]) -> usize {
    ferrocaffe_gpu::packs::pack_width(WIDE, sizes)
}

/// These launches for the dtypes of their values.
pub(crate) fn typed(plan: &Plan, mut launches: Vec<Launch>) -> Vec<Launch> {
    launches.iter_mut().for_each(|launch| launch.source.has_halves = launch.arguments.mark_halves(plan));
    launches
}

/// The launches of the step with this index, apart from its convolution or matrix product; `None` for an operation that
/// has no kernel.
pub(crate) fn launches(plan: &Plan, step: usize, hardware: &Hardware) -> Option<Vec<Launch>> {
    let node = &plan.steps[step].node;
    let launches = match &node.op {
        Op::MatMul(_) | Op::ConvolveInputGradient(_) | Op::ConvolveFilterGradient(_) => Vec::new(),
        Op::Convolve(_) | Op::Moments => statistics::moments(plan, node, hardware),
        Op::Map(formula) => vec![formulas::map(plan, node, hardware, formula)],
        Op::Reduce { reduction, formula, domain } => {
            formulas::reduce(plan, node, hardware, *reduction, formula, domain)
        }
        Op::Concat { axis } => movement::concat(plan, node, hardware, *axis),
        Op::Copy { offsets } => vec![movement::copy(plan, node, hardware, offsets)],
        Op::Permute { order } => vec![movement::permute(plan, node, hardware, order)],
        Op::Gather | Op::Scatter => vec![movement::table(plan, node, hardware)],
        Op::Pick | Op::Place { .. } => vec![movement::positions(plan, node, hardware)],
        Op::CheckIndices(range) => vec![movement::check_indices(plan, node, hardware, range, step)],
        Op::Random { stream } => vec![statistics::random(plan, node, hardware, *stream)],
        Op::Softmax { axis } | Op::TopK { axis } => vec![statistics::softmax_or_top_k(plan, node, hardware, *axis)],
        Op::Unfold(geometry) | Op::Fold(geometry) => vec![direct_convolution(plan, node, hardware, geometry)],
        Op::Repack(geometry) | Op::RepackGradient(geometry) => vec![windows::repack(plan, node, hardware, geometry)],
        Op::Pool(pooling) | Op::PoolGradient(pooling) => vec![windows::pool(plan, node, hardware, pooling)],
        Op::Lrn(lrn) | Op::LrnGradient(lrn) => vec![windows::lrn(plan, node, hardware, lrn)],
        Op::Resample(resampling) => vec![windows::resample(plan, node, hardware, resampling)],
        Op::PoolRegions(regions) => vec![windows::pool_regions(plan, node, hardware, regions)],
        _ => return None,
    };
    Some(typed(plan, launches))
}

/// Writes a number to value 0.
pub(crate) fn trial(hardware: &Hardware, answer: f32) -> Launch {
    let arguments = Arguments::default().value(0).floats([answer]);
    Launch::new(file_named!("trial.cl"), "trial", hardware.group, 1, 1, arguments)
}
