//! Concatenation and the change to channels-last, between any dtypes.

use std::marker::PhantomData;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{DType, Layout};

use super::format::{Conversion, Format};
use crate::epilogue::Epilogue;
use crate::kernel::{Call, Kernel, LINE, Scratch, Site, pieces};
use crate::simd::Vector;
use crate::transpose::{Matrix, transpose};

/// The elements that are moved at once, which stay in L1.
const PIECE: usize = 4096;

pub fn concat<V: Vector>(site: Site<'_>, axis: usize) -> Box<dyn Kernel> {
    let (output, to) = (site.output(0), Format::of(site, site.node.outputs[0]));
    let inner = output.strides()[axis];
    let part = |&value: &usize| Part {
        run: site.plan.tensor(value).shape[axis] * inner,
        conversion: Conversion::new(Format::of(site, value), to),
    };
    let row = output.shape[axis] * inner;
    Box::new(Concat::<V> {
        parts: site.node.inputs.iter().map(part).collect(),
        row,
        rows: output.count() / row,
        vector: PhantomData,
    })
}

struct Part {
    run: usize,
    conversion: Conversion,
}

/// Each row of the output is a run from every input.
struct Concat<V> {
    parts: Vec<Part>,
    row: usize,
    rows: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for Concat<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_ranges::<V>(self.rows, self.row.div_ceil(4), |own, _| {
            for rows in pieces(own, (PIECE / self.row).max(1)) {
                let mut at = rows.start * self.row;
                for (&input, &Part { run, conversion }) in call.inputs.iter().zip(&self.parts) {
                    let (from, to) =
                        (conversion.from.at(input, rows.start * run), conversion.to.at(call.outputs[0], at));
                    // SAFETY: by the caller; the rows are the task's own.
                    unsafe { conversion.rows::<V>(from, to, [rows.len(), run], [run, self.row]) };
                    at += run;
                }
            }
        });
        Ok(())
    }
}

pub fn to_channels_last<V: Vector>(site: Site<'_>, offsets: &[isize]) -> Option<Box<dyn Kernel>> {
    let (input, output) = (site.input(0), site.output(0));
    let suits = input.shape == output.shape
        && (input.layout, input.dtype, output.layout) == (Layout::RowMajor, DType::F32, Layout::ChannelsLast)
        && offsets.iter().all(|&offset| offset == 0)
        && site.node.epilogue.is_empty();
    let [images, channels, height, width] = input.shape[..].try_into().ok().filter(|_| suits)?;
    let conversion = Conversion::new(Format::F32, Format::of(site, site.node.outputs[0]));
    let piece = (PIECE / channels).max(1).next_multiple_of(LINE);
    Some(Box::new(ToChannelsLast::<V> {
        images,
        channels,
        pixels: height * width,
        piece,
        conversion,
        vector: PhantomData,
    }))
}

struct ToChannelsLast<V> {
    images: usize,
    channels: usize,
    pixels: usize,
    /// In pixels.
    piece: usize,
    conversion: Conversion,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for ToChannelsLast<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.piece * self.channels }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Self { images, channels, pixels, piece, conversion, .. } = *self;
        let across = pixels.div_ceil(piece);
        call.parallel_ranges::<V>(
            images * across,
            piece.min(pixels) * channels,
            #[inline(always)]
            |part, scratch| {
                for index in part {
                    let (start, first) = (index / across * pixels * channels, index % across * piece);
                    let (from, count) =
                        (Matrix { start: call.inputs[0] + start + first, stride: pixels }, piece.min(pixels - first));
                    // SAFETY: by the caller; the scratch has room for a piece, and the pixels are the task's own.
                    unsafe {
                        transpose::<V>(from, 0..channels, 0..count, &Epilogue::plain(scratch), channels);
                        conversion.run::<V>(
                            scratch,
                            conversion.to.at(call.outputs[0], start + first * channels),
                            count * channels,
                        );
                    }
                }
            },
        );
        Ok(())
    }
}
