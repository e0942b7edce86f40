//! The gradient. Each input pixel gathers from the windows that cover it, so it is written once, through the epilogue.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{Axis, DType, Pooling};
use ferrocaffe_engine::memory::try_zeros;

use super::Argmax;
use crate::kernel::{Call, Kernel, Site};
use crate::simd::{Vector, for_each_strip, load_strip};

pub fn gradient<V: Vector>(site: Site<'_>, geometry: Pooling) -> Result<Box<dyn Kernel>> {
    let argmax = (site.node.inputs.len() > 1).then(|| site.input(1).dtype);
    let (rows, columns) = (Covers::new(geometry.rows)?, Covers::new(geometry.columns)?);
    Ok(Box::new(Gradient::<V> { geometry, argmax, rows, columns, vector: PhantomData }))
}

struct Gradient<V> {
    geometry: Pooling,
    argmax: Option<DType>,
    rows: Covers,
    columns: Covers,
    vector: PhantomData<V>,
}

/// The windows along one axis.
struct Covers {
    /// For each input position, the windows that cover it, and its tap in the first.
    inputs: Vec<(Range<u32>, f32)>,
    /// For each window, this axis's factor in its average.
    shares: Vec<f32>,
}

impl Covers {
    fn new(axis: Axis) -> Result<Self> {
        let mut covers = Self { inputs: try_zeros(axis.input)?, shares: try_zeros(axis.output)? };
        for (cover, padded) in covers.inputs.iter_mut().zip(axis.pad..) {
            let end = axis.output.min(padded / axis.stride + 1);
            let start = (padded + 1).saturating_sub(axis.kernel).div_ceil(axis.stride).min(end);
            *cover = (start as u32..end as u32, padded.saturating_sub(start * axis.stride) as f32);
        }
        covers.shares.iter_mut().zip(0..).for_each(|(share, output)| *share = 1.0 / axis.averaged(output) as f32);
        Ok(covers)
    }
}

/// A window that covers a pixel.
#[derive(Clone, Copy)]
struct Cover<V> {
    offset: usize,
    /// The pixel's tap in it.
    tap: V,
    y: usize,
    x: usize,
}

impl<V: Vector> Kernel for Gradient<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Pooling { batch, channels, rows, columns, .. } = self.geometry;
        call.parallel_ranges::<V>(batch * rows.input, columns.input * channels.div_ceil(V::LANES) * 8, |part, _| {
            for row in part {
                // SAFETY: by the caller; the row is the task's own.
                for_each_strip!(V, 0..channels, |N, first, last| unsafe { self.strip::<N>(call, row, first, last) });
            }
        });
        Ok(())
    }
}

impl<V: Vector> Gradient<V> {
    unsafe fn strip<const N: usize>(&self, call: &Call<'_>, row: usize, first: usize, last: usize) {
        let Pooling { batch, channels, rows, columns, .. } = self.geometry;
        let (gradient, count) = (call.inputs[0], batch * rows.output * columns.output * channels);
        // SAFETY: the windows lie within the output. Argmax are only compared, never followed.
        unsafe {
            let Some(dtype) = self.argmax else {
                let (down, across) = (&self.rows.shares[..], &self.columns.shares[..]);
                return self.gather(
                    call,
                    [row, first, last],
                    #[inline(always)]
                    move |cover, sums: &mut [V; N]| {
                        let gradients = load_strip::<V, N>(gradient + cover.offset, last);
                        let share = V::splat(down[cover.y] * across[cover.x]);
                        for j in 0..N {
                            sums[j] = gradients[j].mul_add(share, sums[j]);
                        }
                    },
                );
            };
            let argmax = Argmax { start: call.inputs[1], dtype, count };
            self.gather(
                call,
                [row, first, last],
                #[inline(always)]
                move |cover, sums: &mut [V; N]| {
                    let gradients = load_strip::<V, N>(gradient + cover.offset, last);
                    let taps = argmax.load::<V, N>(cover.offset, last);
                    for j in 0..N {
                        sums[j] = sums[j] + taps[j].if_equal(cover.tap, gradients[j], V::zero());
                    }
                },
            );
        }
    }

    /// Stores the sum that `add` makes for each pixel of a row, which is counted through the batch.
    #[inline(always)]
    unsafe fn gather<const N: usize>(
        &self,
        call: &Call<'_>,
        [row, first, last]: [usize; 3],
        add: impl Fn(Cover<V>, &mut [V; N]),
    ) {
        V::enter(
            #[inline(always)]
            move || {
                let (Pooling { channels, rows, columns, .. }, epilogue) = (self.geometry, call.epilogue);
                let (down, row_tap) = self.rows.inputs[row % rows.input].clone();
                let (kernel, output_row) = (columns.kernel as f32, columns.output * channels);
                let tap_down = V::splat(rows.stride as f32 * kernel);
                let tap_across = V::splat(columns.stride as f32);
                let top = (row / rows.input * rows.output + down.start as usize) * output_row + first;
                let mut offset = row * columns.input * channels + first;
                for (across, column_tap) in &self.columns.inputs {
                    let (mut sums, mut start) = ([V::zero(); N], top + across.start as usize * channels);
                    let mut first_tap = V::splat(row_tap * kernel + column_tap);
                    for y in down.start as usize..down.end as usize {
                        let mut cover = Cover { offset: start, tap: first_tap, y, x: across.start as usize };
                        while cover.x < across.end as usize {
                            add(cover, &mut sums);
                            cover = Cover {
                                offset: cover.offset + channels,
                                tap: cover.tap - tap_across,
                                y,
                                x: cover.x + 1,
                            };
                        }
                        (start, first_tap) = (start + output_row, first_tap - tap_down);
                    }
                    // SAFETY: by the caller.
                    unsafe { epilogue.store_strip(offset, sums, last) };
                    offset += channels;
                }
            },
        );
    }
}
