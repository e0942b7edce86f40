//! Winograd's F(2x2, 3x3) for int8 on processors that multiply codes as `i16` anyway. The transformed codes fit those,
//! and the filter's transform is doubled along each axis to stay whole. So the sums are exactly four times direct
//! convolution's, with four ninths of its products.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{Axis, DType};

use super::microkernels::{Ahead, Block, MAX_ROWS, MAX_WIDTH, Microkernel, Word};
use super::packing::weight_scale;
use super::requantize::{NO_PIXEL, Requantizer, Scaling, Sums};
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, Scratch, Site, pieces, tasks_for};
use crate::simd::{InstructionSet, Vector};
use crate::threads::share;

const POINTS: usize = 16;

/// The channels that are transformed together.
const CHUNK: usize = 16;

/// Beyond it, four times a sum may overflow.
const MAX_CHANNELS: usize = i32::MAX as usize / (4 * 9 * 255 * 127);

/// With fewer pixels, the larger filter costs more memory than the time is worth.
const MIN_PIXELS: usize = 100;

/// The most tiles of a task, and those of one of the microkernel's own tiles.
const MAX_TILES: usize = 30;
const UNIT: usize = 6;

pub fn compile<V: Vector>(site: Site<'_>) -> Option<Box<dyn Kernel>> {
    let (geometry, microkernel) = (site.node.op.convolution()?, Microkernel::for_int8(site));
    let [rows, columns]: [Axis; 2] = geometry.axes[..].try_into().ok()?;
    let (channels, filters) = (geometry.channels, geometry.filters);
    // NEON's microkernel has 16-bit products, and narrower vectors.
    let suits = matches!(site.input(0).dtype, DType::Quantized(_))
        && microkernel.word == Word::Shorts
        && matches!(site.instructions, InstructionSet::Avx2 | InstructionSet::Avx512)
        && [rows, columns].iter().all(|axis| (axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) && axis.output > 1)
        && (geometry.groups == 1 && channels.is_multiple_of(CHUNK) && channels <= MAX_CHANNELS && filters >= CHUNK)
        && geometry.batch * rows.output * columns.output >= MIN_PIXELS;
    if !suits {
        return None;
    }
    let tiles = geometry.batch * rows.output.div_ceil(2) * columns.output.div_ceil(2);
    let threads = tasks_for(geometry.products() / (4 * microkernel.rate), site.threads).min(site.threads);
    let unit = if tiles >= 8 * MAX_TILES { UNIT } else { 1 };
    let (blocks, panels) = (tiles.div_ceil(MAX_TILES), filters.div_ceil(microkernel.width));
    let (blocks, shares) = match tiles >= 2 * UNIT * threads {
        true => (blocks.next_multiple_of(threads), 1),
        false => (blocks, (threads / blocks).clamp(1, panels)),
    };
    let requantizer = Requantizer::new(site);
    Some(Box::new(Winograd::<V> {
        microkernel,
        requantizer,
        channels,
        filters,
        rows,
        columns,
        tiles,
        unit,
        blocks,
        shares,
        vector: PhantomData,
    }))
}

/// Its packed filter has each panel's points, then each filter's scale, then as many zeros.
struct Winograd<V> {
    microkernel: Microkernel,
    requantizer: Requantizer,
    channels: usize,
    filters: usize,
    rows: Axis,
    columns: Axis,
    tiles: usize,
    /// Tiles are shared out in units of this size among so many blocks, and a block's panels among so many tasks.
    unit: usize,
    blocks: usize,
    shares: usize,
    vector: PhantomData<V>,
}

/// A thread's scratch has the sums of each point, those of four pixels for each tile, the scaling, a pixel of padding,
/// and the transformed tiles. The odd lines spread the points over the cache.
const POINT_SUMS: usize = MAX_ROWS * MAX_WIDTH + LINE;
const PIXEL_SUMS: usize = POINTS * POINT_SUMS;
const SCALING: usize = PIXEL_SUMS + 4 * POINT_SUMS;
const PADDING: usize = SCALING + 2 * MAX_WIDTH;
const TILES: usize = PADDING + MAX_CHANNELS.next_multiple_of(4 * LINE) / 4;

impl<V: Vector> Kernel for Winograd<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: TILES + POINTS * self.point_words() }
    }

    fn packing(&self) -> Option<Packing> {
        Some(Packing::new(
            ("points of codes", self.microkernel.width),
            self.panel_start(self.padded()) + 2 * self.filters,
        ))
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        let (channels, widest, scales) = (self.channels, self.microkernel.width, to + self.panel_start(self.padded()));
        call.parallel_ranges::<V>(
            self.filters.div_ceil(widest),
            50 * channels * widest,
            #[inline(always)]
            |panels, _| {
                for first in panels.map(|panel| panel * widest) {
                    let width = widest.min(self.padded() - first);
                    // SAFETY: by the caller; the panel and its scales are the task's own.
                    unsafe {
                        let panel = std::slice::from_raw_parts_mut(
                            (to + self.panel_start(first)).0.cast(),
                            POINTS * channels * width,
                        );
                        panel.fill(0);
                        for filter in first..self.filters.min(first + width) {
                            let weights =
                                std::slice::from_raw_parts((call.inputs[1] + filter * channels * 9).0, channels * 9);
                            (scales + filter)
                                .write(transform_filter(weights, &mut panel[2 * (filter - first)..], width) / 4.0);
                            (scales + self.filters + filter).write(0.0);
                        }
                    }
                }
            },
        );
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let this = &*self;
        call.parallel_for::<V>(
            this.blocks * this.shares,
            #[inline(always)]
            // SAFETY: by the caller; tasks differ in their tiles or their channels.
            |task, scratch| unsafe { this.task(call, task, scratch) },
        );
        Ok(())
    }
}

impl<V: Vector> Winograd<V> {
    fn padded(&self) -> usize {
        self.filters.next_multiple_of(self.microkernel.lanes)
    }

    fn panel_start(&self, first_filter: usize) -> usize {
        first_filter * POINTS * self.channels / 2
    }

    fn point_words(&self) -> usize {
        MAX_TILES * self.channels / 2 + LINE
    }

    #[inline(always)]
    unsafe fn task(&self, call: &Call<'_>, task: usize, scratch: Ptr) {
        let Self { microkernel, channels, filters, unit, .. } = *self;
        let units = share(self.tiles.div_ceil(unit), self.blocks, task / self.shares);
        let tiles = units.start * unit..self.tiles.min(units.end * unit);
        let panels = share(filters.div_ceil(microkernel.width), self.shares, task % self.shares);
        let (rows, words): ([usize; MAX_TILES], _) = (std::array::from_fn(|tile| 2 * tile * channels), channels / 2);
        let scaling = Scaling { factors: scratch + SCALING, offsets: scratch + SCALING + MAX_WIDTH };
        let mut pixels = [NO_PIXEL; 4 * MAX_TILES];
        // SAFETY: by the caller; the scratch has its parts.
        unsafe {
            self.transform_tiles(call.inputs[0], tiles.clone(), &mut pixels, scratch);
            for own in
                pieces(panels.start * microkernel.width..filters.min(panels.end * microkernel.width), microkernel.width)
            {
                let width = own.len().next_multiple_of(microkernel.lanes);
                for point in 0..POINTS {
                    let panel = call.inputs[1] + self.panel_start(own.start) + point * words * width;
                    let block = Block {
                        image: scratch + TILES + point * self.point_words(),
                        rows: &rows[..tiles.len()],
                        pitch: 0,
                        runs: &[0],
                        words,
                        step: 1,
                        panel,
                        width,
                        ahead: Ahead { start: panel + 2 * words * width, bytes: 4 * words * width },
                        sums: scratch + point * (MAX_ROWS * width + LINE),
                    };
                    (microkernel.multiply)(&block, &mut || {});
                }
                transform_sums(scratch, tiles.len(), width, scratch + PIXEL_SUMS);
                let scales = call.inputs[1] + self.panel_start(self.padded()) + own.start;
                self.requantizer.prepare(&call.epilogue, own.clone(), scales, scales + filters, scaling);
                let (start, pixels, channel, count) =
                    (scratch + PIXEL_SUMS, &pixels[..4 * tiles.len()], own.start, own.len());
                let sums =
                    Sums { start, stride: width, are_integers: true, pixels, channel, count, scaling, ahead: 4 * LINE };
                self.requantizer.store::<V>(&call.epilogue, &sums);
            }
        }
    }

    /// It also lists each tile's four pixels of the output.
    #[inline(always)]
    unsafe fn transform_tiles(&self, image: Ptr, tiles: Range<usize>, pixels: &mut [usize], scratch: Ptr) {
        let Self { channels, filters, rows, columns, .. } = *self;
        let (zero, padding) = (self.requantizer.input.zero as u8, scratch + PADDING);
        let (down, across) = (rows.output.div_ceil(2), columns.output.div_ceil(2));
        // SAFETY: by the caller; only pixels of the image and the padding are read.
        unsafe {
            padding.0.cast::<u8>().write_bytes(zero, channels);
            for (index, tile) in tiles.enumerate() {
                let (item, top, left) = (tile / (down * across), tile / across % down * 2, tile % across * 2);
                let mut sources = [padding; POINTS];
                for (point, source) in sources.iter_mut().enumerate() {
                    if let (Some(y), Some(x)) = (rows.source(top, point / 4), columns.source(left, point % 4)) {
                        *source = image.add_bytes(((item * rows.input + y) * columns.input + x) * channels);
                    }
                }
                for (pixel, (y, x)) in
                    [(top, left), (top, left + 1), (top + 1, left), (top + 1, left + 1)].into_iter().enumerate()
                {
                    if y < rows.output && x < columns.output {
                        pixels[4 * index + pixel] = ((item * rows.output + y) * columns.output + x) * filters;
                    }
                }
                for first in (0..channels).step_by(CHUNK) {
                    transform_tile(
                        &sources,
                        first,
                        zero,
                        scratch + TILES + (index * channels + first) / 2,
                        self.point_words(),
                    );
                }
            }
        }
    }
}

#[inline(always)]
fn each<T: Copy + Default, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut lanes = [T::default(); N];
    for index in 0..N {
        lanes[index] = lane(index);
    }
    lanes
}

/// Writes one filter's column of a panel, and returns its scale.
#[inline(always)]
fn transform_filter(weights: &[f32], column: &mut [i16], width: usize) -> f32 {
    let scale = weight_scale(weights);
    let line = |[a, b, c]: [i16; 3]| [2 * a, a + b + c, a - b + c, 2 * c];
    let channels = weights.len() / 9;
    for (channel, taps) in weights.as_chunks::<9>().0.iter().enumerate() {
        let rows: [[i16; 4]; 3] = each(|y| line(each(|x| scale.quantize(taps[3 * y + x]).into())));
        for x in 0..4 {
            for (y, point) in line(each(|y| rows[y][x])).into_iter().enumerate() {
                column[((4 * y + x) * channels + channel / 2 * 2) * width + channel % 2] = point;
            }
        }
    }
    scale.scale
}

/// Transforms a chunk of channels from `first` on. The points are `stride` words apart.
#[inline(always)]
unsafe fn transform_tile(sources: &[Ptr; POINTS], first: usize, zero: u8, to: Ptr, stride: usize) {
    type Chunk = [i16; CHUNK];
    #[inline(always)]
    fn line([a, b, c, d]: [Chunk; 4]) -> [Chunk; 4] {
        [each(|i| a[i] - c[i]), each(|i| b[i] + c[i]), each(|i| c[i] - b[i]), each(|i| b[i] - d[i])]
    }
    let mut rows = [[[0; CHUNK]; 4]; 4];
    for y in 0..4 {
        for x in 0..4 {
            // SAFETY: by the caller.
            let codes = unsafe { sources[4 * y + x].add_bytes(first).0.cast::<[u8; CHUNK]>().read() };
            rows[y][x] = each(|i| i16::from(codes[i]) - i16::from(zero));
        }
        rows[y] = line(rows[y]);
    }
    for x in 0..4 {
        let column = line([rows[0][x], rows[1][x], rows[2][x], rows[3][x]]);
        for y in 0..4 {
            // SAFETY: by the caller.
            unsafe { (to + (4 * y + x) * stride).0.cast::<Chunk>().write(column[y]) };
        }
    }
}

/// From each point's sums to those of each tile's four pixels. A point's may wrap around, but a pixel's cannot.
#[inline(always)]
unsafe fn transform_sums(points: Ptr, tiles: usize, width: usize, to: Ptr) {
    let line = |[a, b, c, d]: [i32; 4]| [a.wrapping_add(b).wrapping_add(c), b.wrapping_sub(c).wrapping_sub(d)];
    let stride = MAX_ROWS * width + LINE;
    for tile in 0..tiles {
        for first in (0..width).step_by(8) {
            let mut pixels = [[0; 8]; 4];
            for lane in 0..8 {
                // SAFETY: by the caller.
                let sum = |point: usize| unsafe {
                    (points + point * stride + tile * width + first + lane).0.cast::<i32>().read()
                };
                let rows: [[i32; 2]; 4] = each(|y| line(each(|x| sum(4 * y + x))));
                for x in 0..2 {
                    [pixels[x][lane], pixels[2 + x][lane]] = line(each(|y| rows[y][x]));
                }
            }
            for pixel in 0..4 {
                // SAFETY: by the caller.
                unsafe { (to + (4 * tile + pixel) * width + first).0.cast::<[i32; 8]>().write(pixels[pixel]) };
            }
        }
    }
}
