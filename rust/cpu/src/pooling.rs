//! Pooling of channels-last images, and its gradient. Vectors run across the channels.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{Axis, Element, PoolMethod, Pooling};

use crate::kernel::{Call, Kernel, Ptr, Site, pieces};
use crate::simd::{MAX_LANES, Vector, for_each_strip, load_strip, store_strip};

/// The winners of a step.
#[derive(Clone, Copy)]
struct Winners {
    start: Ptr,
    element: Element,
    count: usize,
}

impl Winners {
    #[inline(always)]
    unsafe fn load<V: Vector, const N: usize>(&self, offset: usize, last: usize) -> [V; N] {
        let (bytes, mut strip) = (self.start.0.cast::<u8>().wrapping_add(offset), [V::zero(); N]);
        // SAFETY: the caller vouches for the strip. Whole vectors are read only where the tensor has them.
        unsafe {
            if self.element == Element::F32 {
                return load_strip(self.start + offset, last);
            }
            let mut padded = [0; 4 * MAX_LANES];
            let mut from = bytes.cast_const();
            if offset + N * V::LANES > self.count {
                bytes.copy_to_nonoverlapping(padded.as_mut_ptr(), self.count - offset);
                from = padded.as_ptr();
            }
            for j in 0..N {
                strip[j] = V::load_bytes(from.add(j * V::LANES));
            }
        }
        strip
    }

    /// Bytes before `spare` may be spoilt beyond the strip, as they are the task's own and yet to be written.
    #[inline(always)]
    unsafe fn store<V: Vector, const N: usize>(&self, offset: usize, strip: [V; N], last: usize, spare: usize) {
        let bytes = self.start.0.cast::<u8>().wrapping_add(offset);
        // SAFETY: by the caller.
        unsafe {
            if self.element == Element::F32 {
                return store_strip(strip, self.start + offset, last);
            }
            let mut padded = [0; 4 * MAX_LANES];
            let fits = offset + N * V::LANES <= spare;
            let to = if fits { bytes } else { padded.as_mut_ptr() };
            for j in 0..N {
                strip[j].store_bytes(to.add(j * V::LANES));
            }
            if !fits {
                bytes.copy_from_nonoverlapping(to, (N - 1) * V::LANES + last);
            }
        }
    }
}

pub fn forward<V: Vector>(site: Site<'_>, geometry: Pooling) -> Box<dyn Kernel> {
    let winners = (site.node.outputs.len() > 1).then(|| site.output(1).element);
    Box::new(Forward::<V> { geometry, winners, vector: PhantomData })
}

struct Forward<V> {
    geometry: Pooling,
    winners: Option<Element>,
    vector: PhantomData<V>,
}

/// The part of a window that lies in the input.
struct Window {
    corner: Ptr,
    rows: usize,
    columns: usize,
    first_tap: usize,
}

impl<V: Vector> Kernel for Forward<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Pooling { batch, channels, rows, columns, .. } = self.geometry;
        // With few pixels, as in global pooling, threads share the channels.
        let width = if batch * rows.output * columns.output < 16 { 16 * V::LANES } else { channels };
        let blocks = channels.div_ceil(width);
        let taps = rows.kernel.min(rows.input) * columns.kernel.min(columns.input);
        call.each_part::<V>(
            batch * rows.output * blocks,
            (columns.output * width.div_ceil(V::LANES)).saturating_mul(2 * taps + 4),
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

impl<V: Vector> Forward<V> {
    /// Pools a row of the output, counted through the batch.
    #[inline(always)]
    unsafe fn row(&self, call: &Call<'_>, row: usize, own: Range<usize>) {
        let Pooling { method, batch, channels, rows, columns } = self.geometry;
        let (image, y, sink) = (row / rows.output, row % rows.output, call.sink);
        let down = rows.covered(y);
        let count = batch * rows.output * columns.output * channels;
        let winners = self.winners.map(|element| Winners { start: call.outputs[1], element, count });
        let spare = if own.len() == channels { (row + 1) * columns.output * channels } else { 0 };
        for x in 0..columns.output {
            let across = columns.covered(x);
            let corner = call.inputs[0] + ((image * rows.input + down.start) * columns.input + across.start) * channels;
            let first_tap = (rows.pad.saturating_sub(y * rows.stride).wrapping_mul(columns.kernel))
                .wrapping_add(columns.pad.saturating_sub(x * columns.stride));
            let offset = (row * columns.output + x) * channels;
            for_each_strip!(V, own.clone(), |N, first, last| {
                let window = Window { corner: corner + first, rows: down.len(), columns: across.len(), first_tap };
                // SAFETY: the window is clipped to the input.
                unsafe {
                    let pooled = if method == PoolMethod::Average {
                        self.average::<N>(&window, last, rows.averaged(y) as f32 * columns.averaged(x) as f32)
                    } else if method == PoolMethod::Max && winners.is_none() {
                        self.greatest::<N>(&window, last).0
                    } else {
                        let (chosen, taps) = match method {
                            PoolMethod::Max => self.greatest::<N>(&window, last),
                            _ => self.drawn::<N>(&window, last, call.inputs[1] + offset + first),
                        };
                        if let Some(winners) = winners {
                            winners.store(offset + first, taps, last, spare);
                        }
                        chosen
                    };
                    sink.store_strip(offset + first, pooled, last)
                }
            });
        }
    }

    #[inline(always)]
    unsafe fn greatest<const N: usize>(&self, window: &Window, last: usize) -> ([V; N], [V; N]) {
        let Pooling { channels, columns, .. } = self.geometry;
        let (mut greatest, mut taps) = ([V::splat(f32::MIN); N], [V::splat(self.geometry.taps() as f32); N]);
        let mut row_tap = V::splat(window.first_tap as i64 as f32);
        for y in 0..window.rows {
            let mut tap = row_tap;
            for x in 0..window.columns {
                // SAFETY: by the caller.
                let values = unsafe { load_strip::<V, N>(window.corner + (y * columns.input + x) * channels, last) };
                for j in 0..N {
                    taps[j] = values[j].if_greater(greatest[j], tap, taps[j]);
                    greatest[j] = greatest[j].max(values[j]);
                }
                tap = tap + V::splat(1.0);
            }
            row_tap = row_tap + V::splat(columns.kernel as f32);
        }
        (greatest, taps)
    }

    /// The first element at which the running sum reaches a fraction of the whole, and its tap.
    unsafe fn drawn<const N: usize>(&self, window: &Window, last: usize, fractions: Ptr) -> ([V; N], [V; N]) {
        let Pooling { channels, columns, .. } = self.geometry;
        let (none, mut chosen) = (V::splat(self.geometry.taps() as f32), [V::zero(); N]);
        let mut taps = [none; N];
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            || unsafe {
                for j in 0..N {
                    let (corner, count) = (window.corner + j * V::LANES, if j + 1 < N { V::LANES } else { last });
                    let places = (0..window.rows).flat_map(|y| (0..window.columns).map(move |x| (y, x)));
                    let (mut total, mut running) = (V::zero(), V::zero());
                    for (y, x) in places.clone() {
                        total = total + V::load_up_to(corner + (y * columns.input + x) * channels, count);
                    }
                    let threshold = V::load_up_to(fractions + j * V::LANES, count) * total;
                    for (y, x) in places {
                        let value = V::load_up_to(corner + (y * columns.input + x) * channels, count);
                        let tap = V::splat((window.first_tap + y * columns.kernel + x) as f32);
                        running = running + value;
                        chosen[j] = taps[j].if_equal(none, running.if_at_least(threshold, value, V::zero()), chosen[j]);
                        taps[j] = taps[j].if_equal(none, running.if_at_least(threshold, tap, none), taps[j]);
                    }
                }
            },
        );
        (chosen, taps)
    }

    #[inline(always)]
    unsafe fn average<const N: usize>(&self, window: &Window, last: usize, divisor: f32) -> [V; N] {
        let Pooling { channels, columns, .. } = self.geometry;
        let mut totals = [V::zero(); N];
        for y in 0..window.rows {
            // Short sums keep the rounding errors of a large window small.
            for piece in pieces(0..window.columns, 256) {
                let mut sums = [V::zero(); N];
                for x in piece {
                    // SAFETY: by the caller.
                    let values =
                        unsafe { load_strip::<V, N>(window.corner + (y * columns.input + x) * channels, last) };
                    for j in 0..N {
                        sums[j] = sums[j] + values[j];
                    }
                }
                for j in 0..N {
                    totals[j] = totals[j] + sums[j];
                }
            }
        }
        for j in 0..N {
            totals[j] = totals[j] / V::splat(divisor);
        }
        totals
    }
}

pub fn gradient<V: Vector>(site: Site<'_>, geometry: Pooling) -> Box<dyn Kernel> {
    let winners = (site.node.inputs.len() > 1).then(|| site.input(1).element);
    Box::new(Gradient::<V> { geometry, winners, vector: PhantomData })
}

/// Each input pixel gathers from the windows that cover it, so it is written once, through the epilogue.
struct Gradient<V> {
    geometry: Pooling,
    winners: Option<Element>,
    vector: PhantomData<V>,
}

/// The outputs whose windows cover an input position.
#[inline(always)]
fn covering(axis: Axis, position: usize) -> Range<usize> {
    let padded = position + axis.pad;
    (padded + 1).saturating_sub(axis.kernel).div_ceil(axis.stride)..axis.output.min(padded / axis.stride + 1)
}

impl<V: Vector> Kernel for Gradient<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Pooling { batch, channels, rows, columns, .. } = self.geometry;
        call.each_part::<V>(
            batch * rows.input,
            columns.input * channels.div_ceil(V::LANES) * 8,
            #[inline(always)]
            |part, _| {
                for row in part {
                    // SAFETY: by the caller; the row is the task's own.
                    unsafe { self.row(call, row) };
                }
            },
        );
        Ok(())
    }
}

impl<V: Vector> Gradient<V> {
    #[inline(always)]
    unsafe fn row(&self, call: &Call<'_>, row: usize) {
        let Pooling { batch, channels, rows, columns, .. } = self.geometry;
        let (image, y, sink, gradient) = (row / rows.input, row % rows.input, call.sink, call.inputs[0]);
        let count = batch * rows.output * columns.output * channels;
        let winners = self.winners.map(|element| Winners { start: call.inputs[1], element, count });
        let (down, mut across) = (covering(rows, y), covering(columns, 0));
        for x in 0..columns.input {
            // At most one window begins and one ends with each step, which spares two divisions.
            let padded = x + columns.pad;
            across.start += usize::from(across.start * columns.stride + columns.kernel <= padded);
            across.end += usize::from(across.end < columns.output && across.end * columns.stride <= padded);
            for_each_strip!(V, 0..channels, |N, first, last| {
                let mut sums = [V::zero(); N];
                // SAFETY: the windows lie within the output. Winners are only compared, never followed.
                unsafe {
                    for window_y in down.clone() {
                        let row_tap = (y + rows.pad - window_y * rows.stride).wrapping_mul(columns.kernel);
                        for window_x in across.clone() {
                            let at = ((image * rows.output + window_y) * columns.output + window_x) * channels + first;
                            let gradients = load_strip::<V, N>(gradient + at, last);
                            if let Some(winners) = winners {
                                let tap =
                                    V::splat(row_tap.wrapping_add(padded - window_x * columns.stride) as i64 as f32);
                                let taps = winners.load::<V, N>(at, last);
                                for j in 0..N {
                                    sums[j] = sums[j] + taps[j].if_equal(tap, gradients[j], V::zero());
                                }
                            } else {
                                let divisor =
                                    rows.averaged(window_y) as i64 as f32 * columns.averaged(window_x) as i64 as f32;
                                for j in 0..N {
                                    sums[j] = gradients[j].mul_add(V::splat(1.0 / divisor), sums[j]);
                                }
                            }
                        }
                    }
                    sink.store_strip((row * columns.input + x) * channels + first, sums, last)
                }
            });
        }
    }
}
