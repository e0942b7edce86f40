//! Launches of `implicit_gemm.cl`: its tiles, the ways to split the depth, and a model of their times.

use ferrocaffe_engine::ir::{Axis, Convolution, MatMul, Node, Op, Reduction};
use ferrocaffe_engine::plan::Plan;
use itertools::Itertools;

use super::formulas::fold_parts;
use super::{Arguments, Hardware, Launch, file_named, width_for};

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Tile {
    rows: usize,
    columns: usize,
    depth: usize,
    item_rows: usize,
    item_columns: usize,
    slices: usize,
    /// The limit on a work-item's registers.
    registers: usize,
}

const fn tile(
    [rows, columns, depth]: [usize; 3],
    [item_rows, item_columns]: [usize; 2],
    slices: usize,
    registers: usize,
) -> Tile {
    Tile { rows, columns, depth, item_rows, item_columns, slices, registers }
}

pub(crate) const TILES: [Tile; 14] = [
    tile([32, 32, 16], [4, 4], 1, 96),
    tile([32, 32, 64], [4, 4], 4, 80),
    tile([64, 64, 16], [4, 4], 1, 64),
    tile([64, 64, 16], [8, 4], 1, 96),
    tile([64, 64, 8], [8, 8], 1, 144),
    tile([128, 32, 16], [8, 4], 1, 128),
    tile([32, 128, 16], [4, 8], 1, 128),
    tile([128, 64, 16], [8, 8], 1, 168),
    tile([64, 128, 16], [8, 8], 1, 168),
    tile([128, 128, 8], [8, 8], 1, 128),
    tile([128, 128, 16], [8, 8], 1, 128),
    tile([128, 128, 8], [16, 8], 1, 255),
    tile([128, 64, 8], [8, 8], 1, 128),
    tile([64, 128, 8], [8, 8], 1, 128),
];

impl Tile {
    fn group(&self) -> usize {
        self.rows / self.item_rows * (self.columns / self.item_columns) * self.slices
    }

    fn local_bytes(&self) -> usize {
        2 * self.depth * (self.rows + 4 + self.columns + 4) * size_of::<f32>()
    }
}

/// A split aims at so many work-groups for each compute unit. The first is no split.
const SPLITS: [usize; 10] = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24];

/// The index of a variant's tile.
pub(crate) fn tile_of(variant: usize) -> usize {
    variant / SPLITS.len()
}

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

    /// How a variant takes the product, if the device allows it.
    fn tiling(&self, hardware: &Hardware, variant: usize) -> Option<Tiling> {
        let tile = *TILES.get(variant / SPLITS.len())?;
        let wanted = SPLITS[variant % SPLITS.len()] * hardware.compute_units / self.tiles(&tile);
        let room = hardware.workspace_bytes / (self.count() * size_of::<f32>());
        let parts = wanted.max(self.depth.div_ceil(MAX_PART_DEPTH)).min(room).max(1);
        let part_depth = self.depth.div_ceil(parts).next_multiple_of(tile.depth);
        let fits = tile.group() <= hardware.group && tile.local_bytes() <= hardware.local_bytes;
        fits.then(|| Tiling { tile, parts: self.depth.div_ceil(part_depth), part_depth })
    }

    /// A rough time, in cycles of a compute unit with 128 multipliers and 65,536 registers.
    fn cycles(&self, hardware: &Hardware, tiling: &Tiling) -> f64 {
        const LOAD_LATENCY: f64 = 500.0;
        const LAUNCH: f64 = 5000.0;
        const FLOATS_PER_CYCLE: f64 = 4.0;
        let Tiling { tile, parts, part_depth } = *tiling;
        let groups = (self.tiles(&tile) * parts).div_ceil(hardware.compute_units);
        let resident = (65_536 / (tile.registers * tile.group())).min(groups);
        // Each multiply-add takes an instruction, as does each quad from local memory, and some for each from global.
        let (area, sums) = ((tile.rows * tile.columns) as f64, (tile.item_rows * tile.item_columns) as f64);
        let local_loads = (tile.item_rows + tile.item_columns) as f64 / sums * 1.2;
        let instructions = area * (1.0 + local_loads) + 6.0 * (tile.rows + tile.columns) as f64;
        let turn = instructions * tile.depth as f64 / 128.0;
        let busy = (resident * tile.group()) as f64 / 128.0;
        let wave = (turn * resident as f64 * (1.0 + 0.4 / busy))
            .max(LOAD_LATENCY + turn / (tile.group() as f64 / 128.0).min(1.0));
        let waves = groups as f64 / resident as f64;
        let waves = (waves + waves.ceil()) / 2.0;
        let folding = (self.count() * parts) as f64 / (FLOATS_PER_CYCLE * hardware.compute_units as f64);
        waves * (wave * (part_depth / tile.depth) as f64 + 3.0 * LOAD_LATENCY)
            + groups as f64 * area / FLOATS_PER_CYCLE / 2.0
            + if parts > 1 { LAUNCH + folding } else { 0.0 }
    }
}

#[derive(Clone, Copy)]
struct Tiling {
    tile: Tile,
    parts: usize,
    part_depth: usize,
}

pub(crate) fn describe(_: &Plan, node: &Node, hardware: &Hardware, variant: usize) -> String {
    let Some(p) = Product::of(&node.op) else { return String::new() };
    let Some(t) = p.tiling(hardware, variant) else { return String::new() };
    format!(
        "@ {} {} {} {} {} {} {} {} {:.0} @",
        p.pass as usize,
        p.rows,
        p.columns,
        p.depth,
        p.geometry.groups * p.phases,
        variant / SPLITS.len(),
        t.parts,
        t.part_depth,
        p.cycles(hardware, &t)
    )
}

/// The distinct variants that can run a step, the fastest by the model first.
pub(crate) fn variants(_: &Plan, node: &Node, hardware: &Hardware) -> Vec<usize> {
    let Some(product) = Product::of(&node.op) else { return Vec::new() };
    let tilings =
        (0..TILES.len() * SPLITS.len()).filter_map(|variant| Some((variant, product.tiling(hardware, variant)?)));
    let distinct = tilings.dedup_by(|a, b| (a.0 / SPLITS.len(), a.1.parts) == (b.0 / SPLITS.len(), b.1.parts));
    // A CPU's driver compiles the first tile soonest, and gains nothing from others.
    let is_spurned = |variant| !hardware.is_gpu && tile_of(variant) > 0;
    let ranked = distinct
        .sorted_by_cached_key(|(variant, tiling)| (is_spurned(*variant), product.cycles(hardware, tiling) as u64));
    // TEMP: at most two splits of each tile first.
    let mut seen = [0; TILES.len()];
    let (first, rest): (Vec<usize>, Vec<usize>) = ranked.map(|(variant, _)| variant).partition(|v| {
        seen[v / SPLITS.len()] += 1;
        seen[v / SPLITS.len()] <= 3
    });
    [first, rest].concat()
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
    let Tiling { tile, parts, part_depth } = product.tiling(hardware, variant)?;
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
            .defining([("TILE_ROWS", tile.rows), ("TILE_COLUMNS", tile.columns), ("TILE_DEPTH", tile.depth)])
            .defining([("ITEM_ROWS", tile.item_rows), ("ITEM_COLUMNS", tile.item_columns)]);
    launch.source.registers = Some(if width == 1 { (tile.registers * 3 / 2).min(255) } else { tile.registers });
    launch.products = launch.groups * tile.rows * tile.columns * part_depth;
    Some([launch].into_iter().chain(fold_parts(plan, node, hardware, Reduction::Sum, 1, parts)).collect())
}
