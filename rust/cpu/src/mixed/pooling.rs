//! Maximum and average pooling between any dtypes.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{PoolMethod, Pooling};

use super::format::{Conversion, Format, Storage};
use crate::kernel::{Call, Kernel, Ptr, Site};
use crate::simd::{Vector, for_each_strip};

/// With few pixels, as in global pooling, threads share the channels in blocks of this size.
const BLOCK: usize = 256;

pub fn compile<V: Vector>(site: Site<'_>, geometry: Pooling) -> Box<dyn Kernel> {
    let conversion = Conversion::new(Format::of(site, site.node.inputs[0]), Format::of(site, site.node.outputs[0]));
    Box::new(Pool::<V> { geometry, conversion, relu: site.node.epilogue.relu, vector: PhantomData })
}

struct Pool<V> {
    geometry: Pooling,
    conversion: Conversion,
    relu: bool,
    vector: PhantomData<V>,
}

/// The part of a window that lies in the input.
#[derive(Clone, Copy)]
struct Window {
    corner: Ptr,
    rows: usize,
    columns: usize,
    /// In bytes.
    row: usize,
    pixel: usize,
    output: Ptr,
}

impl<V: Vector> Kernel for Pool<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Pooling { batch, channels, rows, columns, .. } = self.geometry;
        let width = if batch * rows.output * columns.output < 16 { channels.min(BLOCK) } else { channels };
        let (blocks, taps) =
            (channels.div_ceil(width), rows.kernel.min(rows.input) * columns.kernel.min(columns.input));
        call.parallel_ranges::<V>(
            batch * rows.output * blocks,
            (columns.output * width.div_ceil(V::LANES)).saturating_mul(taps + 4),
            #[inline(always)]
            |part, _| {
                for index in part {
                    let first = index % blocks * width;
                    // SAFETY: by the caller; these channels of this row are the task's own.
                    unsafe { self.row(call, index / blocks, first..channels.min(first + width)) };
                }
            },
        );
        Ok(())
    }
}

impl<V: Vector> Pool<V> {
    #[inline(always)]
    unsafe fn row(&self, call: &Call<'_>, row: usize, own: Range<usize>) {
        let (Pooling { method, channels, rows, columns, .. }, Conversion { from, to, .. }) =
            (self.geometry, self.conversion);
        let (image, y) = (row / rows.output, row % rows.output);
        let (down, pixel) = (rows.covered(y), channels * from.bytes());
        let keeps_codes = method == PoolMethod::Max && from == to && from.storage == Storage::Codes;
        let floor = if self.relu { to.zero as u8 } else { 0 };
        for x in 0..columns.output {
            let across = columns.covered(x);
            let window = Window {
                corner: call.inputs[0]
                    .add_bytes(((image * rows.input + down.start) * columns.input + across.start) * pixel),
                rows: down.len(),
                columns: across.len(),
                row: columns.input * pixel,
                pixel,
                output: to.at(call.outputs[0], (row * columns.output + x) * channels),
            };
            let share = ((rows.averaged(y) * columns.averaged(x)) as f32).recip();
            // SAFETY: by the caller; windows are clipped to the input.
            unsafe {
                match own.len() {
                    64.. if keeps_codes => greatest_codes::<64>(window, own.clone(), floor),
                    16.. if keeps_codes => greatest_codes::<16>(window, own.clone(), floor),
                    _ => for_each_strip!(V, own.clone(), |N, first, last| self.strip::<N>(window, first, last, share)),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn strip<const N: usize>(&self, window: Window, first: usize, last: usize, share: f32) {
        let (Conversion { from, to, .. }, is_max) = (self.conversion, self.geometry.method == PoolMethod::Max);
        let (zero, mut pooled) = (V::splat(from.zero), [V::splat(if is_max { f32::MIN } else { 0.0 }); N]);
        // SAFETY: by the caller.
        unsafe {
            for y in 0..window.rows {
                for x in 0..window.columns {
                    let strip = from
                        .storage
                        .load::<V, N>(from.at(window.corner, first).add_bytes(y * window.row + x * window.pixel), last);
                    for j in 0..N {
                        pooled[j] = if is_max { pooled[j].max(strip[j]) } else { pooled[j] + (strip[j] - zero) };
                    }
                }
            }
            for j in 0..N {
                if !is_max {
                    pooled[j] = pooled[j].mul_add(V::splat(share), zero);
                }
                if self.relu {
                    pooled[j] = pooled[j].max(zero);
                }
            }
            to.storage.store(self.conversion.apply(pooled), to.at(window.output, first), last);
        }
    }
}

/// There are at least `N` channels. The last piece overlaps the one before.
#[inline(always)]
unsafe fn greatest_codes<const N: usize>(window: Window, channels: Range<usize>, floor: u8) {
    for first in channels.clone().step_by(N) {
        let (first, mut greatest) = (first.min(channels.end - N), [floor; N]);
        // SAFETY: by the caller.
        unsafe {
            for y in 0..window.rows {
                for x in 0..window.columns {
                    let codes =
                        window.corner.add_bytes(y * window.row + x * window.pixel + first).0.cast::<[u8; N]>().read();
                    for lane in 0..N {
                        greatest[lane] = greatest[lane].max(codes[lane]);
                    }
                }
            }
            window.output.add_bytes(first).0.cast::<[u8; N]>().write(greatest);
        }
    }
}
