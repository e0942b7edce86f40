//! Softmax along an axis.

use std::marker::PhantomData;

use ferrocaffe_engine::{Result, shape};

use crate::kernel::{Call, Kernel, Ptr, Site, pieces};
use crate::simd::{MAX_LANES, Vector, math};

/// So many vectors are summed before they join the total, which keeps a long sum accurate.
const SHORT_SUM: usize = 64;

/// A line of at most so many neighbours would leave its vector mostly idle, as with a detector's scores.
const FEW_CLASSES: usize = 12;

pub fn compile<V: Vector>(site: Site<'_>, axis: usize) -> Box<dyn Kernel> {
    Box::new(Softmax::<V> { sizes: shape::around(&site.input(0).shape, axis), vector: PhantomData })
}

struct Softmax<V> {
    sizes: [usize; 3],
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for Softmax<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let [outer, classes, inner] = self.sizes;
        let (input, output, vectors) = (call.inputs[0], call.outputs[0], inner.div_ceil(V::LANES));
        if inner == 1 && classes <= FEW_CLASSES && outer > classes {
            call.parallel_ranges::<V>(
                outer.div_ceil(V::LANES),
                (16 + 2 * V::LANES) * classes,
                #[inline(always)]
                |part, _| {
                    for some in pieces(part.start * V::LANES..outer.min(part.end * V::LANES), V::LANES) {
                        let at = some.start * classes;
                        // SAFETY: by the caller; the lines are the task's own.
                        unsafe { short_lines::<V>(input + at, output + at, classes, some.len()) };
                    }
                },
            );
            return Ok(());
        }
        call.parallel_ranges::<V>(
            outer * vectors,
            if inner == 1 { 50 + 2 * classes } else { 16 * classes },
            #[inline(always)]
            |part, _| {
                for index in part {
                    let position = index % vectors * V::LANES;
                    let at = index / vectors * classes * inner + position;
                    // SAFETY: by the caller; the lines are the task's own.
                    unsafe {
                        match inner {
                            1 => one_line::<V>(input + at, output + at, classes),
                            _ => lines::<V>(input + at, output + at, classes, inner, inner - position),
                        }
                    }
                }
            },
        );
        Ok(())
    }
}

/// A line whose elements are neighbours.
#[inline(always)]
unsafe fn one_line<V: Vector>(input: Ptr, output: Ptr, classes: usize) {
    let lowest = V::splat(f32::NEG_INFINITY);
    let lanes = V::from_array(std::array::from_fn(|lane| lane as f32));
    // SAFETY: the caller vouches for the line.
    unsafe {
        let mut greatest = lowest;
        for piece in pieces(0..classes, V::LANES) {
            let values = V::load_up_to(input + piece.start, piece.len());
            greatest = greatest.max(V::splat(piece.len() as f32).if_greater(lanes, values, lowest));
        }
        let greatest: [f32; MAX_LANES] = greatest.to_array();
        let greatest = V::splat(greatest[..V::LANES].iter().copied().fold(f32::NEG_INFINITY, f32::max));
        let mut total = 0.0;
        for stretch in pieces(0..classes, SHORT_SUM * V::LANES) {
            let mut sum = V::zero();
            for piece in pieces(stretch, V::LANES) {
                let weights = math::exp(V::load_up_to(input + piece.start, piece.len()) - greatest);
                weights.store_up_to(output + piece.start, piece.len());
                sum = sum + V::splat(piece.len() as f32).if_greater(lanes, weights, V::zero());
            }
            total += f64::from(sum.sum());
        }
        for piece in pieces(0..classes, V::LANES) {
            let at = output + piece.start;
            (V::load_up_to(at, piece.len()) / V::splat(total as f32)).store_up_to(at, piece.len());
        }
    }
}

/// Up to a vector of lines that follow each other. They are put side by side.
#[inline(always)]
unsafe fn short_lines<V: Vector>(input: Ptr, output: Ptr, classes: usize, count: usize) {
    let mut transposed = [0.0; FEW_CLASSES * MAX_LANES];
    let transposed = Ptr(transposed.as_mut_ptr());
    // SAFETY: the caller vouches for the lines, and `transposed` has a vector for each class.
    unsafe {
        for class in 0..classes {
            (0..count)
                .for_each(|line| (transposed + class * V::LANES + line).write((input + line * classes + class).read()));
        }
        lines::<V>(transposed, transposed, classes, V::LANES, V::LANES);
        for class in 0..classes {
            (0..count).for_each(|line| {
                (output + line * classes + class).write((transposed + class * V::LANES + line).read())
            });
        }
    }
}

/// Up to a vector of lines side by side.
#[inline(always)]
unsafe fn lines<V: Vector>(input: Ptr, output: Ptr, classes: usize, stride: usize, count: usize) {
    // SAFETY: the caller vouches for the lines.
    unsafe {
        let (mut greatest, mut total) = (V::splat(f32::NEG_INFINITY), V::zero());
        for class in 0..classes {
            greatest = greatest.max(V::load_up_to(input + class * stride, count));
        }
        for stretch in pieces(0..classes, SHORT_SUM) {
            let mut sum = V::zero();
            for class in stretch {
                let weights = math::exp(V::load_up_to(input + class * stride, count) - greatest);
                weights.store_up_to(output + class * stride, count);
                sum = sum + weights;
            }
            total = total + sum;
        }
        for class in 0..classes {
            let at = output + class * stride;
            (V::load_up_to(at, count) / total).store_up_to(at, count);
        }
    }
}
