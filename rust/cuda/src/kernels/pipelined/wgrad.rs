//! The filter gradient.

use ferrocaffe_engine::ir::DType;
use itertools::iproduct;

use super::tiling::PhasedAxis;
use super::{
    BARRIER_BYTES, Candidate, MAX_BOX, MAX_PHASES, MAX_SLOTS, MAX_TAPS, Problem, ROW_BYTES, Roles, SWIZZLE_BYTES, Tile,
    memory_cycles, tile,
};
use crate::kernels::implicit_gemm::{split_count, split_k_reduce};
use crate::kernels::{Card, File, Launch, OperandDTypes, Params, Pointer, TensorMap};

pub(super) const TILES: [Tile; 14] = [
    tile(3, 3, 64),
    tile(2, 2, 128),
    tile(2, 1, 256),
    tile(2, 3, 96),
    tile(3, 1, 128),
    tile(3, 2, 64),
    tile(3, 1, 96),
    tile(2, 1, 128),
    tile(2, 2, 64),
    tile(2, 1, 64),
    tile(3, 3, 32),
    tile(3, 2, 32),
    tile(3, 1, 32),
    tile(2, 1, 32),
];

/// The boxes that are tried: their widths, heights and images, and the pixels of a pointwise convolution's.
const BOX_WIDTHS: [usize; 3] = [8, 16, 32];
const BOX_HEIGHTS: [usize; 8] = [1, 2, 4, 6, 7, 8, 14, 16];
const BOX_IMAGES: [usize; 3] = [1, 2, 4];
const POINTWISE_BOXES: [usize; 4] = [32, 64, 128, 256];

/// The channels of a unit.
const UNIT: usize = 16;

/// The depth of one instruction.
const SLICE_BYTES: usize = 32;

/// The most waves of blocks that are tried.
const MAX_WAVES: usize = 4;

pub(super) struct Wgrad<'a> {
    problem: Problem<'a>,
    roles: Roles,
    /// Across and down.
    axes: [PhasedAxis; 2],
    /// The widths, heights and batches of the image and of the gradient. If it is pointwise, all pixels are one row.
    image: [usize; 3],
    gradient: [usize; 3],
    /// The same of a box of the gradient.
    shape: [usize; 3],
    /// The most patches that a block reads for a box.
    patches: usize,
    splits: usize,
    cycles: f64,
}

impl<'a> Wgrad<'a> {
    pub(super) fn new(problem: Problem<'a>, tile: Tile, card: &Card) -> Option<Self> {
        let Problem { parts, geometry, .. } = problem;
        let suits = parts.main.epilogue.is_empty()
            && (!problem.has_prologue() || (problem.is_pointwise() && problem.prologue.images.len() == 1))
            && problem.stored.is_none()
            && (geometry.channels / geometry.groups).is_multiple_of(2);
        let of_unit = 10 + 2 * problem.prologue.channel_inputs.len();
        let producer = if problem.dtype == DType::F32 { 40 + 16 * tile.columns.div_ceil(64) } else { 32 };
        let roles =
            Roles::new(tile, 1, [tile.accumulators() + of_unit * tile.pieces + 20, producer]).filter(|_| suits)?;

        let (rows, columns, batch) = (geometry.axes[0], geometry.axes[1], geometry.batch);
        let [image, gradient] = match problem.is_pointwise() {
            true => [[batch * rows.input * columns.input, 1, 1]; 2],
            false => [[columns.input, rows.input, batch], [columns.output, rows.output, batch]],
        };
        let axes = [columns, rows].map(|axis| PhasedAxis::new(&axis, false));
        let mut kernel =
            Self { problem, roles, axes, image, gradient, shape: [0; 3], patches: 0, splits: 0, cycles: 0.0 };
        kernel.patches = kernel.most_chunks() * kernel.phases();
        kernel.choose_box(card)?;

        let count = kernel.count();
        let splits = |waves| split_count(kernel.boxes(), waves * card.multiprocessors / kernel.blocks(), count, 1);
        let estimates = (1..=MAX_WAVES).filter_map(splits).map(|splits| (splits, kernel.estimate(splits, card)));
        (kernel.splits, kernel.cycles) = estimates.min_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(kernel)
    }

    fn choose_box(&mut self, card: &Card) -> Option<()> {
        let shapes: Vec<[usize; 3]> = match self.problem.is_pointwise() {
            true => POINTWISE_BOXES.map(|pixels| [pixels, 1, 1]).into(),
            false => iproduct!(BOX_WIDTHS, BOX_HEIGHTS, BOX_IMAGES).map(<[usize; 3]>::from).collect(),
        };
        let cost = |shape| {
            self.shape = shape;
            let fits = (self.box_pixels() * self.problem.dtype.bytes()).is_multiple_of(2 * SLICE_BYTES)
                && self.box_pixels() <= MAX_BOX
                && self.patch().iter().all(|size| size * self.stride() <= MAX_BOX);
            // A slot is released only during the next.
            let delay = [None, None, Some(1.6), Some(1.1), Some(1.0)][self.slots(card).min(4)].filter(|_| fits)?;
            Some((shape, delay * self.boxes() as f64 * self.box_cycles()))
        };
        self.shape = shapes.into_iter().filter_map(cost).min_by(|a, b| a.1.total_cmp(&b.1))?.0;
        Some(())
    }

    /// The filter's elements.
    fn count(&self) -> usize {
        self.problem.plan.tensor(self.problem.parts.main.outputs[0]).count()
    }

    fn stride(&self) -> usize {
        self.problem.geometry.axes[0].stride
    }

    fn phases(&self) -> usize {
        self.axes.iter().map(|axis| axis.phases().len()).product()
    }

    /// Those of one group.
    fn units(&self) -> usize {
        self.problem.read.grouped.div_ceil(UNIT) * self.problem.geometry.taps()
    }

    fn unit_tiles(&self) -> usize {
        self.units().div_ceil(self.roles.tile.rows() / UNIT)
    }

    /// The most chunks of channels that a tile of units reads.
    fn most_chunks(&self) -> usize {
        let (all, step) = (self.units(), self.roles.tile.rows() / UNIT);
        let chunk = self.problem.row() / UNIT * self.problem.geometry.taps();
        (0..all).step_by(step).map(|first| (all.min(first + step) - 1) / chunk - first / chunk + 1).max().unwrap_or(0)
    }

    fn column_tiles(&self) -> usize {
        self.problem.other.grouped.div_ceil(self.roles.tile.columns)
    }

    /// Of one split.
    fn blocks(&self) -> usize {
        self.problem.groups() * self.unit_tiles() * self.column_tiles()
    }

    fn box_pixels(&self) -> usize {
        self.shape.iter().product()
    }

    fn boxes_along(&self, axis: usize) -> usize {
        self.gradient[axis].div_ceil(self.shape[axis])
    }

    fn boxes(&self) -> usize {
        (0..3).map(|axis| self.boxes_along(axis)).product()
    }

    fn patch(&self) -> [usize; 3] {
        [self.shape[0] + self.axes[0].reach(), self.shape[1] + self.axes[1].reach(), self.shape[2]]
    }

    fn patch_rows(&self) -> usize {
        self.patch().iter().product()
    }

    fn patch_bytes(&self) -> usize {
        (self.patch_rows() * ROW_BYTES).next_multiple_of(SWIZZLE_BYTES)
    }

    fn gradient_bytes(&self) -> usize {
        self.roles.tile.columns.div_ceil(self.problem.row()) * self.box_pixels() * ROW_BYTES
    }

    fn slot_bytes(&self) -> usize {
        self.gradient_bytes() + self.patches * self.patch_bytes()
    }

    fn slots(&self, card: &Card) -> usize {
        ((card.shared_bytes - BARRIER_BYTES) / self.slot_bytes()).min(MAX_SLOTS)
    }

    fn box_slices(&self) -> usize {
        self.box_pixels() * self.problem.dtype.bytes() / SLICE_BYTES
    }

    /// The slices in a group of instructions. A box has an even number of groups.
    fn group_slices(&self) -> usize {
        let Tile { pieces, columns, .. } = self.roles.tile;
        let suits = |&slices: &usize| {
            slices * pieces <= 4 && slices * pieces * columns <= 256 && self.box_slices().is_multiple_of(2 * slices)
        };
        [4, 2].into_iter().find(suits).unwrap_or(1)
    }

    fn box_cycles(&self) -> f64 {
        // A group's loads wait for the one before the last.
        const GROUP_LATENCY: f64 = 200.0;
        let slices = self.box_slices() as f64;
        let [products, reads] = self.roles.tile.slice_cycles().map(|cycles| slices * cycles);
        let passes = if self.problem.dtype == DType::F32 { 3 } else { 1 };
        let fills = self.patches * self.patch_rows() + passes * self.gradient_bytes() / ROW_BYTES;
        // L2 gives a row in three cycles.
        let waits = slices * GROUP_LATENCY / self.group_slices() as f64;
        products.max(waits).max(reads + fills as f64).max((3 * self.slot_bytes() / ROW_BYTES) as f64) + 60.0
    }

    fn estimate(&self, splits: usize, card: &Card) -> f64 {
        let Self { problem, roles: Roles { tile, .. }, .. } = self;
        let block =
            self.boxes().div_ceil(splits) as f64 * self.box_cycles() + (tile.rows() * tile.columns / 8 + 2000) as f64;
        let arithmetic = (self.blocks() * splits).div_ceil(card.multiprocessors) as f64 * block;
        let moved = problem.parts.main.inputs.iter().map(|&value| problem.plan.tensor(value).bytes()).sum();
        let memory = memory_cycles(moved, card);
        let delay = if self.slots(card) > 2 { 1.0 } else { 1.4 };
        let others = problem.unfused_bytes() + splits * self.count() * size_of::<f32>();
        delay * arithmetic.max(memory) + arithmetic.min(memory) / 4.0 + memory_cycles(others, card)
    }

    /// Adds where each phase starts, each tap, and each eight pixels of a box.
    fn add_places(&self, params: Params) -> Params {
        let ([across, down], [width, height, _], stride) = (&self.axes, self.patch(), self.stride() as isize);
        let phases = Vec::from_iter(iproduct!(down.phases(), across.phases()));
        let start = |axis: &PhasedAxis, phase: usize| (axis.first() * stride + phase as isize) as usize;
        let padded = |words: Vec<usize>, count| words.into_iter().chain(std::iter::repeat(0)).take(count);
        let params = params.words(padded(phases.iter().map(|phase| start(across, phase.1)).collect(), MAX_PHASES));
        let params = params.words(padded(phases.iter().map(|phase| start(down, phase.0)).collect(), MAX_PHASES));
        let taps = iproduct!(&down.taps, &across.taps).flat_map(|(row, column)| {
            let phase = phases.iter().position(|&phase| phase == (row.phase, column.phase)).unwrap_or(0);
            [phase, ((row.distance - down.first()) * width as isize + column.distance - across.first()) as usize]
        });
        let eights = iproduct!(0..self.shape[2], 0..self.shape[1], (0..self.shape[0]).step_by(8));
        let rows = eights.map(|(image, y, x)| (image * height + y) * width + x);
        params.words(padded(taps.collect(), 2 * MAX_TAPS)).words(padded(rows.collect(), MAX_BOX / 8))
    }
}

impl Candidate for Wgrad<'_> {
    fn cycles(&self) -> f64 {
        self.cycles
    }

    fn launches(&self, card: &Card) -> Vec<Launch> {
        let Self { problem, roles, splits, .. } = self;
        let Problem { plan, parts, geometry, dtype, read, other, .. } = *problem;
        let is_tf32 = dtype == DType::F32;
        let mut gradient =
            TensorMap { rounds: true, ..problem.patch_map(parts.main.inputs[1], self.gradient, self.shape, 1) };
        if is_tf32 {
            (gradient.is_swizzled, gradient.tile[0]) = (false, roles.tile.columns);
        }
        let image = problem.patch_map(problem.prologue.images[0], self.image, self.patch(), self.stride());
        let is_direct = *splits == 1 && is_tf32;
        let sums = if is_direct { Pointer::Value(parts.main.outputs[0]) } else { Pointer::Workspace };
        let params = Params::default().tensor_map(image).tensor_map(gradient).pointer(sums);
        let (slots, slot_bytes) = (self.slots(card), self.slot_bytes());
        let params = params.formula_operands(plan, &problem.prologue).words([slots, slot_bytes, 0, slots * slot_bytes]);
        let params =
            params.words([self.gradient_bytes(), self.patch_bytes(), self.patch_rows(), self.phases(), self.stride()]);
        let params = self.add_places(params).words(self.shape);
        let params = params.words([self.box_pixels(), self.boxes(), self.boxes().div_ceil(*splits)]);
        let params = params.divisor(self.boxes_along(0)).divisor(self.boxes_along(1));
        let params = params.words([self.count(), self.units(), other.grouped, read.grouped, read.all]);
        let [channels, filters] = [geometry.channels, geometry.filters].map(|count| count / geometry.groups);
        let divisors = [geometry.taps(), self.unit_tiles(), self.column_tiles(), channels, filters];
        let params = divisors.into_iter().fold(params, Params::divisor);

        let definitions = format!(
            "{}constexpr u32 SLICES = {};\n",
            problem.definitions(roles.tile.columns, !is_tf32),
            self.group_slices()
        );
        let dtypes = OperandDTypes::all(dtype);
        let mut launch = roles.launch(File::PipelinedWgrad, "pipelined_wgrad", dtypes, &definitions, params);
        launch.grid = [self.blocks() as u32, *splits as u32];
        launch.shared_bytes = slots * slot_bytes + BARRIER_BYTES;
        [launch].into_iter().chain((!is_direct).then(|| split_k_reduce(plan, parts.main, *splits, card))).collect()
    }
}
