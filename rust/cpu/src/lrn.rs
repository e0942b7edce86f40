//! Local response normalisation across the channels of channels-last images, and its gradient.
//!
//! What is summed over neighbouring channels is first written to rows with zeros between them, so that a window is a
//! few unaligned loads. Several pixels go through each phase together: a load that straddles fresh stores would stall.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::Lrn;

use crate::kernel::{Call, Kernel, Ptr, Scratch, Site, pieces};
use crate::simd::{self, Vector, math};

const BATCH_ELEMENTS: usize = 1024;

pub fn compile<V: Vector>(site: Site<'_>, parameters: Lrn) -> Box<dyn Kernel> {
    let channels = site.input(0).shape[1];
    let reach = (parameters.size / 2).min(channels - 1);
    let margin = reach.next_multiple_of(V::LANES);
    let row = channels.next_multiple_of(V::LANES) + margin;
    Box::new(Normalise::<V> {
        parameters,
        pixels: site.input(0).count() / channels,
        channels,
        reach,
        margin,
        row,
        batch: (BATCH_ELEMENTS / row).max(2),
        vector: PhantomData,
    })
}

struct Normalise<V> {
    parameters: Lrn,
    pixels: usize,
    channels: usize,
    reach: usize,
    /// The zeros before each row of the scratch, and the distance between rows.
    margin: usize,
    row: usize,
    /// The pixels that go through a phase together.
    batch: usize,
    vector: PhantomData<V>,
}

/// Evaluates the body for each vector of some pixels, with its offsets in the tensors and in the scratch, and the
/// number of elements from there to the end of the pixel.
macro_rules! for_each_vector {
    ($kernel:ident, $pixels:ident, |$at:ident, $place:ident, $count:ident| $body:block) => {
        for (index, pixel) in $pixels.clone().enumerate() {
            let mut channel = 0;
            while channel < $kernel.channels {
                let ($at, $count) = (pixel * $kernel.channels + channel, $kernel.channels - channel);
                let $place = $kernel.margin + index * $kernel.row + channel;
                $body
                channel += V::LANES;
            }
        }
    };
}

impl<V: Vector> Normalise<V> {
    #[inline(always)]
    fn plane(&self) -> usize {
        self.margin + self.batch * self.row
    }

    #[inline(always)]
    unsafe fn window_sum(&self, plane: Ptr, place: usize) -> V {
        let first = plane + (place - self.reach);
        // SAFETY: a margin lies on both sides of each row.
        unsafe {
            let mut sum = V::load(first);
            for pair in 0..self.reach {
                sum = sum + (V::load(first + 2 * pair + 1) + V::load(first + 2 * pair + 2));
            }
            sum
        }
    }

    /// `scale ^ -beta`, and that over `scale`.
    #[inline(always)]
    unsafe fn factors(&self, squares: Ptr, place: usize) -> (V, V) {
        let Lrn { size, alpha, beta, k } = self.parameters;
        // SAFETY: by the caller.
        let scale = unsafe { self.window_sum(squares, place) }.mul_add(V::splat(alpha / size as f32), V::splat(k));
        let inverse = V::splat(1.0) / scale;
        // Nearly every net has this exponent.
        let factor = if beta == 0.75 {
            let root = inverse.sqrt();
            root * root.sqrt()
        } else {
            math::pow(scale, V::splat(-beta))
        };
        (factor, factor * inverse)
    }

    #[inline(always)]
    unsafe fn normalise(&self, call: &Call<'_>, part: Range<usize>, scratch: Ptr) {
        let (squares, ratios, direct) = (scratch, scratch + self.plane(), scratch + 2 * self.plane());
        let (input, epilogue) = (call.inputs[0], call.epilogue);
        let Lrn { size, alpha, beta, .. } = self.parameters;
        let slope = V::splat(-2.0 * alpha * beta / size as f32);
        // SAFETY: the caller vouches for the pixels and for three planes of scratch.
        unsafe {
            simd::fill::<V>(scratch, 2 * self.plane(), 0.0);
            for pixels in pieces(part, self.batch) {
                for_each_vector!(self, pixels, |at, place, count| {
                    let x = V::load_up_to(input + at, count);
                    (x * x).store(squares + place);
                });
                let Some(&gradient) = call.inputs.get(1) else {
                    for_each_vector!(self, pixels, |at, place, count| {
                        (input + at + BATCH_ELEMENTS).prefetch();
                        epilogue.store(at, V::load_up_to(input + at, count) * self.factors(squares, place).0, count);
                    });
                    continue;
                };
                for_each_vector!(self, pixels, |at, place, count| {
                    (input + at + BATCH_ELEMENTS).prefetch();
                    let (x, dy) = (V::load_up_to(input + at, count), V::load_up_to(gradient + at, count));
                    let (factor, over_scale) = self.factors(squares, place);
                    (dy * factor).store(direct + place);
                    (dy * x * over_scale).store_up_to(ratios + place, count);
                });
                for_each_vector!(self, pixels, |at, place, count| {
                    let through_scales = self.window_sum(ratios, place) * V::load_up_to(input + at, count);
                    epilogue.store(at, through_scales.mul_add(slope, V::load(direct + place)), count);
                });
            }
        }
    }
}

impl<V: Vector> Kernel for Normalise<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: 3 * self.plane() }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_ranges::<V>(
            self.pixels,
            2 * self.channels,
            #[inline(always)]
            // SAFETY: by the caller; the pixels are the task's own.
            |part, scratch| unsafe { self.normalise(call, part, scratch) },
        );
        Ok(())
    }
}
