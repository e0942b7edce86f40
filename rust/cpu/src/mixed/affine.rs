//! A formula on a narrow image that only scales, shifts and clamps each channel, such as a BatchNorm, a Scale and a ReLU
//! before a convolution. It becomes one multiply-add between the load and the store.

use std::marker::PhantomData;

use ferrocaffe_engine::ir::{Binary, DType, Formula, Layout, Term, Unary};
use ferrocaffe_engine::{Result, shape};

use super::format::{Format, Storage};
use crate::kernel::{Call, Kernel, LINE, Ptr, Scratch, Site, pieces, tasks_for};
use crate::simd::{Vector, for_each_strip, load_strip};
use crate::threads::share;

/// The elements whose strips are taken in turn, which stay in L1.
const PIECE: usize = 4096;

pub fn compile<V: Vector>(site: Site<'_>, formula: &Formula) -> Option<Box<dyn Kernel>> {
    let (node, output, terms) = (site.node, site.output(0), &formula.terms);
    let image = (0..node.inputs.len()).find(|&input| site.input(input).dtype.is_narrow())?;
    let is_of_channels = |input: usize| {
        let tensor = site.input(input);
        tensor.dtype == DType::F32 && (tensor.count() == 1 || tensor.shape == shape::per_channel(&output.shape))
    };
    let suits = node.outputs.len() == 1
        && [site.input(image), output]
            .iter()
            .all(|tensor| (&tensor.shape, tensor.layout) == (&output.shape, Layout::ChannelsLast))
        && (0..node.inputs.len()).all(|input| input == image || is_of_channels(input));
    let (mut result, mut bounds) = (suits.then(|| formula.results[0])?, [f32::NEG_INFINITY, f32::INFINITY]);
    let constant = |term: usize| {
        if let Term::Constant(value) = terms[term] { Some(value).filter(|value| !value.is_nan()) } else { None }
    };
    if let Term::Binary(Binary::Min, x, bound) = terms[result] {
        (result, bounds[1]) = (x, constant(bound)?);
    }
    match terms[result] {
        Term::Unary(Unary::Relu, x) => (result, bounds[0]) = (x, 0.0),
        Term::Binary(Binary::Max, x, bound) => (result, bounds[0]) = (x, constant(bound)?),
        _ => {}
    }
    // Whether each term depends on the image.
    let mut varies: Vec<bool> = Vec::new();
    for &term in &terms[..=result] {
        varies.push(match term {
            Term::Input(input) => input == image,
            Term::Constant(_) => false,
            Term::Binary(Binary::Add | Binary::Sub | Binary::Mul, a, b) if !(varies[a] && varies[b]) => {
                varies[a] || varies[b]
            }
            _ => return None,
        });
    }
    let (channels, terms) = (output.shape[1], terms[..=result].to_vec());
    let are_scalars = (0..node.inputs.len()).map(|input| site.input(input).count() == 1).collect();
    let [from, to] = [node.inputs[image], node.outputs[0]].map(|value| Format::of(site, value));
    Some(Box::new(Affine::<V> {
        terms,
        image,
        are_scalars,
        bounds,
        from,
        to,
        channels,
        pixels: output.count() / channels,
        vector: PhantomData,
    }))
}

struct Affine<V> {
    /// The last is the result, before it is clamped. No product has the image in both factors.
    terms: Vec<Term>,
    image: usize,
    are_scalars: Vec<bool>,
    bounds: [f32; 2],
    from: Format,
    to: Format,
    channels: usize,
    pixels: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for Affine<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: 2 * self.channels.next_multiple_of(LINE) + 2 * self.terms.len() * LINE }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let (this, padded) = (&*self, self.channels.next_multiple_of(LINE));
        let tasks = tasks_for(this.pixels * this.channels / 4, call.pool.threads()).min(call.pool.threads());
        call.parallel_for::<V>(
            tasks,
            #[inline(always)]
            // SAFETY: by the caller; the pixels are the task's own.
            |task, scratch| unsafe {
                let (factors, offsets) = (scratch, scratch + padded);
                this.prepare(call, factors, offsets, scratch + 2 * padded);
                for pixels in pieces(share(this.pixels, tasks, task), (PIECE / this.channels).max(4)) {
                    for_each_strip!(V, 0..this.channels, |N, first, last| {
                        let scaling = [load_strip::<V, N>(factors + first, last), load_strip(offsets + first, last)];
                        let (at, count) = (pixels.start * this.channels + first, pixels.len());
                        match (this.from.storage, this.to.storage) {
                            (Storage::Bf16 { is_native }, Storage::Codes) if N == 4 && last == V::LANES => this.strips(
                                [Storage::Bf16 { is_native }, Storage::Codes],
                                call,
                                scaling,
                                at,
                                count,
                                V::LANES,
                            ),
                            (from, to) => this.strips([from, to], call, scaling, at, count, last),
                        }
                    });
                }
            },
        );
        Ok(())
    }
}

impl<V: Vector> Affine<V> {
    /// Finds each channel's factor and offset, from raw values to raw values. Each term is such a pair too.
    #[inline(always)]
    unsafe fn prepare(&self, call: &Call<'_>, factors: Ptr, offsets: Ptr, room: Ptr) {
        let inverse = V::splat(self.to.scale.recip());
        for first in (0..self.channels).step_by(V::LANES) {
            let (mut factor, mut offset) = (V::zero(), V::zero());
            // SAFETY: by the caller.
            unsafe {
                for (index, &term) in self.terms.iter().enumerate() {
                    (factor, offset) = match term {
                        Term::Input(input) if input == self.image => {
                            (V::splat(self.from.scale), V::splat(-self.from.zero * self.from.scale))
                        }
                        Term::Input(input) if self.are_scalars[input] => {
                            (V::zero(), V::splat(call.inputs[input].read()))
                        }
                        Term::Input(input) => {
                            (V::zero(), V::load_up_to(call.inputs[input] + first, self.channels - first))
                        }
                        Term::Constant(value) => (V::zero(), V::splat(value)),
                        Term::Binary(function, a, b) => {
                            let (a, b) = (
                                load_strip::<V, 2>(room + 2 * a * LINE, V::LANES),
                                load_strip::<V, 2>(room + 2 * b * LINE, V::LANES),
                            );
                            match function {
                                Binary::Add => (a[0] + b[0], a[1] + b[1]),
                                Binary::Sub => (a[0] - b[0], a[1] - b[1]),
                                _ => (a[0].mul_add(b[1], a[1] * b[0]), a[1] * b[1]),
                            }
                        }
                        _ => (V::zero(), V::zero()),
                    };
                    factor.store(room + 2 * index * LINE);
                    offset.store(room + 2 * index * LINE + V::LANES);
                }
                (factor * inverse).store(factors + first);
                offset.mul_add(inverse, V::splat(self.to.zero)).store(offsets + first);
            }
        }
    }

    /// One strip of so many pixels.
    #[inline(always)]
    unsafe fn strips<const N: usize>(
        &self,
        [from, to]: [Storage; 2],
        call: &Call<'_>,
        [factors, offsets]: [[V; N]; 2],
        at: usize,
        count: usize,
        last: usize,
    ) {
        let [floor, ceiling] = self.bounds.map(|bound| bound / self.to.scale + self.to.zero);
        let (source, target, channels) = (call.inputs[self.image], call.outputs[0], self.channels);
        for at in (0..count).map(|pixel| at + pixel * channels) {
            // SAFETY: by the caller.
            unsafe {
                let mut strip = from.load::<V, N>(source.add_bytes(at * from.bytes()), last);
                for j in 0..N {
                    strip[j] = strip[j].mul_add(factors[j], offsets[j]).max(V::splat(floor)).min(V::splat(ceiling));
                }
                to.store(strip, target.add_bytes(at * to.bytes()), last);
            }
        }
    }
}
