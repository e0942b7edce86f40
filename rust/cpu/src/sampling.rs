//! Resizing along an axis, moving elements by their positions, and pooling over regions.

use std::marker::PhantomData;

use ferrocaffe_engine::ir::{Op, Regions, Resampling};
use ferrocaffe_engine::memory::headroom;
use ferrocaffe_engine::{Result, shape};

use crate::kernel::{Call, Kernel, Site, pieces};
use crate::simd::{self, Vector};

pub fn resample<V: Vector>(site: Site<'_>, resampling: Resampling) -> Result<Box<dyn Kernel>> {
    let [outer, inputs, inner] = shape::around(&site.input(0).shape, resampling.axis);
    let outputs = site.output(0).shape[resampling.axis];
    let _room = headroom::claim(outputs * 128, outputs)?;
    let taps = (0..outputs).map(|output| resampling.taps(output, inputs).collect());
    Ok(Box::new(Resample::<V> { outer, inputs, inner, taps: taps.collect(), vector: PhantomData }))
}

struct Resample<V> {
    outer: usize,
    inputs: usize,
    inner: usize,
    /// For each output position, the input positions and their weights.
    taps: Vec<Vec<(usize, f32)>>,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for Resample<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Self { outer, inputs, inner, ref taps, .. } = *self;
        call.parallel_ranges::<V>(
            outer * taps.len(),
            20 + inner,
            #[inline(always)]
            |lines, _| {
                for line in lines {
                    let from = call.inputs[0] + line / taps.len() * inputs * inner;
                    let to = call.outputs[0] + line * inner;
                    let taps = &taps[line % taps.len()];
                    for some in pieces(0..inner, V::LANES) {
                        let mut sum = V::zero();
                        // SAFETY: by the caller; taps lie within the input, and the line is the task's own.
                        unsafe {
                            for &(tap, weight) in taps {
                                let values = V::load_up_to(from + tap * inner + some.start, some.len());
                                sum = values.mul_add(V::splat(weight), sum);
                            }
                            sum.store_up_to(to + some.start, some.len());
                        }
                    }
                }
            },
        );
        Ok(())
    }
}

/// For `Pick` and `Place`.
pub fn positions<V: Vector>(site: Site<'_>) -> Box<dyn Kernel> {
    let op = site.node.op.clone();
    let matrix = if op == Op::Pick { site.input(0) } else { site.output(0) };
    let count = site.input(1).shape[1];
    Box::new(Positions::<V> { op, rows: matrix.shape[0], length: matrix.shape[1], count, vector: PhantomData })
}

struct Positions<V> {
    op: Op,
    rows: usize,
    /// Of a row of the matrix, and of a row of positions.
    length: usize,
    count: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Positions<V> {
    #[inline(always)]
    unsafe fn row(&self, call: &Call<'_>, row: usize) {
        let (input, output, length) = (call.inputs[0], call.outputs[0], self.length);
        let indices = row * self.count..(row + 1) * self.count;
        // SAFETY: the caller vouches for the row, and each position is checked.
        unsafe {
            let named = |index: usize| {
                let position = (call.inputs[1] + index).read();
                (position > -1.0 && (position as usize) < length).then(|| row * length + position as usize)
            };
            let Op::Place { sums } = self.op else {
                return indices
                    .for_each(|index| (output + index).write(named(index).map_or(0.0, |at| (input + at).read())));
            };
            simd::fill::<V>(output + row * length, length, 0.0);
            for (index, at) in indices.filter_map(|index| Some((index, output + named(index)?))) {
                let value = (input + index).read();
                at.write(if sums { at.read() + value } else { value });
            }
        }
    }
}

impl<V: Vector> Kernel for Positions<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_ranges::<V>(self.rows, 4 * self.count + self.length / 4, |rows, _| {
            // SAFETY: by the caller; the rows are the task's own.
            rows.for_each(|row| unsafe { self.row(call, row) });
        });
        Ok(())
    }
}

pub fn pool_regions<V: Vector>(site: Site<'_>, geometry: Regions) -> Box<dyn Kernel> {
    let (images, regions) = (std::array::from_fn(|axis| site.input(0).shape[axis]), site.input(1).shape[0]);
    Box::new(PoolRegions::<V> { geometry, images, regions, vector: PhantomData })
}

struct PoolRegions<V> {
    geometry: Regions,
    images: [usize; 4],
    regions: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> PoolRegions<V> {
    #[inline(always)]
    unsafe fn bin(&self, call: &Call<'_>, bin: usize) {
        let Regions { rows, columns, .. } = self.geometry;
        let [count, height, width, channels] = self.images;
        // SAFETY: the caller vouches for the bin, and its pixels lie within the images.
        unsafe {
            let region = std::array::from_fn(|field| (call.inputs[1] + bin / (rows * columns) * 5 + field).read());
            let (image, [rows, columns]) =
                self.geometry.bin(region, bin / columns % rows, bin % columns, [count, height, width]);
            let least = if rows.is_empty() || columns.is_empty() { 0.0 } else { f32::MIN };
            for some in pieces(0..channels, V::LANES) {
                let (mut best, mut argmax) = (V::splat(least), V::splat(-1.0));
                for row in rows.clone() {
                    for column in columns.clone() {
                        let pixel = (image * height + row) * width + column;
                        let values = V::load_up_to(call.inputs[0] + pixel * channels + some.start, some.len());
                        argmax = values.if_greater(best, V::splat(pixel as f32), argmax);
                        best = values.if_greater(best, values, best);
                    }
                }
                best.store_up_to(call.outputs[0] + bin * channels + some.start, some.len());
                argmax.store_up_to(call.outputs[1] + bin * channels + some.start, some.len());
            }
        }
    }
}

impl<V: Vector> Kernel for PoolRegions<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_ranges::<V>(
            self.regions * self.geometry.rows * self.geometry.columns,
            100 + 4 * self.images[3],
            #[inline(always)]
            |bins, _| {
                for bin in bins {
                    // SAFETY: by the caller; the bin is the task's own.
                    unsafe { self.bin(call, bin) };
                }
            },
        );
        Ok(())
    }
}
