//! Gaussian filtering in a space of features, on the permutohedral lattice of Adams, Baek and Davis (2010).
//!
//! Each point is spread over the vertices of the simplex around it, those are blurred along each of the lattice's
//! directions, and the points are read back. CRF-as-RNN's weights were trained with this very approximation.

use std::collections::HashMap;

use ferrocaffe_proto::headroom;

use crate::Result;
use crate::memory::try_zeros;

/// The vertices of a simplex for five features.
const MOST_VERTICES: usize = 6;
/// Keeps the coordinates of wild features within an integer.
const FARTHEST: f32 = 1e6;

type Key = [i32; MOST_VERTICES];

/// A vertex of a point's simplex. Index 0 is no vertex, and always holds zeros.
#[derive(Clone, Copy, Default)]
struct Share {
    vertex: u32,
    weight: f32,
}

pub(super) struct Lattice {
    /// The number of vertices of a simplex, and of directions.
    order: usize,
    shares: Vec<Share>,
    /// For each direction, each vertex's two neighbours.
    neighbours: Vec<Vec<[u32; 2]>>,
    /// For each point, the inverse of what filtering ones gives.
    norms: Vec<f32>,
}

impl Lattice {
    /// The features are in units of the Gaussian's standard deviation.
    pub fn new<const D: usize>(points: usize, features: impl Fn(usize) -> [f32; D]) -> Result<Self> {
        let order = D + 1;
        let mut shares = headroom::try_with_capacity(points * order)?;
        let mut indices = HashMap::<Key, u32>::new();
        for point in 0..points {
            indices.try_reserve(order).map_err(|_| headroom::shortage(indices.len() * size_of::<Key>()))?;
            shares.extend(simplex(features(point)).map(|(key, weight)| {
                let next = indices.len() as u32 + 1;
                Share { vertex: *indices.entry(key).or_insert(next), weight }
            }));
        }
        let mut neighbours = Vec::new();
        for direction in 0..order {
            let mut pairs = headroom::try_with_capacity(indices.len() + 1)?;
            pairs.resize(indices.len() + 1, [0; 2]);
            for (key, &index) in &indices {
                pairs[index as usize] = [-1, 1].map(|sign| {
                    let mut key = *key;
                    key[..order].iter_mut().for_each(|coordinate| *coordinate += sign);
                    key[direction] -= sign * order as i32;
                    indices.get(&key).copied().unwrap_or(0)
                });
            }
            neighbours.push(pairs);
        }
        let (mut lattice, mut ones) = (Self { order, shares, neighbours, norms: Vec::new() }, try_zeros(points)?);
        ones.fill(1.0);
        lattice.norms = lattice.spread(&ones, 1, false)?;
        lattice.norms.iter_mut().for_each(|norm| *norm = (*norm + 1e-20).recip());
        Ok(lattice)
    }

    /// The weighted mean around each point. `values` has a row of this width for each.
    pub fn filter(&self, values: &[f32], width: usize) -> Result<Vec<f32>> {
        Ok(self.normalised(self.spread(values, width, false)?, width))
    }

    /// The transpose of [`Lattice::filter`].
    pub fn filter_transposed(&self, values: Vec<f32>, width: usize) -> Result<Vec<f32>> {
        self.spread(&self.normalised(values, width), width, true)
    }

    fn normalised(&self, mut values: Vec<f32>, width: usize) -> Vec<f32> {
        for (row, norm) in values.chunks_exact_mut(width).zip(&self.norms) {
            row.iter_mut().for_each(|value| *value *= norm);
        }
        values
    }

    fn spread(&self, values: &[f32], width: usize, transposed: bool) -> Result<Vec<f32>> {
        let size = self.neighbours[0].len() * width;
        let (mut vertices, mut blurred, mut result) = (try_zeros(size)?, try_zeros(size)?, try_zeros(values.len())?);
        let row = |vertex: u32| vertex as usize * width..(vertex as usize + 1) * width;
        for (values, shares) in values.chunks_exact(width).zip(self.shares.chunks_exact(self.order)) {
            shares.iter().for_each(|share| add_scaled(&mut vertices[row(share.vertex)], values, share.weight));
        }
        for turn in 0..self.order {
            let pairs = &self.neighbours[if transposed { self.order - 1 - turn } else { turn }];
            blurred.copy_from_slice(&vertices);
            for (sum, pair) in blurred.chunks_exact_mut(width).zip(pairs) {
                pair.iter().for_each(|&neighbour| add_scaled(sum, &vertices[row(neighbour)], 0.5));
            }
            std::mem::swap(&mut vertices, &mut blurred);
        }
        for (sum, shares) in result.chunks_exact_mut(width).zip(self.shares.chunks_exact(self.order)) {
            shares.iter().for_each(|share| add_scaled(sum, &vertices[row(share.vertex)], share.weight));
        }
        Ok(result)
    }
}

pub(super) fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

/// The vertices around a point, with its barycentric weights.
fn simplex<const D: usize>(features: [f32; D]) -> impl Iterator<Item = (Key, f32)> {
    let (order, side) = (D as i32 + 1, (D + 1) as f32);
    // The point within the plane of coordinates that sum to zero, scaled so that one blur is one deviation.
    let (mut lifted, mut rest) = ([0.0_f32; MOST_VERTICES], 0.0);
    for axis in (1..=D).rev() {
        let feature = if features[axis - 1].is_nan() { 0.0 } else { features[axis - 1].clamp(-FARTHEST, FARTHEST) };
        let scaled = feature * side * (2.0 / (3 * axis * (axis + 1)) as f32).sqrt();
        lifted[axis] = rest - axis as f32 * scaled;
        rest += scaled;
    }
    lifted[0] = rest;

    // The nearest multiples of the order, moved back into the plane along the axes where they are farthest off.
    let mut base: Key = lifted.map(|coordinate| (coordinate / side).round_ties_even() as i32 * order);
    let excess = base.iter().sum::<i32>() / order;
    let mut by_residue: [usize; MOST_VERTICES] = std::array::from_fn(|axis| axis);
    let residue = |base: &Key, axis: usize| lifted[axis] - base[axis] as f32;
    by_residue[..=D].sort_by(|&a, &b| residue(&base, b).total_cmp(&residue(&base, a)));
    let (mut ranks, mut weights) = (Key::default(), [0.0; MOST_VERTICES + 1]);
    for (rank, &axis) in by_residue[..=D].iter().enumerate() {
        let rank = rank as i32 + excess;
        base[axis] -= rank.div_euclid(order) * order;
        ranks[axis] = rank.rem_euclid(order);
        let (share, vertex) = (residue(&base, axis) / side, D - ranks[axis] as usize);
        weights[vertex] += share;
        weights[vertex + 1] -= share;
    }
    weights[0] += 1.0 + weights[D + 1];
    (0..order).map(move |vertex| {
        let mut key = Key::default();
        for axis in 0..=D {
            key[axis] = base[axis] + vertex - if ranks[axis] + vertex >= order { order } else { 0 };
        }
        (key, weights[vertex as usize])
    })
}
