//! How a narrow product is partitioned into tasks.

use std::ops::Range;

use super::geometry::Product;
use super::microkernels::Microkernel;
use super::packing::Panels;
use crate::kernel::tasks_for;
use crate::threads::share;

/// What comes from the shared cache in one cycle.
const BYTES_PER_CYCLE: usize = 8;

/// A filter up to this size stays in a core's cache while the pixels pass by. A larger one passes by the pixels.
pub const CACHED_FILTER: usize = 192 << 10;

/// The source of one band, in either case.
const BAND_BESIDE_FILTER: usize = 96 << 10;
const BAND_ALONE: usize = 256 << 10;

/// A thread with many pixels gets several bands, so that another can help it.
const AMPLE_PIXELS: usize = 768;
const MAX_PIXELS: usize = 4096;

/// Threads form a grid, in which each has a share of the rows and one of the panels. It takes its rows in bands.
pub struct Partition {
    row_shares: usize,
    panel_shares: usize,
    bands: usize,
    panels: usize,
    /// Rows are shared out in so many units of this size.
    units: usize,
    unit: usize,
    rows: usize,
}

impl Partition {
    pub fn new(product: &Product, panels: &Panels, microkernel: &Microkernel, threads: usize) -> Self {
        let (rows, width, count) = (product.rows(), product.across.positions(), panels.groups * panels.count);
        let unit = if product.is_pointwise { microkernel.rows / 2 } else { 1 };
        let (units, halo) = (rows.div_ceil(unit), product.down.reach() / product.down.stride);
        let channels = product.groups * product.sources;
        let row_bytes = product.down.stride * product.across.sources * channels * microkernel.word.element_bytes();
        let pixel_cycles =
            panels.words() / microkernel.rate + product.phases() * product.groups * product.columns / 4 + 1;
        let cycles = (rows * width).saturating_mul(pixel_cycles).saturating_add(4 * panels.words() / BYTES_PER_CYCLE);
        let threads = tasks_for(cycles, threads).min(threads);
        let cost = |panel_shares: usize| {
            let own_rows = (units.div_ceil(threads / panel_shares) * unit).min(rows);
            let part = count.div_ceil(panel_shares) as f64 / count as f64;
            let pixels = (own_rows * width).next_multiple_of(microkernel.rows / 2) as f64;
            let source = ((own_rows + halo) * row_bytes) as f64 * part.max(1.0 / panels.groups as f64);
            // Neighbouring steps share out rows, so the images of a share of panels come from other cores and go there.
            let result = part
                * pixels
                * (product.phases() * product.groups * product.columns * microkernel.word.element_bytes()) as f64;
            let remote = (source + result) * (1.0 - 1.0 / panel_shares as f64);
            part * pixels * pixel_cycles as f64
                + (part * (4 * panels.words()) as f64 + source + remote) / BYTES_PER_CYCLE as f64
        };
        let panel_shares = (1..=threads.min(count)).min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(1);
        let row_shares = (threads / panel_shares).min(units);
        let own_rows = units.div_ceil(row_shares) * unit;
        let is_cached = 4 * panels.words() / panel_shares.max(panels.groups) <= CACHED_FILTER;
        let band_bytes = if is_cached { BAND_BESIDE_FILTER } else { BAND_ALONE };
        let band_rows =
            (band_bytes / row_bytes).min(MAX_PIXELS / width).max(2 * halo).max(microkernel.rows.div_ceil(width));
        let helped = if threads > 1 { (own_rows * width / AMPLE_PIXELS).min(4) } else { 1 };
        let bands = own_rows.div_ceil(band_rows).max(helped).min(units / row_shares);
        Self { row_shares, panel_shares, bands, panels: count, units, unit, rows }
    }

    pub fn tasks(&self) -> usize {
        self.row_shares * self.panel_shares * self.bands
    }

    pub fn most_rows(&self) -> usize {
        (self.units.div_ceil(self.row_shares * self.bands) * self.unit).min(self.rows)
    }

    /// A task's rows and panels.
    #[inline(always)]
    pub fn locate(&self, task: usize) -> [Range<usize>; 2] {
        let (thread, band) = (task / self.bands, task % self.bands);
        let units = share(self.units, self.row_shares * self.bands, thread / self.panel_shares * self.bands + band);
        [
            units.start * self.unit..self.rows.min(units.end * self.unit),
            share(self.panels, self.panel_shares, thread % self.panel_shares),
        ]
    }
}
