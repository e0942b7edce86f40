//! The persistent kernel for a convolution or its dgrad.

use ferrocaffe_engine::ir::Op;

use super::tiling::Tiling;
use super::{BARRIER_BYTES, Candidate, MAX_SLOTS, Problem, ROW_BYTES, Roles, SWIZZLE_BYTES, Tile, memory_cycles, tile};
use crate::kernels::channel_formula::{ChannelFormula, epilogue_definitions};
use crate::kernels::{
    BLOCK, Card, File, Launch, OperandDTypes, Params, Pointer, TensorMap, is_readable_early, moments,
};

pub(super) const TILES: [Tile; 19] = [
    tile(2, 2, 128),
    tile(3, 1, 128),
    tile(2, 1, 128),
    tile(1, 2, 128),
    tile(2, 1, 256),
    tile(2, 1, 192),
    tile(2, 1, 160),
    tile(2, 2, 96),
    tile(3, 1, 96),
    tile(1, 2, 96),
    tile(3, 2, 64),
    tile(2, 2, 64),
    tile(3, 1, 64),
    tile(2, 1, 64),
    tile(1, 2, 64),
    tile(3, 2, 32),
    tile(2, 2, 32),
    tile(2, 1, 32),
    tile(1, 2, 32),
];

/// The clock cycles that a filter's tile takes to arrive.
const FILTER_LATENCY: f64 = 1500.0;

/// As in `pack_filter.cu`.
const PACKED_SIDE: usize = 32;

pub(super) fn tiling(op: &Op, tile: usize) -> Option<Tiling> {
    match op {
        Op::Convolve(geometry) => Tiling::new(geometry, false, tile),
        Op::ConvolveInputGradient(geometry) => Tiling::new(geometry, true, tile),
        _ => None,
    }
}

/// `CHUNK` of `tile_epilogue.cuh`: the channels that the epilogue takes at once.
fn chunk(problem: &Problem<'_>, columns: usize) -> usize {
    if columns.is_multiple_of(problem.row()) { problem.row() } else { 32 }
}

/// `KEPT` there: the numbers that a warp keeps for each channel.
fn kept(problem: &Problem<'_>, sums: &ChannelFormula<'_>) -> usize {
    if problem.parts.moments().is_some() { 3 } else { sums.results() }
}

pub(super) struct Conv<'a> {
    problem: Problem<'a>,
    tiling: Tiling,
    sums: ChannelFormula<'a>,
    roles: Roles,
    patch_slots: usize,
    filter_slots: usize,
    /// The blocks along the channels, and those that share the tiles of each.
    grid: [usize; 2],
    cycles: f64,
}

/// Where things start in shared memory, which begins with the filters.
struct Layout {
    patches: usize,
    zeros: usize,
    staging: usize,
    totals: usize,
    barriers: usize,
    end: usize,
}

impl<'a> Conv<'a> {
    pub(super) fn new(problem: Problem<'a>, tile: Tile, card: &Card) -> Option<Self> {
        let main = problem.parts.main;
        let tiling =
            tiling(&main.op, tile.rows()).filter(|tiling| problem.stored.is_none() || tiling.covers_input())?;
        let sums = ChannelFormula::after(problem.plan, problem.parts.post_op, main.outputs[0]);
        let sides = sums.images.len() + main.epilogue.addend.iter().chain(&main.epilogue.gate).count();
        let (totals, turns) = (kept(&problem, &sums), chunk(&problem, tile.columns) / 8);
        let in_epilogue = 6 * turns + 4 * (totals + sums.channel_inputs.len()) + 16 * sides + 16;
        let producer =
            if problem.has_prologue() { 56 + problem.prologue.channel_inputs.len().div_ceil(4) * 8 } else { 40 };
        let needs = [tile.accumulators() + in_epilogue.max(16 * tile.pieces + 28), producer];
        let roles = Roles::new(tile, 1 + usize::from(problem.has_prologue() && tile.consumers > 1), needs)?;

        let (columns, tiles) = (problem.groups() * problem.other.grouped.div_ceil(tile.columns), tiling.tiles());
        let rows = if card.is_under_test { 2 } else { (tile.blocks() * card.multiprocessors / columns).max(1) };
        let grid = [columns, tiles.div_ceil(tiles.div_ceil(rows))];
        let mut kernel = Self { problem, tiling, sums, roles, patch_slots: 0, filter_slots: 0, grid, cycles: 0.0 };
        kernel.divide_shared_memory(card)?;
        kernel.cycles = kernel.estimate(sides, card);
        Some(kernel)
    }

    fn tile(&self) -> Tile {
        self.roles.tile
    }

    /// The rows that a group's channels fill, and the slices of each that hold any.
    fn chunks(&self) -> usize {
        self.problem.read.grouped.div_ceil(self.problem.row())
    }

    fn slices(&self) -> usize {
        if 2 * self.problem.read.grouped <= self.problem.row() { 2 } else { 4 }
    }

    fn patch_slot_bytes(&self) -> usize {
        let prologue = &self.problem.prologue;
        let numbers = prologue.channel_inputs.len() * self.problem.row() * size_of::<f32>();
        prologue.images.len() * self.tiling.patch_bytes() + numbers.next_multiple_of(SWIZZLE_BYTES)
    }

    fn layout(&self) -> Layout {
        let (Tile { consumers, columns, .. }, problem) = (self.tile(), &self.problem);
        let (chunk, kept) = (chunk(problem, columns), kept(problem, &self.sums));
        let (warps, patches) = (4 * consumers, self.filter_slots * columns * ROW_BYTES);
        let zeros = patches + self.patch_slots * self.patch_slot_bytes();
        let staging = zeros + ROW_BYTES;
        let totals = staging + warps * 16 * (chunk + 8) * size_of::<f32>();
        let barriers = totals + warps * (kept * columns + 1) * size_of::<f32>();
        Layout { patches, zeros, staging, totals, barriers, end: barriers + 2 * BARRIER_BYTES }
    }

    fn divide_shared_memory(&mut self, card: &Card) -> Option<()> {
        let step = (self.slices() * self.tile().blocks()) as f64 * self.tile().slice_cycles()[0];
        let most = (2 + (FILTER_LATENCY / step).ceil() as usize).min(MAX_SLOTS);
        let with_filters = |slots: usize| {
            (self.filter_slots, self.patch_slots) = (slots, 0);
            (slots, self.tile().shared_bytes(card).saturating_sub(self.layout().end) / self.patch_slot_bytes())
        };
        let choices = Vec::from_iter((2..=most).map(with_filters).filter(|&(_, patches)| patches >= 2));
        // A patch that serves many taps lasts long enough for the next to arrive.
        let enough =
            if self.tiling.is_pointwise { 4 } else { 2 + usize::from(self.chunks() * self.tile().columns <= 128) };
        let merit = |&&(filters, patches): &&(usize, usize)| (filters.min(3), patches.min(enough), filters);
        let &(filters, patches) = choices.iter().max_by_key(merit)?;
        (self.filter_slots, self.patch_slots) = (filters, patches.min(MAX_SLOTS));
        Some(())
    }

    fn estimate(&self, sides: usize, card: &Card) -> f64 {
        let (problem, tile) = (&self.problem, self.tile());
        let steps = (self.chunks() * problem.geometry.taps()) as f64;
        let patches = (self.chunks() * self.tiling.phases()) as f64;
        let rows = patches * self.tiling.patch_rows() as f64;
        let images = problem.prologue.images.len();
        let [products, reads] = tile.slice_cycles().map(|cycles| steps * self.slices() as f64 * cycles);
        let fills =
            rows * (if problem.has_prologue() { 2 * images + 1 } else { 1 }) as f64 + steps * tile.columns as f64;
        let transformers = (4 * self.roles.producers - 2) as f64;
        let transforming = patches * 250.0 + rows * (problem.row() * (1 + images)) as f64 / 4.0 / transformers;
        let results = (self.tiling.output_phases() * tile.rows() * tile.columns) as f64;
        let (multiplying, finishing) = (products.max(reads + fills), results * (3 + sides) as f64 / 24.0 + 500.0);
        let each = match tile.blocks() {
            1 => multiplying + finishing,
            _ => (2.0 * multiplying).max(multiplying + 2.0 * finishing) + 0.3 * finishing,
        };
        let each = if problem.has_prologue() { each.max(transforming) } else { each };
        let resident = tile.blocks() * card.multiprocessors;
        let waves = self.tiling.tiles().div_ceil(self.grid[1]) * (self.grid[0] * self.grid[1]).div_ceil(resident);

        let bytes = |value| problem.plan.tensor(value).bytes();
        let moved = (images + usize::from(problem.stored.is_some())) * bytes(problem.parts.main.inputs[0])
            + (1 + sides) * bytes(problem.parts.main.outputs[0]);
        // With two slots, no load is in flight during a prologue.
        let memory = memory_cycles(moved, card) * if self.patch_slots * tile.blocks() > 2 { 1.0 } else { 1.3 };
        let arithmetic = waves as f64 * each;
        arithmetic.max(memory) + arithmetic.min(memory) / 4.0 + memory_cycles(problem.unfused_bytes(), card)
    }

    /// The launch that packs the filter into the workspace, from this offset on, unless it suits as it is.
    fn pack_filter(&self, offset: usize) -> Option<Launch> {
        let Problem { plan, parts: step, geometry, read, other, dtype, .. } = self.problem;
        let (filter, is_dgrad) = (step.main.inputs[1], matches!(step.main.op, Op::ConvolveInputGradient(_)));
        let depth_tiles = read.grouped.div_ceil(PACKED_SIDE);
        let params = Params::default().pointer(Pointer::WorkspaceAt(offset)).value(filter);
        let params =
            params.words([other.all, read.grouped, is_dgrad.into(), is_readable_early(plan, step.main, filter).into()]);
        let [channels, filters] = [geometry.channels, geometry.filters].map(|count| count / geometry.groups);
        let params =
            [other.grouped, channels, filters, geometry.taps(), depth_tiles].into_iter().fold(params, Params::divisor);
        let blocks = other.all.div_ceil(PACKED_SIDE) * geometry.taps() * depth_tiles;
        let mut launch = Launch::new(File::PackFilter, "pack_filter", blocks * BLOCK, params);
        launch.source.dtypes = OperandDTypes::all(dtype);
        launch.workspace_bytes = offset + other.all * geometry.taps() * read.grouped * dtype.bytes();
        (is_dgrad || self.problem.groups() < geometry.groups).then_some(launch)
    }

    fn params(&self, filter: Pointer) -> Params {
        let (problem, layout, columns) = (&self.problem, self.layout(), self.tile().columns);
        let Problem { plan, parts, geometry, read, other, dtype, prologue, stored } = problem;
        let params = Params::default().tensor_map(TensorMap {
            start: filter,
            dtype: *dtype,
            rounds: true,
            is_swizzled: true,
            sizes: [read.grouped, geometry.taps(), other.all, 1],
            pitch: read.grouped,
            tile: [problem.row(), 1, columns, 1],
            steps: [1; 4],
        });
        let [image, patch] = [self.tiling.image(), self.tiling.patch()].map(|[width, height]| [width, height, 1]);
        let images = [prologue.images[0], prologue.images[prologue.images.len() - 1]];
        let maps = images.map(|value| problem.patch_map(value, image, patch, self.tiling.input_step));
        let params = maps.into_iter().fold(params, Params::tensor_map);

        let params = params.output(plan, parts.main).formula_operands(plan, &self.sums);
        let params = params.pointer(Pointer::Workspace).words([self.grid[1], other.all]);
        let params = params.words([other.grouped, other.all, layout.totals, 0]);
        let params = params.formula_operands(plan, prologue).optional(*stored).pointer(Pointer::IsReversed);
        let params = params.tiling(&self.tiling);
        let params = params.words([self.patch_slots, self.patch_slot_bytes(), layout.patches, layout.barriers]);
        let params = params.words([self.filter_slots, columns * ROW_BYTES, 0, layout.barriers + BARRIER_BYTES]);
        let params = params.words([self.tiling.patch_bytes(), stored.map_or(0, |image| plan.tensor(image).pitch())]);
        let params = params.words([read.grouped, read.all, self.chunks()]).divisor(other.grouped.div_ceil(columns));
        params.words([layout.staging, layout.zeros])
    }
}

impl Candidate for Conv<'_> {
    fn cycles(&self) -> f64 {
        self.cycles
    }

    fn launches(&self, _: &Card) -> Vec<Launch> {
        let Problem { plan, parts, stored, .. } = self.problem;
        let merge = moments::merge_parts(plan, parts, self.grid[1]);
        let offset = merge.as_ref().map_or(0, |merge| merge.workspace_bytes.next_multiple_of(ROW_BYTES));
        let packing = self.pack_filter(offset);
        let filter =
            if packing.is_some() { Pointer::WorkspaceAt(offset) } else { Pointer::Value(parts.main.inputs[1]) };
        let definitions = format!(
            "{}{}constexpr u32 SLICES = {}, IS_STORED = {};\n",
            self.problem.definitions(self.tile().columns, false),
            epilogue_definitions(parts, &self.sums),
            self.slices(),
            stored.is_some(),
        );
        let dtypes = OperandDTypes::of_product(plan, parts.main);
        let mut launch =
            self.roles.launch(File::PipelinedConv, "pipelined_conv", dtypes, &definitions, self.params(filter));
        (launch.grid, launch.shared_bytes) = (self.grid.map(|blocks| blocks as u32), self.layout().end);
        packing.into_iter().chain([launch]).chain(merge).collect()
    }
}
