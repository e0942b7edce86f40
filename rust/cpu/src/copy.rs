//! Cropping, padding, changes of layout, and concatenation.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::ir::{Layout, Tensor};
use ferrocaffe_engine::{Result, shape};

use crate::kernel::{Call, Kernel, Ptr, Site, pieces};
use crate::simd::{self, MAX_LANES, Vector};
use crate::transpose::transpose_all;

/// Long rows are shared among threads in pieces of this length.
const PIECE: usize = 4096;

pub fn window<V: Vector>(site: Site<'_>, offsets: &[isize]) -> Box<dyn Kernel> {
    let (input, output) = (site.input(0), site.output(0));
    if input.shape == output.shape && input.layout != output.layout && offsets.iter().all(|&offset| offset == 0) {
        let (images, channels, pixels) = (input.shape[0], input.shape[1], input.shape[2] * input.shape[3]);
        let sizes =
            if input.layout == Layout::RowMajor { [images, channels, pixels] } else { [images, pixels, channels] };
        return Box::new(ChangeLayout::<V> { sizes, vector: PhantomData });
    }
    strided::<V>(&input.shape, &input.strides(), offsets, output)
}

pub fn permute<V: Vector>(site: Site<'_>, order: &[usize]) -> Box<dyn Kernel> {
    let (input, output) = (site.input(0), site.output(0));
    // If two runs of axes swap places, it is a transposition of matrices.
    let kept = (0..order.len()).take_while(|&axis| order[axis] == axis).count();
    let split = order.get(kept).copied().unwrap_or(kept);
    if order[kept..].iter().copied().eq((split..order.len()).chain(kept..split)) {
        let sizes = [0..kept, kept..split, split..order.len()].map(|axes| shape::count(&input.shape[axes]));
        return Box::new(ChangeLayout::<V> { sizes, vector: PhantomData });
    }
    strided::<V>(&output.shape, &input.permuted_strides(order), &vec![0; order.len()], output)
}

/// A window of an input with these sizes and strides.
fn strided<V: Vector>(sizes: &[usize], strides: &[usize], offsets: &[isize], output: &Tensor) -> Box<dyn Kernel> {
    let mut loops: Vec<Loop> = vec![Loop { size: 1, inside: 0..1, stride: 0 }];
    let mut start = 0;
    for axis in output.axis_order() {
        let (size, offset) = (output.shape[axis], offsets[axis]);
        let clip = |position: isize| position.clamp(0, size as isize) as usize;
        let inside = clip(-offset)..clip(sizes[axis] as isize - offset);
        let next = Loop { size, inside, stride: strides[axis] };
        start += offset.clamp(0, sizes[axis] as isize) as usize * next.stride;
        match loops.last_mut() {
            _ if next.inside == (0..1) && size == 1 => {}
            Some(outer) if next.inside == (0..size) && (outer.stride == size * next.stride || outer.size == 1) => {
                let inside = outer.inside.start * size..outer.inside.end * size;
                *outer = Loop { size: outer.size * size, inside, stride: next.stride };
            }
            _ => loops.push(next),
        }
    }
    let row = loops.remove(loops.len() - 1);
    Box::new(Window::<V> { loops, row, start, vector: PhantomData })
}

struct ChangeLayout<V> {
    sizes: [usize; 3],
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for ChangeLayout<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        // SAFETY: by the caller.
        unsafe { transpose_all::<V>(call, call.inputs[0], self.sizes) };
        Ok(())
    }
}

/// A loop over the output, its iterations that lie inside the input, and how far the input moves with each.
struct Loop {
    size: usize,
    inside: Range<usize>,
    stride: usize,
}

struct Window<V> {
    loops: Vec<Loop>,
    row: Loop,
    /// The input's offset at the first such iteration of every loop.
    start: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Window<V> {
    /// Where the inside of a row starts in the input, unless the whole row is padding.
    #[inline(always)]
    fn source(&self, mut row: usize) -> Option<usize> {
        let mut offset = self.start;
        for Loop { size, inside, stride } in self.loops.iter().rev() {
            let iteration = Some(row % size).filter(|iteration| inside.contains(iteration))?;
            offset += (iteration - inside.start) * stride;
            row /= size;
        }
        Some(offset)
    }

    #[inline(always)]
    unsafe fn copy(&self, call: &Call<'_>, row: usize, piece: Range<usize>) {
        let Loop { size, ref inside, stride } = self.row;
        let epilogue = call.epilogue.at(row * size);
        let source = self.source(row);
        let clip = |position: usize| if source.is_some() { position.clamp(piece.start, piece.end) } else { piece.end };
        let copied = clip(inside.start)..clip(inside.end);
        let from = call.inputs[0] + source.unwrap_or(0) + copied.start.saturating_sub(inside.start) * stride;
        // SAFETY: the caller vouches for the piece, and only the inside is read.
        unsafe {
            for zeros in [piece.start..copied.start, copied.end..piece.end] {
                epilogue.store_run::<V>(zeros.start, None, zeros.len());
            }
            if stride == 1 {
                return epilogue.store_run::<V>(copied.start, Some(from), copied.len());
            }
            for some in pieces(0..copied.len(), V::LANES) {
                let mut lanes = [0.0; MAX_LANES];
                for (lane, index) in lanes.iter_mut().zip(some.clone()) {
                    *lane = (from + index * stride).read();
                }
                epilogue.store(copied.start + some.start, V::from_array(lanes), some.len());
            }
        }
    }
}

impl<V: Vector> Kernel for Window<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let rows: usize = self.loops.iter().map(|level| level.size).product();
        let row_pieces = self.row.size.div_ceil(PIECE);
        call.parallel_ranges::<V>(
            rows * row_pieces,
            20 + self.row.size.min(PIECE) / 2,
            #[inline(always)]
            |part, _| {
                for index in part {
                    let start = index % row_pieces * PIECE;
                    // SAFETY: by the caller; the piece is the task's own.
                    unsafe { self.copy(call, index / row_pieces, start..self.row.size.min(start + PIECE)) };
                }
            },
        );
        Ok(())
    }
}

pub fn concat<V: Vector>(site: Site<'_>, axis: usize) -> Box<dyn Kernel> {
    let output: &Tensor = site.output(0);
    let inner = output.strides()[axis];
    let runs: Vec<usize> = (0..site.node.inputs.len()).map(|index| site.input(index).shape[axis] * inner).collect();
    Box::new(Concat::<V> { row: runs.iter().sum(), runs, count: output.count(), vector: PhantomData })
}

/// Each row of the output is a run from every input.
struct Concat<V> {
    runs: Vec<usize>,
    row: usize,
    count: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for Concat<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let output: Ptr = call.outputs[0];
        call.parallel_ranges::<V>(
            self.count,
            1,
            #[inline(always)]
            |part, _| {
                for row in part.start / self.row..part.end.div_ceil(self.row) {
                    let mut at = row * self.row;
                    for (&input, &run) in call.inputs.iter().zip(&self.runs) {
                        let own = at.max(part.start)..part.end.min(at + run);
                        if !own.is_empty() {
                            // SAFETY: by the caller; the elements lie in this input's run and in the task's part.
                            unsafe {
                                simd::copy::<V>(input + row * run + (own.start - at), output + own.start, own.len())
                            };
                        }
                        at += run;
                    }
                }
            },
        );
        Ok(())
    }
}
