//! The gradient of a filter in bf16. The depth is the pixels, and a word holds the same pixel of two images.
//!
//! A task copies some rows at a time: the image as panels of its channels, padded and sorted into a plane for each
//! remainder by the strides, so that a tap is an offset; and the output's gradient transposed, with zeros to match.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{Axis, Convolution};

use super::microkernels::{Ahead, Block, MAX_ROWS, MAX_WIDTH, Microkernel, TILE};
use crate::conv::Geometry;
use crate::epilogue::Epilogue;
use crate::kernel::{Call, Kernel, LINE, Ptr, Scratch, Site, pieces, tasks_for};
use crate::simd::{self, Vector};
use crate::threads::share;
use crate::transpose::{Matrix, transpose};

/// The words of the depth that are copied at once, unless one row has more.
const DEPTH: usize = 256;

/// The most filters and channels of a task, and the most sums.
const FILTERS: usize = 128;
const CHANNELS: usize = 256;
const TOTALS: usize = 96 << 10;

pub fn compile<V: Vector>(site: Site<'_>, geometry: &Convolution) -> Option<Box<dyn Kernel>> {
    let [rows, columns]: [Axis; 2] = geometry.axes[..].try_into().ok()?;
    let (microkernel, groups, taps) = (Microkernel::for_bf16(site), geometry.groups, geometry.taps());
    let (channels, filters) = (geometry.channels / groups, geometry.filters / groups);
    let [halo, margin] = [rows, columns].map(|axis| (axis.kernel - 1) * axis.dilation / axis.stride);
    let remainder = |tap: usize| {
        [(rows, tap / columns.kernel), (columns, tap % columns.kernel)]
            .map(|(axis, tap)| tap * axis.dilation % axis.stride)
    };
    let mut planes: Vec<[usize; 2]> = (0..taps).map(remainder).collect();
    planes.sort_unstable();
    planes.dedup();
    let width = columns.output + margin;
    let height = (DEPTH / width).max(2 * halo + 1);
    let depth = (height * width).next_multiple_of(TILE);
    let plane = depth + halo * width + margin;
    let offset = |tap: usize| {
        let [y, x] = [(rows, tap / columns.kernel), (columns, tap % columns.kernel)]
            .map(|(axis, tap)| tap * axis.dilation / axis.stride);
        planes.partition_point(|&other| other < remainder(tap)) * plane + y * width + x
    };
    let offsets = (0..taps).map(offset).collect();
    let own_filters = filters.min(FILTERS).next_multiple_of(MAX_ROWS);
    let own_channels =
        (TOTALS / own_filters / taps).clamp(1, CHANNELS.min(channels)).next_multiple_of(microkernel.width);
    let blocks = [filters.div_ceil(own_filters), channels.div_ceil(own_channels)];
    let (pairs, tiles) = (geometry.batch.div_ceil(2), groups * blocks[0] * blocks[1]);
    let threads = tasks_for(geometry.products() / (2 * microkernel.rate), site.threads).min(site.threads);
    let splits = if tiles >= 4 * threads || tiles.is_multiple_of(threads) { 1 } else { threads.div_ceil(tiles).max(2) }
        .min(pairs * rows.output);
    let batch = geometry.batch;
    Some(Box::new(Wgrad::<V> {
        microkernel,
        sizes: Geometry { batch, groups, channels, filters, rows, columns },
        copy: Copies { planes, offsets, halo, width, height, depth, plane },
        own: [own_filters, own_channels],
        blocks,
        splits,
        vector: PhantomData,
    }))
}

/// The shape of the copies, in words.
struct Copies {
    planes: Vec<[usize; 2]>,
    /// Each tap's, from the first plane.
    offsets: Vec<usize>,
    /// The rows beneath an image's last row of outputs.
    halo: usize,
    width: usize,
    height: usize,
    depth: usize,
    plane: usize,
}

struct Wgrad<V> {
    microkernel: Microkernel,
    sizes: Geometry,
    copy: Copies,
    /// The filters and the channels of a task, and the number of such blocks.
    own: [usize; 2],
    blocks: [usize; 2],
    /// So many tasks share the rows. Each has totals of its own, by filter, tap and channel.
    splits: usize,
    vector: PhantomData<V>,
}

/// A task's filters and channels, counted through the groups, and its scratch.
struct Task {
    filters: Range<usize>,
    channels: Range<usize>,
    sums: Ptr,
    gradient: Ptr,
    transposed: Ptr,
    image: Ptr,
}

impl<V: Vector> Kernel for Wgrad<V> {
    fn scratch(&self) -> Scratch {
        let image = (self.copy.planes.len() * self.copy.plane).saturating_mul(self.own[1]);
        Scratch {
            shared: self.splits * self.count(),
            per_thread: MAX_ROWS * MAX_WIDTH + LINE + 2 * self.gradient_words() + image,
        }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Geometry { groups, channels, filters, .. } = self.sizes;
        call.parallel_for::<V>(
            self.splits * groups * self.blocks[0] * self.blocks[1],
            #[inline(always)]
            // SAFETY: by the caller; tasks differ in their totals.
            |task, scratch| unsafe { self.task(call, task, scratch) },
        );
        let (taps, count) = (self.copy.offsets.len(), self.count());
        call.parallel_ranges::<V>(
            groups * filters,
            channels * taps * (1 + self.splits) / 4,
            #[inline(always)]
            |part, _| {
                for filter in part {
                    let (totals, epilogue) =
                        (call.shared + filter * taps * channels, call.epilogue.at(filter * taps * channels));
                    // SAFETY: all totals are complete, and the filter is the task's own.
                    unsafe {
                        for split in 1..self.splits {
                            accumulate::<V>(totals + split * count, totals, taps * channels, false);
                        }
                        match taps {
                            1 => epilogue.store_run::<V>(0, Some(totals), channels),
                            _ => transpose::<V>(
                                Matrix { start: totals, stride: channels },
                                0..taps,
                                0..channels,
                                &epilogue,
                                taps,
                            ),
                        }
                    }
                }
            },
        );
        Ok(())
    }
}

impl<V: Vector> Wgrad<V> {
    fn count(&self) -> usize {
        self.sizes.groups * self.sizes.filters * self.sizes.channels * self.copy.offsets.len()
    }

    /// The odd line spreads the rows of a tile over the cache.
    fn pitch(&self) -> usize {
        self.copy.depth | LINE
    }

    fn gradient_words(&self) -> usize {
        self.pitch() * self.own[0]
    }

    #[inline(always)]
    unsafe fn task(&self, call: &Call<'_>, index: usize, scratch: Ptr) {
        let (Geometry { batch, groups, channels, filters, rows, .. }, Copies { halo, width, height, .. }) =
            (self.sizes, &self.copy);
        let (block, index) = (
            [index / self.blocks[1] % self.blocks[0], index % self.blocks[1]],
            index / (self.blocks[0] * self.blocks[1]),
        );
        let (group, split) = (index % groups, index / groups);
        let own = |axis: usize, size: usize| {
            group * size + block[axis] * self.own[axis]..group * size + size.min((block[axis] + 1) * self.own[axis])
        };
        let gradient = scratch + MAX_ROWS * MAX_WIDTH + LINE;
        let (transposed, image) = (gradient + self.gradient_words(), gradient + 2 * self.gradient_words());
        let task =
            Task { filters: own(0, filters), channels: own(1, channels), sums: scratch, gradient, transposed, image };
        let totals = call.shared + split * self.count();
        let (mut rest, mut is_first) = (share(batch.div_ceil(2) * rows.output, self.splits, split), true);
        let _tiles = self.microkernel.start(TILE);
        while !rest.is_empty() {
            // The rows of the copies that are used, without the last halo.
            let mut used = 0;
            // SAFETY: by the caller; the copies have `height` rows and a halo.
            unsafe {
                while !rest.is_empty() && used + if used > 0 { *halo } else { 0 } < *height {
                    let (start, y) = (if used > 0 { used + halo } else { 0 }, rest.start % rows.output);
                    let count = rest.len().min(rows.output - y).min(height - start);
                    simd::fill::<V>(gradient + used * width * self.own[0], (start - used) * width * self.own[0], 0.0);
                    self.copy_rows(call, &task, rest.start / rows.output, y..y + count, start);
                    (used, rest.start) = (start + count, rest.start + count);
                }
                self.multiply(&task, used, totals, is_first);
            }
            is_first = false;
        }
    }

    /// Copies what some output rows of a pair of images need, from this row of the copies on.
    #[inline(always)]
    unsafe fn copy_rows(&self, call: &Call<'_>, task: &Task, pair: usize, own: Range<usize>, start: usize) {
        let (Geometry { batch, groups, channels, filters, rows, columns }, Copies { halo, width, plane, .. }) =
            (self.sizes, &self.copy);
        let (has_second, panel_width) = (2 * pair + 1 < batch, self.microkernel.width);
        let (outputs, inputs) =
            (rows.output * columns.output * groups * filters, rows.input * columns.input * groups * channels);
        // SAFETY: by the caller; only pixels of the images are read.
        unsafe {
            for (row, y) in own.clone().enumerate() {
                for x in 0..*width {
                    let at = 2 * pair * outputs + (y * columns.output + x) * groups * filters + task.filters.start;
                    let count = if x < columns.output { task.filters.len() } else { 0 };
                    let to = task.gradient + ((start + row) * width + x) * self.own[0];
                    interleave::<V>(
                        call.inputs[1].add_bytes(2 * at),
                        has_second.then_some(outputs),
                        count,
                        to,
                        self.own[0],
                    );
                }
            }
            for (index, &[down, across]) in self.copy.planes.iter().enumerate() {
                for (row, position) in (own.start..own.end + halo).enumerate() {
                    let y = (position * rows.stride + down).wrapping_sub(rows.pad);
                    for column in 0..*width {
                        let x = (column * columns.stride + across).wrapping_sub(columns.pad);
                        let is_inside = y < rows.input && x < columns.input;
                        let at =
                            2 * pair * inputs + if is_inside { (y * columns.input + x) * groups * channels } else { 0 };
                        let mut to = task.image + (index * plane + (start + row) * width + column) * panel_width;
                        for some in pieces(task.channels.clone(), panel_width) {
                            let (from, count) = (
                                call.inputs[0].add_bytes(2 * (at + some.start)),
                                if is_inside { some.len() } else { 0 },
                            );
                            interleave::<V>(from, has_second.then_some(inputs), count, to, panel_width);
                            to = to + self.copy.planes.len() * plane * panel_width;
                        }
                    }
                }
            }
        }
    }

    /// Adds the products of so many rows of the copies to the totals.
    #[inline(always)]
    unsafe fn multiply(&self, task: &Task, used: usize, totals: Ptr, is_first: bool) {
        let (Copies { planes, offsets, halo, width, plane, .. }, microkernel) = (&self.copy, &self.microkernel);
        let (filled, words, pitch) = (used * width, (used * width).next_multiple_of(TILE), self.pitch());
        let (channels, first_channel) = (self.sizes.channels, task.channels.start % self.sizes.channels);
        let panel_words = planes.len() * plane * microkernel.width;
        let rows: [usize; MAX_ROWS] = std::array::from_fn(|row| 4 * row * pitch);
        // SAFETY: by the caller. All that the products read is written first, since zero times NaN is NaN.
        unsafe {
            simd::fill::<V>(task.gradient + filled * self.own[0], (words - filled) * self.own[0], 0.0);
            let gradient = Matrix { start: task.gradient, stride: self.own[0] };
            transpose::<V>(gradient, 0..words, 0..self.own[0], &Epilogue::plain(task.transposed), pitch);
            for (panel, some) in pieces(0..task.channels.len(), microkernel.width).enumerate() {
                let image = task.image + panel * panel_words;
                let (end, unwritten) = (filled + halo * width, words - filled + width - self.sizes.columns.output);
                for index in 0..planes.len() {
                    simd::fill::<V>(
                        image + (index * plane + end) * microkernel.width,
                        unwritten * microkernel.width,
                        0.0,
                    );
                }
                for filters in pieces(0..task.filters.len(), microkernel.rows) {
                    for (tap, offset) in offsets.iter().enumerate() {
                        let block = Block {
                            image: task.transposed + filters.start * pitch,
                            rows: &rows[..filters.len()],
                            pitch: 4 * pitch,
                            runs: &[0],
                            words,
                            step: TILE,
                            panel: image + offset * microkernel.width,
                            width: microkernel.width,
                            ahead: Ahead::NOTHING,
                            sums: task.sums,
                        };
                        (microkernel.multiply)(&block, &mut || {});
                        for (row, filter) in filters.clone().enumerate() {
                            let at = ((task.filters.start + filter) * offsets.len() + tap) * channels
                                + first_channel
                                + some.start;
                            accumulate::<V>(task.sums + row * microkernel.width, totals + at, some.len(), is_first);
                        }
                    }
                }
            }
        }
    }
}

/// Writes `room` words: `count` from bf16 elements and those `second` elements further on, if any, and then zeros.
#[inline(always)]
unsafe fn interleave<V: Vector>(from: Ptr, second: Option<usize>, count: usize, to: Ptr, room: usize) {
    let from = from.0.cast::<u16>();
    for at in (0..room).step_by(V::LANES) {
        let mut words = V::zero();
        // SAFETY: by the caller.
        unsafe {
            if at < count {
                words = V::load_bf16(from.add(at), count - at).shift_down();
                if let Some(second) = second {
                    words = words | V::load_bf16(from.add(second + at), count - at);
                }
            }
            words.store_up_to(to + at, room - at);
        }
    }
}

/// Adds numbers to totals, or starts those.
#[inline(always)]
unsafe fn accumulate<V: Vector>(from: Ptr, totals: Ptr, count: usize, is_first: bool) {
    for at in (0..count).step_by(V::LANES) {
        // SAFETY: by the caller.
        unsafe {
            let earlier = if is_first { V::zero() } else { V::load_up_to(totals + at, count - at) };
            (earlier + V::load_up_to(from + at, count - at)).store_up_to(totals + at, count - at);
        }
    }
}
