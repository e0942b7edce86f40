//! Launches of `implicit_gemm.cl`: its tiles, and the model that splits the depth.
//!
//! The model alone decides the order of a sum. Autotuning chooses only among tiles that keep that order, so that one
//! device always gives the same bits.

use ferrocaffe_engine::ir::{Axis, Convolution, MatMul, Node, Op, Reduction};
use ferrocaffe_engine::plan::Plan;
use itertools::Itertools;

use super::formulas::fold_parts;
use super::{Arguments, Hardware, Launch, file_named, width_for};

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Tile {
    rows: usize,
    columns: usize,
    item_rows: usize,
    item_columns: usize,
    slices: usize,
    /// What a work-item needs, with packs.
    registers: usize,
}

/// The first fits nearly any device.
pub(crate) const TILES: [Tile; 6] = [
    Tile { rows: 32, columns: 32, item_rows: 4, item_columns: 4, slices: 1, registers: 72 },
    Tile { rows: 32, columns: 32, item_rows: 4, item_columns: 4, slices: 4, registers: 80 },
    Tile { rows: 64, columns: 64, item_rows: 8, item_columns: 4, slices: 1, registers: 96 },
    Tile { rows: 128, columns: 32, item_rows: 8, item_columns: 4, slices: 1, registers: 128 },
    Tile { rows: 32, columns: 128, item_rows: 4, item_columns: 8, slices: 1, registers: 128 },
    Tile { rows: 128, columns: 64, item_rows: 8, item_columns: 8, slices: 1, registers: 168 },
];

/// As in the kernel.
const SLICE_DEPTH: usize = 16;

impl Tile {
    fn depth(&self) -> usize {
        self.slices * SLICE_DEPTH
    }

    fn group(&self) -> usize {
        self.rows / self.item_rows * (self.columns / self.item_columns) * self.slices
    }

    fn fits(&self, hardware: &Hardware) -> bool {
        let local_bytes = 2 * self.depth() * (self.rows + 4 + self.columns + 4) * size_of::<f32>();
        self.group() <= hardware.group && local_bytes <= hardware.local_bytes
    }
}

/// A split aims at so many work-groups for each compute unit. The first is no split.
const SPLITS: [usize; 10] = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24];

/// So many of the tiles that the model likes best are timed, and the first.
const TIMED_TILES: usize = 2;

/// A longer sum is split even so: it would lose digits, and its work-group might alarm a watchdog.
const MAX_PART_DEPTH: usize = 1 << 15;

/// Coordinates must stay so far below `NOWHERE`.
const MAX_EXTENT: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Forward,
    Dgrad,
    Wgrad,
    Transposed,
}

/// A step as products of `rows` x `depth` by `depth` x `columns`: one for each group, and in dgrad for each phase.
struct Product {
    pass: Pass,
    geometry: Convolution,
    rows: usize,
    columns: usize,
    depth: usize,
    phases: usize,
}

/// The taps between those of one phase of dgrad.
fn tap_step(axis: &Axis) -> usize {
    (1..axis.stride).find(|step| (step * axis.dilation).is_multiple_of(axis.stride)).unwrap_or(axis.stride)
}

impl Product {
    fn of(op: &Op) -> Option<Self> {
        let pointwise =
            |batch, channels, filters| Convolution { batch, channels, filters, groups: 1, axes: vec![Axis::UNIT; 2] };
        let (pass, geometry) = match *op {
            Op::Convolve(ref geometry) => (Pass::Forward, geometry.clone()),
            Op::ConvolveInputGradient(ref geometry) => (Pass::Dgrad, geometry.clone()),
            Op::ConvolveFilterGradient(ref geometry) => (Pass::Wgrad, geometry.clone()),
            Op::MatMul(MatMul { rows, columns, depth, left_transposed, right_transposed }) => {
                match (left_transposed, right_transposed) {
                    (false, true) => (Pass::Forward, pointwise(rows, depth, columns)),
                    (false, false) => (Pass::Dgrad, pointwise(rows, columns, depth)),
                    (true, false) => (Pass::Wgrad, pointwise(depth, columns, rows)),
                    (true, true) => (Pass::Transposed, pointwise(rows, depth, columns)),
                }
            }
            _ => return None,
        };
        let [vertical, horizontal] = geometry.axes[..] else { return None };
        let fits =
            |axis: &Axis| axis.input + 2 * axis.pad < MAX_EXTENT && (pass != Pass::Dgrad || axis.stride <= axis.input);
        if !geometry.axes.iter().all(fits) {
            return None;
        }
        let both = |size: fn(&Axis) -> usize| size(&vertical) * size(&horizontal);
        let (channels, filters) = (geometry.channels / geometry.groups, geometry.filters / geometry.groups);
        let (pixels, window) = (geometry.batch * both(|axis| axis.output), geometry.taps() * channels);
        let [rows, columns, depth, phases] = match pass {
            Pass::Forward | Pass::Transposed => [pixels, filters, window, 1],
            Pass::Wgrad => [filters, window, pixels, 1],
            Pass::Dgrad => [
                geometry.batch * both(|axis| axis.input.div_ceil(axis.stride)),
                channels,
                both(|axis| axis.kernel.div_ceil(tap_step(axis))) * filters,
                both(|axis| axis.stride),
            ],
        };
        Some(Self { pass, geometry, rows, columns, depth, phases })
    }

    fn count(&self) -> usize {
        self.rows * self.columns * self.geometry.groups * self.phases
    }

    fn tiles(&self, tile: &Tile) -> usize {
        self.rows.div_ceil(tile.rows) * self.columns.div_ceil(tile.columns) * self.geometry.groups * self.phases
    }

    fn parts(&self, part_depth: usize) -> usize {
        self.depth.div_ceil(part_depth)
    }

    /// The tile and the depth of a part that the model likes best, among the tiles that fit and are admitted.
    fn best(&self, hardware: &Hardware, admits: impl Fn(&Tile) -> bool) -> Option<(Tile, usize)> {
        let room = hardware.workspace_bytes / (self.count() * size_of::<f32>());
        let tiling = |(tile, split): (Tile, usize)| {
            let parts = (split * hardware.compute_units / self.tiles(&tile)).max(self.depth.div_ceil(MAX_PART_DEPTH));
            (tile, self.depth.div_ceil(parts.min(room).max(1)).next_multiple_of(tile.depth()))
        };
        let tiles = TILES.into_iter().filter(|tile| tile.fits(hardware) && admits(tile));
        tiles.cartesian_product(SPLITS).map(tiling).min_by_key(|(tile, depth)| self.cycles(hardware, tile, *depth))
    }

    /// The depth of a part. It is the same for all tiles with as many slices.
    fn part_depth(&self, hardware: &Hardware, tile: &Tile) -> Option<usize> {
        let (_, part_depth) = self.best(hardware, |other| other.slices == tile.slices)?;
        tile.fits(hardware).then_some(part_depth)
    }

    /// A rough time, in cycles of a compute unit with 128 multipliers and 65,536 registers. It was fitted to an H200.
    fn cycles(&self, hardware: &Hardware, tile: &Tile, part_depth: usize) -> u64 {
        const MULTIPLIERS: f64 = 128.0;
        const INSTRUCTIONS_PER_LOAD: usize = 11;
        const START_AND_END: f64 = 2400.0;
        const LAUNCH: f64 = 7000.0;
        const FOLDED_PER_CYCLE: f64 = 6.0;
        let parts = self.parts(part_depth);
        let groups = (self.tiles(tile) * parts).div_ceil(hardware.compute_units);
        let resident = (65_536 / (tile.registers * tile.group())).min(groups) as f64;
        let instructions = (tile.rows * tile.columns + INSTRUCTIONS_PER_LOAD * (tile.rows + tile.columns)) * part_depth;
        // Few work-items cannot hide each other's waits.
        let stalls = 1.0 + 0.22 * MULTIPLIERS / (resident * tile.group() as f64);
        let wave = instructions as f64 * resident / MULTIPLIERS * stalls + START_AND_END;
        let waves = groups as f64 / resident;
        let folding = LAUNCH + (self.count() * parts) as f64 / (FOLDED_PER_CYCLE * hardware.compute_units as f64);
        (wave * (waves + waves.ceil()) / 2.0 + if parts > 1 { folding } else { 0.0 }) as u64
    }
}

/// The tiles that can run a step.
pub(crate) fn variants(node: &Node, hardware: &Hardware) -> Vec<usize> {
    Product::of(&node.op).map_or(Vec::new(), |_| TILES.iter().positions(|tile| tile.fits(hardware)).collect())
}

/// The tiles that are worth timing, the fastest by the model first. They all give the same bits.
pub(crate) fn candidates(node: &Node, hardware: &Hardware) -> Vec<usize> {
    let ranked = |product: Product| {
        // A CPU's driver compiles the first tile soonest, and gains nothing from others.
        let (best, part_depth) = product.best(hardware, |_| true).filter(|_| hardware.is_gpu)?;
        let alike = TILES.iter().positions(|tile| tile.fits(hardware) && tile.slices == best.slices);
        let ranked = alike.sorted_by_key(|&index| product.cycles(hardware, &TILES[index], part_depth));
        Some(
            ranked
                .enumerate()
                .filter(|&(rank, index)| rank < TIMED_TILES || index == 0)
                .map(|(_, index)| index)
                .collect(),
        )
    };
    Product::of(&node.op).and_then(ranked).unwrap_or_else(|| variants(node, hardware).into_iter().take(1).collect())
}

impl Arguments {
    /// Adds a `Side`.
    fn side(self, pass: Pass, axis: &Axis) -> Self {
        let is_dgrad = pass == Pass::Dgrad;
        let step = if is_dgrad { tap_step(axis) } else { 1 };
        let (taps, phases) = (axis.kernel.div_ceil(step), if is_dgrad { axis.stride } else { 1 });
        let arguments = match is_dgrad {
            true => {
                let tap_stride = (step * axis.dilation / axis.stride).wrapping_neg();
                self.divisor(axis.input.div_ceil(axis.stride)).words([axis.output, 1, tap_stride])
            }
            false => self.divisor(axis.output).words([axis.input, axis.stride, axis.dilation]),
        };
        let arguments = arguments.words([axis.pad]).divisor(taps).divisor(taps.max(2) - 1).divisor(phases);
        arguments.words([axis.kernel, axis.dilation, step, axis.input])
    }
}

pub(crate) fn launches(plan: &Plan, node: &Node, hardware: &Hardware, variant: usize) -> Option<Vec<Launch>> {
    let product = Product::of(&node.op)?;
    let tile = *TILES.get(variant)?;
    let part_depth = product.part_depth(hardware, &tile)?;
    let parts = product.parts(part_depth);
    let Product { pass, rows, columns, depth, ref geometry, .. } = product;
    let Convolution { channels, filters, groups, .. } = *geometry;
    let gathered = if pass == Pass::Dgrad { filters } else { channels };
    let [left_stride, result_stride, result_group_stride] = match pass {
        Pass::Forward | Pass::Transposed => [rows, filters, columns],
        Pass::Dgrad => [0, channels, columns],
        Pass::Wgrad => [filters, columns, rows * columns],
    };
    let width = width_for(&[channels / groups, filters / groups, if pass == Pass::Transposed { rows } else { 0 }]);
    let [left, right] = if let Op::ConvolveFilterGradient(_) = node.op { [1, 0] } else { [0, 1] };

    let arguments =
        if parts > 1 { Arguments::default().workspace_output() } else { Arguments::default().output(plan, node) };
    let arguments = arguments.value(node.inputs[left]).value(node.inputs[right]).words([rows, columns, depth]);
    let arguments =
        arguments.divisor(gathered / groups).words([gathered, left_stride, result_stride, result_group_stride]);
    let arguments = arguments.divisor(columns.div_ceil(tile.columns)).divisor(rows.div_ceil(tile.rows)).divisor(parts);
    let arguments = arguments.words([part_depth, plan.tensor(node.outputs[0]).count()]);
    let arguments = geometry.axes.iter().fold(arguments, |arguments, axis| arguments.side(pass, axis));
    let items = product.tiles(&tile) * parts * tile.group();
    let mut launch =
        Launch::new(file_named!("implicit_gemm.cl"), "implicit_gemm", tile.group(), width, items, arguments)
            .defining([("PASS", pass as usize), ("UNROLLS_DEPTH", hardware.is_gpu.into()), ("SLICES", tile.slices)])
            .defining([("TILE_ROWS", tile.rows), ("TILE_COLUMNS", tile.columns)])
            .defining([("ITEM_ROWS", tile.item_rows), ("ITEM_COLUMNS", tile.item_columns)]);
    launch.source.registers = Some(if width == 1 { (tile.registers * 3 / 2).min(255) } else { tile.registers });
    launch.products = launch.groups * tile.rows * tile.columns * part_depth;
    Some([launch].into_iter().chain(fold_parts(plan, node, hardware, Reduction::Sum, 1, parts)).collect())
}
