//! The strips, phases and taps of `tiling.cuh`.

use ferrocaffe_engine::ir::{Axis, Convolution};
use itertools::{Itertools, iproduct};

use super::{MAX_BOX, MAX_PHASES, MAX_TAPS, ROW_BYTES, SWIZZLE_BYTES};
use crate::kernels::Params;

/// A window's rows and columns each have a bit in half a word.
const MAX_WINDOW: isize = 16;

/// The widths that are tried for a strip, besides the image's. With others, a warp's reads have bank conflicts.
const STRIP_WIDTHS: [usize; 5] = [8, 16, 24, 32, 64];

#[derive(Clone, Copy)]
pub(super) struct AxisTap {
    pub index: usize,
    pub phase: usize,
    /// From a pixel to the one that the tap reads, within their phases.
    pub distance: isize,
}

/// One axis of a convolution, as phases with a stride of 1.
#[derive(Clone)]
pub(super) struct PhasedAxis {
    /// Of one phase: the pixels that are read and that are written.
    input: usize,
    pixels: usize,
    output: usize,
    pub taps: Vec<AxisTap>,
}

impl PhasedAxis {
    pub fn new(axis: &Axis, is_dgrad: bool) -> Self {
        let Axis { input, output, kernel, stride, pad, dilation } = *axis;
        let tap = |index: usize| {
            let (reach, stride) = ((index * dilation) as isize - pad as isize, stride as isize);
            let distance = reach.div_euclid(stride);
            AxisTap {
                index,
                phase: reach.rem_euclid(stride) as usize,
                distance: if is_dgrad { -distance } else { distance },
            }
        };
        let taps = (0..kernel).map(tap).collect();
        match is_dgrad {
            true => Self { input: output, pixels: input.div_ceil(stride), output: input, taps },
            false => Self { input: input / stride, pixels: output, output, taps },
        }
    }

    /// The least distance of any tap.
    pub fn first(&self) -> isize {
        self.taps.iter().map(|tap| tap.distance).min().unwrap_or(0)
    }

    /// From that to the greatest.
    pub fn reach(&self) -> usize {
        self.taps.iter().map(|tap| tap.distance - self.first()).max().unwrap_or(0) as usize
    }

    pub fn phases(&self) -> Vec<usize> {
        self.taps.iter().map(|tap| tap.phase).sorted().dedup().collect()
    }
}

#[derive(Clone)]
pub(super) struct Tiling {
    pub is_pointwise: bool,
    batch: usize,
    rows: PhasedAxis,
    columns: PhasedAxis,
    pub input_step: usize,
    output_step: usize,
    /// The pixels of a tile.
    tile: usize,
    strip_width: usize,
}

impl Tiling {
    /// In the strips that suit tiles of so many pixels. `None` if the kernel cannot take the window.
    pub fn new(geometry: &Convolution, is_dgrad: bool, tile: usize) -> Option<Self> {
        let stride = geometry.axes[0].stride;
        let [rows, columns] = [0, 1].map(|axis| PhasedAxis::new(&geometry.axes[axis], is_dgrad));
        // The phases of stacked images must be stacked too, and a tall image of results must be no taller.
        let suits = (is_dgrad || geometry.axes.iter().all(|axis| axis.input.is_multiple_of(stride)))
            && rows.pixels <= rows.input
            && [&rows, &columns]
                .iter()
                .all(|axis| axis.phases().len() == stride && (axis.reach() as isize) < MAX_WINDOW);
        let [input_step, output_step] = if is_dgrad { [1, stride] } else { [stride, 1] };
        let is_pointwise = geometry.axes.iter().all(Axis::is_pointwise);
        let whole = columns.pixels;
        let tiling = Self {
            is_pointwise,
            batch: geometry.batch,
            rows,
            columns,
            input_step,
            output_step,
            tile,
            strip_width: whole,
        };
        let narrower = STRIP_WIDTHS.into_iter().filter(|&width| width < whole && !is_pointwise);
        // A pixel's arithmetic costs about as much as loading three rows.
        let cost = |tiling: &Self| tiling.tiles() * (3 * tile + tiling.patch_rows());
        let choices = [whole].into_iter().chain(narrower).map(|strip_width| Self { strip_width, ..tiling.clone() });
        choices
            .filter(|tiling| suits && tiling.patch().iter().all(|size| size * input_step <= MAX_BOX))
            .min_by_key(cost)
    }

    fn strips(&self) -> usize {
        self.columns.pixels.div_ceil(self.strip_width)
    }

    fn tall_rows(&self) -> usize {
        self.batch * self.rows.input * if self.is_pointwise { self.columns.input } else { 1 }
    }

    pub fn tiles(&self) -> usize {
        match self.is_pointwise {
            true => self.tall_rows().div_ceil(self.tile),
            false => self.strips() * (self.tall_rows() * self.strip_width).div_ceil(self.tile),
        }
    }

    /// The width and the height of a patch. A strip that is the whole image needs no halo beside it.
    pub fn patch(&self) -> [usize; 2] {
        if self.is_pointwise {
            return [self.tile, 1];
        }
        let width = self.strip_width;
        let latest_start = (0..width).map(|tile| tile * self.tile % width).max().unwrap_or(0);
        let height = (latest_start + self.tile).div_ceil(width) + self.rows.reach();
        [if self.strips() == 1 { self.columns.input } else { width + self.columns.reach() }, height]
    }

    /// The same of the tall image, in its own pixels.
    pub fn image(&self) -> [usize; 2] {
        let sizes = if self.is_pointwise { [self.tall_rows(), 1] } else { [self.columns.input, self.tall_rows()] };
        sizes.map(|size| size * self.input_step)
    }

    pub fn patch_rows(&self) -> usize {
        self.patch().iter().product()
    }

    pub fn patch_bytes(&self) -> usize {
        (self.patch_rows() * ROW_BYTES).next_multiple_of(SWIZZLE_BYTES)
    }

    pub fn phases(&self) -> usize {
        self.input_step.max(self.output_step).pow(2)
    }

    /// The tiles of results for each tile of pixels.
    pub fn output_phases(&self) -> usize {
        self.output_step.pow(2)
    }

    /// Whether each pixel of the input is in the patch of the tile that has its place, so that that can store it.
    pub fn covers_input(&self) -> bool {
        let has_own = |axis: &PhasedAxis| axis.first() <= 0 && axis.first() + axis.reach() as isize >= 0;
        has_own(&self.rows) && has_own(&self.columns) && self.strips() * self.strip_width >= self.columns.input
    }
}

impl Params {
    /// Adds the `Tiling` of `tiling.cuh`.
    pub(super) fn tiling(self, tiling: &Tiling) -> Self {
        let Tiling { rows, columns, .. } = tiling;
        let (width, top, left) = (tiling.patch()[0], rows.first(), columns.first());
        let patch_left = if tiling.strips() == 1 { 0 } else { left };
        let (mut phases, mut taps) = (Vec::new(), Vec::new());
        for (down, across) in iproduct!(rows.phases(), columns.phases()) {
            let first_tap = taps.len();
            let own = iproduct!(&rows.taps, &columns.taps)
                .filter(|(row, column)| (row.phase, column.phase) == (down, across));
            taps.extend(own.map(|(row, column)| {
                let distance = (row.distance - top) * width as isize + column.distance - patch_left;
                let bits = 1 << (row.distance - top) | 1 << (MAX_WINDOW + column.distance - left);
                [(distance * 16) as usize, bits, row.index * columns.taps.len() + column.index]
            }));
            phases.push([first_tap, taps.len(), down, across]);
        }
        let params = self.words([tiling.tall_rows(), tiling.tiles(), phases.len()]);
        let params = [tiling.strips(), tiling.strip_width, rows.input].into_iter().fold(params, Self::divisor);
        let params = params.words([columns.input, top as usize, left as usize, patch_left as usize]).divisor(width);
        let params =
            params.words([tiling.patch_rows(), tiling.input_step, tiling.output_step, rows.output, columns.output]);
        phases.resize(MAX_PHASES, [0; 4]);
        taps.resize(MAX_TAPS, [0; 3]);
        params.words(phases.concat()).words(taps.concat())
    }
}
