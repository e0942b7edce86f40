//! Launches of our warp-specialised convolutions for Hopper, which evaluate a step's prologue and post-op themselves.

mod conv;
mod tiling;
mod wgrad;

use conv::Conv;
use ferrocaffe_engine::ir::{Axis, Convolution, DType, Node, Op, Parts, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;
use itertools::Itertools;
use wgrad::Wgrad;

use super::channel_formula::ChannelFormula;
use super::{Card, File, Launch, OperandDTypes, PACK_BYTES, Params, Pointer, TensorMap};

pub const VARIANTS: usize = 2 * conv::TILES.len();
const _: () = assert!(wgrad::TILES.len() <= conv::TILES.len());

/// As in the kernels.
const WARPGROUP: usize = 128;
const ROW_BYTES: usize = 128;
const SWIZZLE_BYTES: usize = 8 * ROW_BYTES;
const MAX_PHASES: usize = 4;
const MAX_TAPS: usize = 25;

const MAX_STRIDE: usize = 2;
const MAX_SLOTS: usize = 8;
const BARRIER_BYTES: usize = 24 * MAX_SLOTS;

/// The most elements along an axis that TMA copies at once.
const MAX_BOX: usize = 256;

/// Coordinates and their products stay far below wrapping.
const MAX_PIXELS: usize = 1 << 27;

/// The rows of one piece of a warpgroup.
const PIECE_ROWS: usize = 64;

/// Of a multiprocessor, and of a thread.
const REGISTERS: usize = 1 << 16;
const MAX_REGISTERS: usize = 248;

/// The shared memory that the system keeps for each block.
const RESERVED_BYTES: usize = 1 << 10;

/// Of the variants that suit a step, autotuning times so many, unless the model puts them so far behind.
const MOST_TIMED: usize = 4;
const HOPELESS: f64 = 1.35;

/// What the consumers of a block multiply.
#[derive(Clone, Copy)]
struct Tile {
    /// In warpgroups.
    consumers: usize,
    pieces: usize,
    columns: usize,
}

const fn tile(consumers: usize, pieces: usize, columns: usize) -> Tile {
    Tile { consumers, pieces, columns }
}

impl Tile {
    fn rows(self) -> usize {
        self.consumers * self.pieces * PIECE_ROWS
    }

    fn accumulators(self) -> usize {
        self.pieces * self.columns / 2
    }

    /// Two blocks with one consumer each share a multiprocessor, so that one multiplies during the other's epilogue.
    fn blocks(self) -> usize {
        if self.consumers == 1 { 2 } else { 1 }
    }

    fn shared_bytes(self, card: &Card) -> usize {
        (card.shared_bytes + RESERVED_BYTES) / self.blocks() - RESERVED_BYTES
    }

    /// The clock cycles for one slice of all rows: of the tensor cores, and of shared memory.
    fn slice_cycles(self) -> [f64; 2] {
        [self.columns / 2, self.columns / 4 + 16].map(|cycles| (self.consumers * self.pieces * cycles) as f64)
    }
}

/// How a block's threads and registers are divided.
#[derive(Clone, Copy)]
struct Roles {
    tile: Tile,
    /// In warpgroups.
    producers: usize,
    /// For each thread of the consumers and of the producers.
    registers: [usize; 2],
}

impl Roles {
    /// With as many producers, up to `wanted`, as leave each kind of thread the registers that it `needs`.
    fn new(tile: Tile, wanted: usize, needs: [usize; 2]) -> Option<Self> {
        (1..=wanted).rev().find_map(|producers| {
            let warpgroups = tile.consumers + producers;
            let at_start = REGISTERS / (tile.blocks() * warpgroups * WARPGROUP) / 8 * 8;
            let rest = (at_start * warpgroups - producers * needs[1]) / tile.consumers / 8 * 8;
            // One instruction's registers must fit from the start.
            let fits = needs[0] <= rest && tile.columns / 2 + 32 <= at_start;
            fits.then_some(Self { tile, producers, registers: [rest.min(MAX_REGISTERS), needs[1]] })
        })
    }

    fn launch(self, file: File, entry: &str, dtypes: OperandDTypes, definitions: &str, params: Params) -> Launch {
        let Self { tile: tile @ Tile { consumers, pieces, columns }, producers, registers: [consumer, producer] } =
            self;
        let mut launch = Launch::new(file, entry, 0, params);
        launch.threads = (consumers + producers) * WARPGROUP;
        launch.source.dtypes = dtypes;
        launch.source.generated = format!(
            "constexpr u32 CONSUMERS = {consumers}, PRODUCERS = {producers}, PIECES = {pieces}, COLUMNS = {columns};\n\
             constexpr u32 CONSUMER_REGISTERS = {consumer}, PRODUCER_REGISTERS = {producer}, BLOCKS = {};\n{definitions}",
            tile.blocks()
        );
        launch
    }
}

/// The channels on one side of a convolution.
#[derive(Clone, Copy)]
struct Channels {
    all: usize,
    /// Of a group as the kernel sees it. Narrow groups are bundled into one, until they fill a row.
    grouped: usize,
}

/// The channels of the image that patches are taken from, and those on the other side, if the kernels take the window.
fn channels(op: &Op, dtype: DType) -> Option<[Channels; 2]> {
    let geometry = op.convolution()?;
    let (&Convolution { batch, channels, filters, groups, .. }, [rows, columns]) = (geometry, &geometry.axes[..])
    else {
        return None;
    };
    let sides = if matches!(op, Op::ConvolveInputGradient(_)) { [filters, channels] } else { [channels, filters] };
    let (row, width) = (ROW_BYTES / dtype.bytes(), sides[0] / groups);
    let bundle = if row.is_multiple_of(width) { groups.min(row / width) } else { 1 };
    let sides = sides.map(|all| Channels { all, grouped: all / groups * bundle });
    let is_packed = |count: usize| (count * dtype.bytes()).is_multiple_of(PACK_BYTES);
    let is_modest = |axis: &Axis| shape::count(&[axis.kernel, axis.dilation]).max(axis.pad) <= MAX_BOX;
    let suits = (groups == 1 || width > 1)
        && sides.iter().all(|side| is_packed(side.all) && is_packed(side.grouped))
        && rows.stride == columns.stride
        && rows.stride <= MAX_STRIDE
        && geometry.taps() <= MAX_TAPS
        && geometry.axes.iter().all(is_modest)
        && shape::count(&[batch, rows.input + 2 * rows.pad, columns.input + 2 * columns.pad]) < MAX_PIXELS;
    suits.then_some(sides)
}

/// Whether these kernels can run a convolution with a prologue or a post-op.
pub(crate) fn can_pipeline(op: &Op, dtype: DType) -> bool {
    channels(op, dtype).is_some()
        && match op {
            Op::ConvolveFilterGradient(geometry) => geometry.axes.iter().all(Axis::is_pointwise),
            _ => conv::tiling(op, 2 * PIECE_ROWS).is_some(),
        }
}

/// A step as both kernels see it.
struct Problem<'a> {
    plan: &'a Plan,
    parts: Parts<'a>,
    geometry: &'a Convolution,
    dtype: DType,
    read: Channels,
    other: Channels,
    prologue: ChannelFormula<'a>,
    /// The prologue's result, if the kernel stores it.
    stored: Option<ValueId>,
}

impl<'a> Problem<'a> {
    /// Unless it `fuses` the prologue, another launch has run that.
    fn new(plan: &'a Plan, node: &'a Node, fuses: bool) -> Option<Self> {
        let parts = node.parts();
        let (geometry, image) = (parts.main.op.convolution()?, parts.main.inputs[0]);
        let dtype = plan.tensor(image).dtype;
        let [read, other] = channels(&parts.main.op, dtype)?;
        let map = if fuses { Some(parts.prologue?) } else { None };
        let stored = map.map(|_| image).filter(|image| node.outputs.contains(image));
        Some(Self {
            plan,
            parts,
            geometry,
            dtype,
            read,
            other,
            prologue: ChannelFormula::before(plan, map, image),
            stored,
        })
    }

    fn has_prologue(&self) -> bool {
        self.prologue.results() > 0
    }

    fn is_pointwise(&self) -> bool {
        self.geometry.axes.iter().all(Axis::is_pointwise)
    }

    fn groups(&self) -> usize {
        self.read.all.div_ceil(self.read.grouped)
    }

    /// The elements of a row.
    fn row(&self) -> usize {
        ROW_BYTES / self.dtype.bytes()
    }

    /// The bytes that a prologue moves if it runs by itself.
    fn unfused_bytes(&self) -> usize {
        let separate = self.parts.prologue.filter(|_| !self.has_prologue());
        let bytes = |part: &Node| part.values().map(|value| self.plan.tensor(value).bytes()).sum();
        separate.map_or(0, bytes)
    }

    /// For boxes of a row's worth of channels of an image, seen with this width, height and batch.
    fn patch_map(&self, image: ValueId, sizes: [usize; 3], patch: [usize; 3], step: usize) -> TensorMap {
        let tensor = self.plan.tensor(image);
        TensorMap {
            start: Pointer::Value(image),
            dtype: self.dtype,
            rounds: !self.has_prologue(),
            is_swizzled: true,
            sizes: [tensor.shape[1], sizes[0], sizes[1], sizes[2]],
            pitch: tensor.pitch(),
            tile: [self.row(), patch[0], patch[1], patch[2]],
            steps: [1, step, step, 1],
        }
    }

    /// What both kernels expect to be defined. A tile of halves may be transposed, with the columns innermost.
    fn definitions(&self, columns: usize, is_transposed: bool) -> String {
        let names = |range: std::ops::Range<usize>| range.map(|index| format!("%{index}")).join(", ");
        let sums = columns / 2;
        let (shape, modes) = match self.dtype {
            DType::F32 => ("k8.f32.tf32.tf32", String::new()),
            DType::F16 => ("k16.f32.f16.f16", format!(", {}", u8::from(is_transposed))),
            _ => ("k16.f32.bf16.bf16", format!(", {}", u8::from(is_transposed))),
        };
        // The instruction's text names every register of the sums.
        format!(
            "constexpr bool IS_POINTWISE = {};\n{}\
             DEVICE void multiply_async(float (&sums)[{sums}], const u32 (&rows)[4], u64 tile) {{\n\
             asm volatile(\"wgmma.mma_async.sync.aligned.m64n{columns}{shape} {{{}}}, {{{}}}, %{}, 1, 1, 1{modes};\"\n\
             : {} : {}, \"l\"(tile));\n}}\n",
            self.is_pointwise(),
            self.prologue.definition("Prologue"),
            names(0..sums),
            names(sums..sums + 4),
            sums + 4,
            (0..sums).map(|index| format!("\"+f\"(sums[{index}])")).join(", "),
            (0..4).map(|index| format!("\"r\"(rows[{index}])")).join(", "),
        )
    }
}

/// One way to run a step, with the clock cycles that a rough model gives it.
trait Candidate {
    fn cycles(&self) -> f64;

    /// With those of the post-op, and without those of a prologue that it does not fuse.
    fn launches(&self, card: &Card) -> Vec<Launch>;
}

/// Each tile has two variants, of which the second fuses a prologue.
fn candidate<'a>(plan: &'a Plan, node: &'a Node, variant: usize, card: &Card) -> Option<Box<dyn Candidate + 'a>> {
    let problem = Problem::new(plan, node, variant % 2 == 1).filter(|_| card.has_wgmma)?;
    match problem.parts.main.op {
        Op::ConvolveFilterGradient(_) => Some(Box::new(Wgrad::new(problem, *wgrad::TILES.get(variant / 2)?, card)?)),
        _ => Some(Box::new(Conv::new(problem, *conv::TILES.get(variant / 2)?, card)?)),
    }
}

pub fn launches(plan: &Plan, node: &Node, variant: usize, card: &Card) -> Option<Vec<Launch>> {
    let own = candidate(plan, node, variant, card)?.launches(card);
    let prologue = node.parts().prologue.filter(|_| variant.is_multiple_of(2));
    Some(super::formula_launches(plan, prologue, card).into_iter().chain(own).collect())
}

/// The variants that may be the fastest, the likeliest first.
pub fn shortlist(plan: &Plan, node: &Node, card: &Card) -> Vec<usize> {
    let modelled = (0..VARIANTS).filter_map(|variant| Some((candidate(plan, node, variant, card)?.cycles(), variant)));
    let ranked = Vec::from_iter(modelled.sorted_by(|a, b| a.0.total_cmp(&b.0)));
    let close = ranked.iter().take(MOST_TIMED).take_while(|(cycles, _)| *cycles <= HOPELESS * ranked[0].0);
    // The model is least sure of what a prologue costs.
    let unfused = ranked.iter().find(|(_, variant)| variant.is_multiple_of(2));
    close.chain(unfused).map(|&(_, variant)| variant).unique().collect()
}

/// The clock cycles in which the card's memory moves so many bytes.
fn memory_cycles(bytes: usize, card: &Card) -> f64 {
    const BYTES_PER_CYCLE: f64 = 16.0;
    bytes as f64 / (BYTES_PER_CYCLE * card.multiprocessors as f64)
}
