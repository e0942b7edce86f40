//! The pooled values and their argmax.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{DType, PoolMethod, Pooling};

use super::Argmax;
use crate::kernel::{Call, Kernel, Ptr, RowKernel, Site, pieces};
use crate::simd::{Vector, for_each_strip, load_strip};

pub fn forward<V: Vector>(site: Site<'_>, geometry: Pooling) -> Box<dyn Kernel> {
    let argmax = (site.node.outputs.len() > 1).then(|| site.output(1).dtype);
    Box::new(Forward::<V> { geometry, argmax, vector: PhantomData })
}

struct Forward<V> {
    geometry: Pooling,
    argmax: Option<DType>,
    vector: PhantomData<V>,
}

/// A strip of channels in a row of the output, which is counted through the batch.
#[derive(Clone, Copy)]
struct Strip {
    row: usize,
    first: usize,
    last: usize,
    /// Where the task's own argmax indices end, or 0 if others have channels of the row.
    spare: usize,
}

/// The part of a window that lies in the input, for a strip of channels.
#[derive(Clone, Copy)]
struct Window {
    corner: Ptr,
    rows: usize,
    columns: usize,
    /// The distances between rows and between columns.
    strides: [usize; 2],
    first_tap: usize,
    last: usize,
    /// The output's row, column and offset.
    y: usize,
    x: usize,
    offset: usize,
}

impl Window {
    #[inline(always)]
    unsafe fn load<V: Vector, const N: usize>(&self, y: usize, x: usize) -> [V; N] {
        // SAFETY: by the caller.
        unsafe { load_strip(self.corner + y * self.strides[0] + x * self.strides[1], self.last) }
    }
}

impl<V: Vector> Kernel for Forward<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Pooling { batch, channels, rows, columns, .. } = self.geometry;
        // With few pixels, as in global pooling, threads share the channels.
        let width = if batch * rows.output * columns.output < 16 { channels.min(16 * V::LANES) } else { channels };
        let blocks = channels.div_ceil(width);
        let taps = rows.kernel.min(rows.input) * columns.kernel.min(columns.input);
        let cycles = (columns.output * width.div_ceil(V::LANES)).saturating_mul(2 * taps + 4);
        call.parallel_ranges::<V>(batch * rows.output * blocks, cycles, |part, _| {
            for (row, first) in part.map(|index| (index / blocks, index % blocks * width)) {
                let spare = if blocks == 1 { (row + 1) * columns.output * channels } else { 0 };
                // Only the last strip overwrites argmax indices beyond itself, and those are written after it.
                for_each_strip!(V, first..channels.min(first + width), |N, first, last| {
                    // SAFETY: by the caller; these channels of this row are the task's own.
                    unsafe { self.strip::<N>(call, Strip { row, first, last, spare }) }
                });
            }
        });
        Ok(())
    }

    fn by_rows(&self) -> Option<&dyn RowKernel> {
        self.argmax.is_none().then_some(self)
    }
}

impl<V: Vector> RowKernel for Forward<V> {
    unsafe fn run_rows(&self, call: &Call<'_>, rows: Range<usize>, _: Ptr) {
        for row in rows {
            // SAFETY: by the caller.
            for_each_strip!(V, 0..self.geometry.channels, |N, first, last| unsafe {
                self.strip::<N>(call, Strip { row, first, last, spare: 0 })
            });
        }
    }
}

impl<V: Vector> Forward<V> {
    unsafe fn strip<const N: usize>(&self, call: &Call<'_>, strip: Strip) {
        let geometry = self.geometry;
        let count = geometry.batch * geometry.rows.output * geometry.columns.output * geometry.channels;
        let argmax = self.argmax.map(|dtype| Argmax { start: call.outputs[1], dtype, count });
        // SAFETY: the caller vouches for the strip, and windows are clipped to the input.
        unsafe {
            match (geometry.method, argmax) {
                (PoolMethod::Average, _) => self.each_window(
                    call,
                    strip,
                    #[inline(always)]
                    move |window| average::<V, N>(&geometry, window),
                ),
                (PoolMethod::Max, None) => self.each_window(
                    call,
                    strip,
                    #[inline(always)]
                    move |window| greatest::<V, N>(&geometry, window).0,
                ),
                (PoolMethod::Max, Some(argmax)) => self.each_window(
                    call,
                    strip,
                    #[inline(always)]
                    move |window| {
                        let (values, taps) = greatest::<V, N>(&geometry, window);
                        argmax.store(window.offset, taps, strip.last, strip.spare);
                        values
                    },
                ),
                (PoolMethod::Stochastic, _) => {
                    for vector in 0..N {
                        let last = if vector + 1 < N { V::LANES } else { strip.last };
                        self.draw(call, Strip { first: strip.first + vector * V::LANES, last, ..strip }, argmax);
                    }
                }
            }
        }
    }

    #[inline(never)]
    unsafe fn draw(&self, call: &Call<'_>, strip: Strip, argmax: Option<Argmax>) {
        // SAFETY: by the caller; the fractions have the output's shape.
        unsafe {
            self.each_window(
                call,
                strip,
                #[inline(always)]
                |window| {
                    let (value, tap) =
                        drawn::<V>(&self.geometry, window, V::load_up_to(call.inputs[1] + window.offset, strip.last));
                    if let Some(argmax) = argmax {
                        argmax.store(window.offset, [tap], strip.last, 0);
                    }
                    [value]
                },
            );
        }
    }

    /// Stores what `pool` makes of each window of a strip.
    #[inline(always)]
    unsafe fn each_window<const N: usize>(&self, call: &Call<'_>, strip: Strip, pool: impl Fn(Window) -> [V; N]) {
        V::enter(
            #[inline(always)]
            move || {
                let (Pooling { channels, rows, columns, .. }, epilogue) = (self.geometry, call.epilogue);
                let (image, y) = (strip.row / rows.output, strip.row % rows.output);
                let (down, strides): (Range<usize>, _) = (rows.covered(y), [columns.input * channels, channels]);
                let top = call.inputs[0] + (image * rows.input + down.start) * strides[0] + strip.first;
                let row_tap = rows.pad.saturating_sub(y * rows.stride).wrapping_mul(columns.kernel);
                for x in 0..columns.output {
                    let across = columns.covered(x);
                    let offset = (strip.row * columns.output + x) * channels + strip.first;
                    let window = Window {
                        corner: top + across.start * channels,
                        rows: down.len(),
                        columns: across.len(),
                        strides,
                        first_tap: row_tap.wrapping_add(columns.pad.saturating_sub(x * columns.stride)),
                        last: strip.last,
                        y,
                        x,
                        offset,
                    };
                    // The common sizes get loops that the compiler unrolls.
                    let pooled = match (window.rows, window.columns) {
                        (2, 2) => pool(Window { rows: 2, columns: 2, ..window }),
                        (3, 3) => pool(Window { rows: 3, columns: 3, ..window }),
                        _ => pool(window),
                    };
                    // SAFETY: by the caller.
                    unsafe { epilogue.store_strip(offset, pooled, strip.last) };
                }
            },
        );
    }
}

#[inline(always)]
unsafe fn greatest<V: Vector, const N: usize>(geometry: &Pooling, window: Window) -> ([V; N], [V; N]) {
    let (mut greatest, mut taps) = ([V::splat(f32::MIN); N], [V::splat(geometry.taps() as f32); N]);
    let mut row_tap = V::splat(window.first_tap as i64 as f32);
    for y in 0..window.rows {
        let mut tap = row_tap;
        for x in 0..window.columns {
            // SAFETY: by the caller.
            let values = unsafe { window.load::<V, N>(y, x) };
            for j in 0..N {
                taps[j] = values[j].if_greater(greatest[j], tap, taps[j]);
                greatest[j] = greatest[j].max(values[j]);
            }
            tap = tap + V::splat(1.0);
        }
        row_tap = row_tap + V::splat(geometry.columns.kernel as f32);
    }
    (greatest, taps)
}

#[inline(always)]
unsafe fn average<V: Vector, const N: usize>(geometry: &Pooling, window: Window) -> [V; N] {
    let mut totals = [V::zero(); N];
    for y in 0..window.rows {
        // Short sums keep the rounding errors of a large window small.
        for piece in pieces(0..window.columns, 256) {
            // SAFETY: by the caller.
            let mut sums = unsafe { window.load::<V, N>(y, piece.start) };
            for x in piece.start + 1..piece.end {
                // SAFETY: by the caller.
                let values = unsafe { window.load::<V, N>(y, x) };
                for j in 0..N {
                    sums[j] = sums[j] + values[j];
                }
            }
            for j in 0..N {
                totals[j] = totals[j] + sums[j];
            }
        }
    }
    let divisor = geometry.rows.averaged(window.y) as f32 * geometry.columns.averaged(window.x) as i64 as f32;
    for j in 0..N {
        totals[j] = totals[j] / V::splat(divisor);
    }
    totals
}

/// The first element at which the running sum reaches a fraction of the whole, and its tap.
#[inline(always)]
unsafe fn drawn<V: Vector>(geometry: &Pooling, window: Window, fraction: V) -> (V, V) {
    let none = V::splat(geometry.taps() as f32);
    let (mut total, mut running, mut chosen, mut winner) = (V::zero(), V::zero(), V::zero(), none);
    let places = (0..window.rows).flat_map(|y| (0..window.columns).map(move |x| (y, x)));
    // SAFETY: by the caller.
    unsafe {
        for (y, x) in places.clone() {
            total = total + window.load::<V, 1>(y, x)[0];
        }
        for (y, x) in places {
            let ([value], tap) = (window.load::<V, 1>(y, x), window.first_tap + y * geometry.columns.kernel + x);
            running = running + value;
            chosen = winner.if_equal(none, running.if_at_least(fraction * total, value, V::zero()), chosen);
            winner = winner.if_equal(none, running.if_at_least(fraction * total, V::splat(tap as f32), none), winner);
        }
    }
    (chosen, winner)
}
