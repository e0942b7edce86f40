//! Im2col and col2im, and convolution with more than two spatial axes, whose images are row-major.
//!
//! Such a convolution is a GEMM with the im2col of the input, of which only a chunk of pixels exists at a time.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::ir::{Axis, Convolution, MatMul, Op};
use ferrocaffe_engine::{Result, shape};

use crate::epilogue::Epilogue;
use crate::gemm::matmul;
use crate::kernel::{Call, Kernel, LINE, Ptr, Scratch, Site, pieces};
use crate::simd::Vector;

/// The size of an unfolded chunk, unless that would leave it too few pixels.
const CHUNK_ELEMENTS: usize = 1 << 20;

/// The geometry of one channel.
struct Plane {
    axes: Vec<Axis>,
    inputs: usize,
    outputs: usize,
    taps: usize,
}

impl Plane {
    fn new(geometry: &Convolution) -> Self {
        let [inputs, outputs] =
            [geometry.input_shape(), geometry.output_shape()].map(|shape| shape::count(&shape[2..]));
        Self { axes: geometry.axes.clone(), inputs, outputs, taps: geometry.taps() }
    }

    /// Calls `visit` with the tap, the index among `pixels` and the input position of each copy that is not padding.
    #[inline(always)]
    fn for_each_copy(&self, pixels: &Range<usize>, mut visit: impl FnMut(usize, usize, usize)) {
        let Some((last, outer)) = self.axes.split_last() else { return };
        for row in pixels.start / last.output..pixels.end.div_ceil(last.output) {
            let first = row * last.output;
            let own = pixels.start.saturating_sub(first)..last.output.min(pixels.end - first);
            for tap_row in 0..self.taps / last.kernel {
                let start =
                    outer.iter().rev().try_fold((0, last.input, row, tap_row), |(start, size, row, tap), axis| {
                        let position = axis.source(row % axis.output, tap % axis.kernel)?;
                        Some((start + position * size, size * axis.input, row / axis.output, tap / axis.kernel))
                    });
                let Some((start, ..)) = start else { continue };
                for tap in 0..last.kernel {
                    let reach = tap * last.dilation;
                    let before =
                        |limit: usize| limit.saturating_sub(reach).div_ceil(last.stride).clamp(own.start, own.end);
                    for x in before(last.pad)..before(last.pad + last.input) {
                        visit(
                            tap_row * last.kernel + tap,
                            first + x - pixels.start,
                            start + x * last.stride + reach - last.pad,
                        );
                    }
                }
            }
        }
    }

    /// Unfolds some pixels of some channels into rows of `width` elements.
    unsafe fn im2col<V: Vector>(
        &self,
        call: &Call<'_>,
        [image, columns]: [Ptr; 2],
        channels: usize,
        pixels: Range<usize>,
        width: usize,
    ) {
        call.parallel_ranges::<V>(channels, self.taps * width, |own, _| {
            for channel in own {
                let image = image + channel * self.inputs;
                let columns = columns + channel * self.taps * width;
                // SAFETY: by the caller; the channel is the task's own.
                unsafe {
                    columns.0.write_bytes(0, self.taps * width);
                    self.for_each_copy(&pixels, |tap, at, source| {
                        (columns + tap * width + at).write((image + source).read())
                    });
                }
            }
        });
    }

    /// The transpose of [`Plane::im2col`]. The first pixels replace the image, and later ones add to it.
    unsafe fn col2im<V: Vector>(
        &self,
        call: &Call<'_>,
        [image, columns]: [Ptr; 2],
        channels: usize,
        pixels: Range<usize>,
        width: usize,
    ) {
        call.parallel_ranges::<V>(channels, self.taps * width, |own, _| {
            for channel in own {
                let image = image + channel * self.inputs;
                let columns = columns + channel * self.taps * width;
                // SAFETY: by the caller; the channel is the task's own.
                unsafe {
                    image.0.write_bytes(0, if pixels.start == 0 { self.inputs } else { 0 });
                    self.for_each_copy(&pixels, |tap, at, source| {
                        (image + source).write((image + source).read() + (columns + tap * width + at).read());
                    });
                }
            }
        });
    }
}

/// For `Unfold` and `Fold`.
pub fn rearrange<V: Vector>(site: Site<'_>, geometry: &Convolution) -> Box<dyn Kernel> {
    let (is_col2im, channels) = (matches!(site.node.op, Op::Fold(_)), geometry.batch * geometry.channels);
    Box::new(Im2col::<V> { plane: Plane::new(geometry), is_col2im, channels, vector: PhantomData })
}

struct Im2col<V> {
    plane: Plane,
    is_col2im: bool,
    channels: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for Im2col<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let (input, output, pixels) = (call.inputs[0], call.outputs[0], self.plane.outputs);
        // SAFETY: by the caller.
        unsafe {
            match self.is_col2im {
                true => self.plane.col2im::<V>(call, [output, input], self.channels, 0..pixels, pixels),
                false => self.plane.im2col::<V>(call, [input, output], self.channels, 0..pixels, pixels),
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Dgrad,
    Wgrad,
}

pub fn convolve<V: Vector>(site: Site<'_>, geometry: &Convolution) -> Box<dyn Kernel> {
    let (plane, &Convolution { batch, groups, .. }) = (Plane::new(geometry), geometry);
    let (channels, filters) = (geometry.channels / groups, geometry.filters / groups);
    let window = channels * plane.taps;
    let width = plane.outputs.div_ceil(plane.outputs.div_ceil((CHUNK_ELEMENTS / window.max(filters)).max(64)));
    let (pass, [rows, columns, depth]) = match site.node.op {
        Op::Convolve(_) => (Pass::Forward, [filters, width, window]),
        Op::ConvolveInputGradient(_) => (Pass::Dgrad, [window, width, filters]),
        _ => (Pass::Wgrad, [filters, window, width]),
    };
    let (left_transposed, right_transposed) = (pass == Pass::Dgrad, pass == Pass::Wgrad);
    let gemm = matmul::<V>(MatMul { rows, columns, depth, left_transposed, right_transposed }, site.threads);
    Box::new(Im2colConv::<V> { plane, pass, batch, groups, channels, filters, width, gemm, vector: PhantomData })
}

struct Im2colConv<V> {
    plane: Plane,
    pass: Pass,
    batch: usize,
    groups: usize,
    /// Of one group.
    channels: usize,
    filters: usize,
    /// The pixels of a chunk. The last is filled up with zeros.
    width: usize,
    gemm: Box<dyn Kernel>,
    vector: PhantomData<V>,
}

impl<V: Vector> Im2colConv<V> {
    /// Where the shared scratch has a chunk of the output, a group's input gradient, and the product's own scratch.
    /// The unfolded chunk comes first.
    fn parts(&self) -> [usize; 3] {
        let image = if self.pass == Pass::Dgrad { self.channels * self.plane.inputs } else { 0 };
        let mut end = 0;
        [self.channels * self.plane.taps * self.width, self.filters * self.width, image].map(|size| {
            end += size.next_multiple_of(LINE);
            end
        })
    }

    /// One chunk of one group of one image. `unit` counts the groups through the batch.
    unsafe fn chunk(&mut self, call: &Call<'_>, unit: usize, pixels: Range<usize>) -> Result<()> {
        let Self { ref plane, groups, channels, filters, width, .. } = *self;
        let [features, image, rest] = self.parts().map(|offset| call.shared + offset);
        let columns = call.shared;
        let input = unit * channels * plane.inputs;
        let output = unit * filters * plane.outputs + pixels.start;
        let filter = unit % groups * filters * channels * plane.taps;
        // SAFETY: the offsets lie within the tensors of the geometry, and `parts` within the scratch.
        unsafe {
            let mut multiply =
                |inputs: &[Ptr], epilogue| self.gemm.run(&Call { inputs, epilogue, shared: rest, ..*call });
            let copy_features = |from: Ptr| {
                for row in 0..filters {
                    let to = features + row * width;
                    (from + output + row * plane.outputs).0.copy_to(to.0, pixels.len());
                    (to + pixels.len()).0.write_bytes(0, width - pixels.len());
                }
            };
            if self.pass != Pass::Dgrad {
                plane.im2col::<V>(call, [call.inputs[0] + input, columns], channels, pixels.clone(), width);
            }
            match self.pass {
                Pass::Forward => {
                    multiply(&[call.inputs[1] + filter, columns], Epilogue::plain(features))?;
                    let own = unit % groups * filters..(unit % groups + 1) * filters;
                    store::<V>(call, own, [width, plane.outputs], features, output, pixels.len());
                }
                Pass::Dgrad => {
                    copy_features(call.inputs[0]);
                    multiply(&[call.inputs[1] + filter, features], Epilogue::plain(columns))?;
                    plane.col2im::<V>(call, [image, columns], channels, pixels.clone(), width);
                    if pixels.end == plane.outputs {
                        let own = unit % groups * channels..(unit % groups + 1) * channels;
                        store::<V>(call, own, [plane.inputs; 2], image, input, plane.inputs);
                    }
                }
                Pass::Wgrad => {
                    copy_features(call.inputs[1]);
                    let is_first = unit < groups && pixels.start == 0;
                    let is_last = unit / groups + 1 == self.batch && pixels.end == plane.outputs;
                    multiply(&[features, columns], call.epilogue.at(filter).for_partial_sum(is_first, is_last))?;
                }
            }
        }
        Ok(())
    }
}

/// Stores `count` pixels of some channels of a row-major image, in which the bias is one number for a whole row.
unsafe fn store<V: Vector>(
    call: &Call<'_>,
    channels: Range<usize>,
    [from_stride, to_stride]: [usize; 2],
    from: Ptr,
    offset: usize,
    count: usize,
) {
    let epilogue = Epilogue { bias: None, ..call.epilogue.at(offset) };
    call.parallel_ranges::<V>(
        channels.len(),
        count,
        #[inline(always)]
        |rows, _| {
            for row in rows {
                // SAFETY: by the caller; the row is the task's own.
                unsafe {
                    let bias = V::splat(call.epilogue.bias.map_or(0.0, |bias| (bias + channels.start + row).read()));
                    for piece in pieces(0..count, V::LANES) {
                        let values = V::load_up_to(from + row * from_stride + piece.start, piece.len());
                        epilogue.store(row * to_stride + piece.start, values + bias, piece.len());
                    }
                }
            }
        },
    );
}

impl<V: Vector> Kernel for Im2colConv<V> {
    fn scratch(&self) -> Scratch {
        let gemm = self.gemm.scratch();
        Scratch { shared: self.parts()[2] + gemm.shared, ..gemm }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        for unit in 0..self.batch * self.groups {
            for pixels in pieces(0..self.plane.outputs, self.width) {
                // SAFETY: by the caller.
                unsafe { self.chunk(call, unit, pixels)? };
            }
        }
        Ok(())
    }
}
