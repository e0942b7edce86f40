//! The forward pass of F(4x4, 3x3) over so few tiles that the filter is its largest operand.
//!
//! Fetching a transformed filter would take longer than transforming it. So the filter is read in place, and each row of
//! points of a small slice is made in L1 just before it is multiplied.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;

use super::output::Destination;
use super::tiles::{Images, Planes, Source, Tiles};
use super::transforms::{evaluate, weight};
use crate::conv::Geometry;
use crate::conv::filter::Filter;
use crate::gemm::Region;
use crate::kernel::{Call, Kernel, LINE, Ptr, Scratch, Site, pieces};
use crate::mixed::Requantizer;
use crate::simd::{Vector, load_strip, store_strip, unroll};
use crate::transpose::load_columns;

const T: usize = 4;
const R: usize = 3;
const A: usize = 6;

const MIN_TILES: usize = 4;
const MAX_TILES: usize = 24;

/// Tiles are multiplied in multiples of this.
const UNIT: usize = 4;

/// The source channels of a slice. With few tiles the transforms take longest, and half as many keep them in L1.
const SLICE: usize = 32;

pub fn suits<V: Vector>(site: Site<'_>, Geometry { batch, groups, filters, rows, columns, .. }: Geometry) -> bool {
    let tiles = batch * rows.output.div_ceil(T) * columns.output.div_ceil(T);
    V::LANES >= 8
        && (MIN_TILES..=MAX_TILES).contains(&tiles)
        && 2 * batch * rows.output * columns.output > tiles * T * T
        && 2 * groups * filters >= V::LANES * site.threads
        && site.has_stored_filter()
}

pub fn compile<V: Vector>(site: Site<'_>, geometry: Geometry) -> Box<dyn Kernel> {
    let Geometry { batch, groups, channels, filters, rows, columns } = geometry;
    let sources =
        Images { height: rows.input, width: columns.input, pixel: groups * channels, pad: [rows.pad, columns.pad] };
    let results = Images { height: rows.output, width: columns.output, pixel: groups * filters, pad: [0; 2] };
    let strips = groups * filters.div_ceil(2 * V::LANES);
    let is_wide = filters > V::LANES && (strips.is_multiple_of(site.threads) || strips >= 4 * site.threads);
    Box::new(FewTiles::<V> {
        filter: Filter::new(geometry, false),
        sources,
        results,
        tiles: Tiles::new(batch, &results, T),
        width: if is_wide { 2 * V::LANES } else { V::LANES },
        requantizer: Requantizer::new(site),
    })
}

struct FewTiles<V> {
    filter: Filter<V>,
    sources: Images,
    results: Images,
    tiles: Tiles,
    /// The filters of a task's strip.
    width: usize,
    requantizer: Requantizer,
}

impl<V: Vector> Kernel for FewTiles<V> {
    /// A thread has a slice's taps, a row of its points, and the products; or before that, zeros.
    fn scratch(&self) -> Scratch {
        let Geometry { groups, channels, .. } = self.filter.geometry;
        let per_thread = (R * R + A) * SLICE * self.width + A * A * self.planes(Ptr::NULL, self.width).plane;
        Scratch {
            shared: groups * A * A * self.planes(Ptr::NULL, channels).plane,
            per_thread: per_thread.max(channels),
        }
    }

    fn takes_factors(&self) -> bool {
        true
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let (Geometry { groups, channels, filters, .. }, tiles) = (self.filter.geometry, self.tiles);
        call.parallel_ranges::<V>(tiles.count, groups * A * A * channels / 2, |range, zeros| {
            // SAFETY: by the caller; these rows of the planes are the task's own.
            unsafe {
                zeros.0.write_bytes(0, channels);
                for group in 0..groups {
                    let all = self.inputs(call, group);
                    let source = Source {
                        start: call.inputs[0] + group * channels,
                        channels,
                        zeros,
                        tiles,
                        range: range.clone(),
                    };
                    self.sources.transform_input::<V, A, false>(
                        &source,
                        Planes { start: all.start + range.start * all.row, ..all },
                    );
                }
            }
        });
        let strips = filters.div_ceil(self.width);
        call.parallel_ranges::<V>(groups * strips, tiles.count * A * A * channels, |part, scratch| {
            for (group, first) in part.map(|index| (index / strips, index % strips * self.width)) {
                let own = first..filters.min(first + self.width);
                // SAFETY: by the caller; these channels of the output are the task's own.
                unsafe {
                    match own.len() > V::LANES {
                        true => self.strip::<2>(call, group, own, scratch),
                        false => self.strip::<1>(call, group, own, scratch),
                    }
                }
            }
        });
        Ok(())
    }
}

impl<V: Vector> FewTiles<V> {
    /// The rows beyond the last tile hold anything, and their products are not stored.
    fn planes(&self, start: Ptr, channels: usize) -> Planes {
        // Odd numbers of lines spread the rows and the planes over the cache.
        let row = if channels > 4 * LINE {
            (channels.div_ceil(LINE) | 1) * LINE
        } else {
            channels.next_multiple_of(V::LANES)
        };
        Planes { start, plane: ((self.tiles.count.next_multiple_of(UNIT) * row).div_ceil(LINE) | 1) * LINE, row }
    }

    fn inputs(&self, call: &Call<'_>, group: usize) -> Planes {
        let planes = self.planes(call.shared, self.filter.sources);
        Planes { start: planes.start + group * A * A * planes.plane, ..planes }
    }

    unsafe fn strip<const N: usize>(&self, call: &Call<'_>, group: usize, own: Range<usize>, taps: Ptr) {
        let (Geometry { channels, filters, .. }, width) = (self.filter.geometry, N * V::LANES);
        let points = taps + R * R * SLICE * width;
        let (inputs, products) = (self.inputs(call, group), self.planes(points + A * SLICE * width, width));
        for slice in pieces(0..channels, if self.tiles.count <= 2 * UNIT { SLICE / 2 } else { SLICE }) {
            let next = match slice.end < channels {
                true => [own.clone(), slice.end..channels],
                false => [own.end..own.end + self.width, 0..channels],
            };
            let next = self.filter.region(call.inputs[1], group, next);
            let inputs = Planes { start: inputs.start + slice.start, ..inputs };
            let (tiles, depth, is_first) = (self.tiles.count.next_multiple_of(UNIT), slice.len(), slice.start == 0);
            let work = Slice::<V, N> { inputs, products, points, tiles, depth, is_first, next, vector: PhantomData };
            // SAFETY: by the caller; the scratch has its parts.
            unsafe {
                work.transpose(self.filter.region(call.inputs[1], group, [own.clone(), slice]), taps);
                unroll!(A, |Y| {
                    work.transform::<Y>(taps);
                    work.multiply(Y);
                });
            }
        }
        let destination =
            Destination { images: self.results, tiles: self.tiles, writer: self.requantizer.writer(&call.epilogue) };
        let own = group * filters + own.start..group * filters + own.end;
        // SAFETY: by the caller.
        unsafe { destination.store::<V, T, A, false>(call, products, 0..self.tiles.count, own) };
    }
}

/// Some source channels of a strip of `N` vectors of filters.
#[derive(Clone, Copy)]
struct Slice<V, const N: usize> {
    inputs: Planes,
    products: Planes,
    /// One row of the transformed filter, without the factors of the interpolation.
    points: Ptr,
    tiles: usize,
    depth: usize,
    is_first: bool,
    /// The weights of the next slice. Each loop over the channels prefetches a filter's.
    next: Region,
    vector: PhantomData<V>,
}

impl<V: Vector, const N: usize> Slice<V, N> {
    /// Makes a row of filters for each channel and tap.
    unsafe fn transpose(self, weights: Region, taps: Ptr) {
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller, who has room for whole squares.
            move || unsafe {
                for j in 0..N {
                    let (start, filters) = (weights.start + j * V::LANES * weights.stride, weights.rows - j * V::LANES);
                    for some in pieces(0..weights.length, V::LANES) {
                        let square = load_columns::<V>(start + some.start, weights.stride, filters, some.len());
                        for row in 0..V::LANES {
                            square[row].store(taps + ((some.start + row) * N + j) * V::LANES);
                        }
                    }
                }
            },
        );
    }

    unsafe fn transform<const Y: usize>(self, taps: Ptr) {
        let width = N * V::LANES;
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            move || unsafe {
                for channel in 0..self.depth {
                    for j in 0..N {
                        (self.next.start + (Y * N + j) * self.next.stride + channel * R * R).prefetch();
                        let mut row = [V::zero(); R];
                        for x in 0..R {
                            let top = taps + (channel * R * R + x) * width + j * V::LANES;
                            let column = [V::load(top), V::load(top + R * width), V::load(top + 2 * R * width)];
                            row[x] = evaluate::<V, R, A>(column)[Y % A];
                        }
                        let row = evaluate::<V, R, A>(row);
                        for x in 0..A {
                            row[x].store(self.points + (channel * A + x) * width + j * V::LANES);
                        }
                    }
                }
            },
        );
    }

    unsafe fn multiply(self, y: usize) {
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            move || unsafe {
                for x in 0..A {
                    let mut first = 0;
                    while V::REGISTERS == 32 && first + 2 * UNIT <= self.tiles {
                        self.tile::<{ 2 * UNIT }>([y, x], first);
                        first += 2 * UNIT;
                    }
                    while first < self.tiles {
                        self.tile::<UNIT>([y, x], first);
                        first += UNIT;
                    }
                }
            },
        );
    }

    /// Adds to the products of `M` tiles at one point.
    #[inline(always)]
    unsafe fn tile<const M: usize>(&self, [y, x]: [usize; 2], first: usize) {
        let (Self { inputs, products, next, .. }, point, width) = (*self, y * A + x, N * V::LANES);
        let (left, right) = (inputs.start + point * inputs.plane + first * inputs.row, self.points + x * width);
        let (to, ahead) = (
            products.start + point * products.plane + first * width,
            next.start + (A * N + point * (width - A * N) / (A * A)) * next.stride,
        );
        let mut sums = [[V::zero(); N]; M];
        // SAFETY: by the caller.
        unsafe {
            for i in 0..M {
                for line in 0..self.depth.div_ceil(LINE) {
                    (left + inputs.plane + i * inputs.row + line * LINE).prefetch_l1::<0>();
                }
            }
            for channel in 0..self.depth {
                (ahead + channel * R * R).prefetch();
                let weights = load_strip::<V, N>(right + channel * A * width, V::LANES);
                for i in 0..M {
                    let value = V::splat((left + i * inputs.row + channel).read());
                    for j in 0..N {
                        sums[i][j] = value.mul_add(weights[j], sums[i][j]);
                    }
                }
            }
            let factor = V::splat(weight::<A>(y) * weight::<A>(x));
            for i in 0..M {
                let before = if self.is_first { [V::zero(); N] } else { load_strip::<V, N>(to + i * width, V::LANES) };
                for j in 0..N {
                    sums[i][j] = sums[i][j].mul_add(factor, before[j]);
                }
                store_strip(sums[i], to + i * width, V::LANES);
            }
        }
    }
}
