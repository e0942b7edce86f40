//! Depthwise convolution in int8 or bf16. It has no depth for dot products, so rows are widened to f32, in which sums
//! of codes are exact. A few rows of a strip of channels stay in L1.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::Axis;

use super::format::{Conversion, Format, Storage};
use super::microkernels::MAX_WIDTH;
use super::packing::weight_scale;
use super::requantize::{Requantizer, Scaling, Sums};
use crate::kernel::{Call, Kernel, Packing, Ptr, Scratch, Site, pieces, tasks_for};
use crate::simd::{Vector, load_strip, store_strip, to_bf16, with_constant};
use crate::threads::share;

/// The most pixels of a row that are computed together, and the most in a tile.
const SPAN: usize = 28;
const MAX_TILE: usize = 7;

/// The most rows of a task. Its input then stays in the cache from one strip to the next.
const BAND: usize = 16;

pub fn suits(site: Site<'_>) -> bool {
    site.node
        .op
        .convolution()
        .is_some_and(|geometry| geometry.groups > 1 && [geometry.channels, geometry.filters] == [geometry.groups; 2])
}

pub fn compile<V: Vector>(site: Site<'_>) -> Option<Box<dyn Kernel>> {
    let geometry = site.node.op.convolution()?;
    let [rows, columns] = geometry.axes[..].try_into().ok()?;
    let (batch, channels) = (geometry.batch, geometry.channels);
    let cycles = geometry.products() / V::LANES;
    let wanted = tasks_for(cycles, site.threads).min(site.threads);
    // Threads share the rows of a large image, as in the steps around it, and the channels of a small one.
    let parts = if batch * rows.output >= 4 * wanted { wanted } else { 1 };
    let bands = ((batch * rows.output).div_ceil(BAND * parts) * parts).min(batch * rows.output);
    let blocks = wanted.div_ceil(bands).min(channels.div_ceil(MAX_WIDTH));
    let shape = Shape { batch, channels, rows, columns, bands, blocks, requantizer: Requantizer::new(site) };
    Some(Box::new(Depthwise::<V> { in_registers: in_registers(site, &shape), shape, vector: PhantomData }))
}

/// Computes some rows and channels, with a thread's scratch.
type Task = unsafe fn(&Shape, &Call<'_>, Range<usize>, Range<usize>, Ptr);

/// A faster kernel for the usual window, if the processor has one.
#[cfg(target_arch = "x86_64")]
fn in_registers(site: Site<'_>, shape: &Shape) -> Option<Task> {
    use super::{depthwise_bf16 as bf16, depthwise_vnni as vnni};
    vnni::suits(site, shape).then_some(vnni::run as Task).or(bf16::suits(site, shape).then_some(bf16::run))
}

#[cfg(not(target_arch = "x86_64"))]
fn in_registers(_: Site<'_>, _: &Shape) -> Option<Task> {
    None
}

/// The bytes from a cache line of a band's row to the one that is written next: below it, or atop the next strip.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn distance(band: &Range<usize>, row: usize, row_bytes: usize) -> usize {
    if row + 1 < band.end { row_bytes } else { 64_usize.wrapping_sub((row - band.start) * row_bytes) }
}

/// Its packed filter has a row of rounded weights for each tap, then one of scales, then one of zeros.
pub struct Shape {
    batch: usize,
    pub channels: usize,
    pub rows: Axis,
    pub columns: Axis,
    bands: usize,
    blocks: usize,
    pub requantizer: Requantizer,
}

impl Shape {
    fn taps(&self) -> usize {
        self.rows.kernel * self.columns.kernel
    }

    /// Whether it has the usual window, no addend or gate, and both images in this storage.
    #[cfg(target_arch = "x86_64")]
    pub fn is_plain_3x3(&self, site: Site<'_>, storage: Storage) -> bool {
        [self.rows, self.columns].iter().all(|axis| (axis.kernel, axis.dilation) == (3, 1))
            && self.columns.stride <= 2
            && [self.requantizer.input, self.requantizer.output].iter().all(|format| format.storage == storage)
            && site.node.epilogue.addend.or(site.node.epilogue.gate).is_none()
    }

    /// The elements of a row of the packed filter.
    pub fn padded(&self) -> usize {
        self.channels.next_multiple_of(MAX_WIDTH)
    }

    /// Writes the scaling of some channels.
    #[inline(always)]
    pub unsafe fn prepare(&self, call: &Call<'_>, channels: Range<usize>, to: Scaling) {
        let scales = call.inputs[1] + self.taps() * self.padded() + channels.start;
        // SAFETY: by the caller.
        unsafe { self.requantizer.prepare(&call.epilogue, channels, scales, scales + self.padded(), to) }
    }

    fn span(&self) -> usize {
        self.columns.output.div_ceil(self.columns.output.div_ceil((SPAN / self.columns.stride).max(1)))
    }

    /// The rows under a window, and the pixels under a span and a tile beyond it.
    fn ring(&self) -> [usize; 2] {
        let reach = |axis: Axis| (axis.kernel - 1) * axis.dilation + 1;
        [reach(self.rows), (self.span() + MAX_TILE) * self.columns.stride + reach(self.columns)]
    }
}

struct Depthwise<V> {
    shape: Shape,
    in_registers: Option<Task>,
    vector: PhantomData<V>,
}

/// A thread's scratch has the scaling, the sums of a span, and then the ring of rows.
const SUMS: usize = 2 * MAX_WIDTH;
const RING: usize = SUMS + (SPAN + MAX_TILE) * MAX_WIDTH;

impl<V: Vector> Kernel for Depthwise<V> {
    fn scratch(&self) -> Scratch {
        let [rows, pixels] = self.shape.ring();
        Scratch { shared: 0, per_thread: RING + (rows * pixels).min(usize::MAX >> 16) * 4 * V::LANES }
    }

    fn packing(&self) -> Option<Packing> {
        let form =
            if self.shape.requantizer.input.storage == Storage::Codes { "taps of codes" } else { "taps of bf16" };
        Some(Packing::new(form, (self.shape.taps() + 2) * self.shape.padded()))
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        let (taps, padded, is_int8) =
            (self.shape.taps(), self.shape.padded(), self.shape.requantizer.input.storage == Storage::Codes);
        // SAFETY: by the caller.
        let (filter, packed) = unsafe {
            (
                std::slice::from_raw_parts(call.inputs[1].0, self.shape.channels * taps),
                std::slice::from_raw_parts_mut(to.0, (taps + 2) * padded),
            )
        };
        packed.fill(0.0);
        for (channel, weights) in filter.chunks(taps).enumerate() {
            let scale = weight_scale(weights);
            for (tap, &weight) in weights.iter().enumerate() {
                packed[tap * padded + channel] = if is_int8 {
                    scale.quantize(weight).into()
                } else {
                    f32::from_bits(u32::from(to_bf16(weight)) << 16)
                };
            }
            packed[taps * padded + channel] = if is_int8 { scale.scale } else { 1.0 };
        }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Shape { batch, channels, rows, bands, blocks, .. } = self.shape;
        call.parallel_for::<V>(bands * blocks, |task, scratch| {
            let (band, block) = (
                share(batch * rows.output, bands, task / blocks),
                share(channels.div_ceil(MAX_WIDTH), blocks, task % blocks),
            );
            let own = block.start * MAX_WIDTH..channels.min(block.end * MAX_WIDTH);
            if let Some(task) = self.in_registers {
                // SAFETY: by the caller; the rows and channels are the task's own.
                return unsafe { task(&self.shape, call, band, own, scratch) };
            }
            for strip in pieces(own, 4 * V::LANES) {
                // SAFETY: as above.
                with_constant!(N = strip.len().div_ceil(V::LANES), [1, 2, 3] else 4, unsafe {
                    match V::REGISTERS {
                        16 => self.strip::<3, N>(call, band.clone(), strip, scratch),
                        _ => self.strip::<MAX_TILE, N>(call, band.clone(), strip, scratch),
                    }
                });
            }
        });
        Ok(())
    }
}

impl<V: Vector> Depthwise<V> {
    /// In tiles of `M` pixels.
    unsafe fn strip<const M: usize, const N: usize>(
        &self,
        call: &Call<'_>,
        band: Range<usize>,
        strip: Range<usize>,
        scratch: Ptr,
    ) {
        let shape @ Shape { channels, rows, columns, requantizer, .. } = &self.shape;
        let ([ring_rows, ring_pixels], pixel) = (shape.ring(), N * V::LANES);
        let ring = |y: usize| scratch + RING + y % ring_rows * ring_pixels * pixel;
        let widen = Conversion::new(Format { scale: 1.0, ..requantizer.input }, Format::F32);
        let scaling = Scaling { factors: scratch, offsets: scratch + MAX_WIDTH };
        let mut pixels = [0; SPAN];
        // SAFETY: the caller vouches for the band and the strip. The ring has room for what a span's tiles read.
        unsafe {
            shape.prepare(call, strip.clone(), scaling);
            for span in pieces(0..columns.output, shape.span()) {
                // In the padded input.
                let under = span.start * columns.stride
                    ..(span.end - 1) * columns.stride + (columns.kernel - 1) * columns.dilation + 1;
                let clip = |x: usize| x.clamp(columns.pad, columns.pad + columns.input);
                let inside = clip(under.start)..clip(under.end);
                if inside != under {
                    (scratch + RING).0.write_bytes(0, ring_rows * ring_pixels * pixel);
                }
                // The rows before this one, counted through the batch, are in the ring or are no longer needed.
                let mut next = 0;
                for row in band.clone() {
                    let (top, y) = (row / rows.output * rows.input, row % rows.output);
                    let clip = |padded: usize| top + padded.saturating_sub(rows.pad).min(rows.input);
                    for source in next.max(clip(y * rows.stride))..clip(y * rows.stride + ring_rows) {
                        let from = widen.from.at(
                            call.inputs[0],
                            (source * columns.input + inside.start - columns.pad) * channels + strip.start,
                        );
                        let to = ring(source) + inside.start.saturating_sub(under.start) * pixel;
                        self.widen::<N>(&widen, from, to, inside.len(), strip.len());
                        next = source + 1;
                    }
                    let taps = (0..rows.kernel).filter_map(|tap| Some((tap, ring(top + rows.source(y, tap)?))));
                    self.multiply::<M, N>(taps, call.inputs[1] + strip.start, span.len(), scratch + SUMS);
                    for (place, x) in pixels.iter_mut().zip(span.clone()) {
                        *place = (row * columns.output + x) * channels;
                    }
                    let (pixels, channel, count, ahead) =
                        (&pixels[..span.len()], strip.start, strip.len(), columns.output * channels);
                    let sums = Sums {
                        start: scratch + SUMS,
                        stride: pixel,
                        are_integers: false,
                        pixels,
                        channel,
                        count,
                        scaling,
                        ahead,
                    };
                    requantizer.store::<V>(&call.epilogue, &sums);
                }
            }
        }
    }

    /// Puts so many pixels, less their zero point, into the ring.
    unsafe fn widen<const N: usize>(&self, widen: &Conversion, from: Ptr, to: Ptr, pixels: usize, count: usize) {
        let (format, channels, last) = (widen.from, self.shape.channels, count - (N - 1) * V::LANES);
        let row = self.shape.columns.input * channels;
        V::enter(
            #[inline(always)]
            move || {
                for x in 0..pixels {
                    format.at(from, x * channels + 2 * row).prefetch();
                    // SAFETY: by the caller.
                    unsafe {
                        let mut strip = format.storage.load::<V, N>(format.at(from, x * channels), last);
                        for j in 0..if format.zero == 0.0 { 0 } else { N } {
                            strip[j] = strip[j] - V::splat(format.zero);
                        }
                        store_strip(strip, to + x * N * V::LANES, V::LANES);
                    }
                }
            },
        );
    }

    /// `rows` has each row of the filter that meets the input, with its row of the ring.
    unsafe fn multiply<const M: usize, const N: usize>(
        &self,
        rows: impl Iterator<Item = (usize, Ptr)> + Clone,
        filter: Ptr,
        pixels: usize,
        to: Ptr,
    ) {
        let (Axis { kernel, stride, dilation, .. }, padded, pixel) =
            (self.shape.columns, self.shape.padded(), N * V::LANES);
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            move || unsafe {
                for first in (0..pixels).step_by(M) {
                    let mut sums = [[V::zero(); N]; M];
                    for (row, source) in rows.clone() {
                        for tap in 0..kernel {
                            let weights = load_strip::<V, N>(filter + (row * kernel + tap) * padded, V::LANES);
                            let source = source + (first * stride + tap * dilation) * pixel;
                            for i in 0..M {
                                for j in 0..N {
                                    sums[i][j] = V::load(source + i * stride * pixel + j * V::LANES)
                                        .mul_add(weights[j], sums[i][j]);
                                }
                            }
                        }
                    }
                    for i in 0..M {
                        store_strip(sums[i], to + (first + i) * pixel, V::LANES);
                    }
                }
            },
        );
    }
}
