//! Which sizes an export can leave free. The net itself tells: it is reshaped for a few other inputs, the probes, and
//! a size is known by its values in all of them. So no shape rule is written a second time.

use ferrocaffe_engine::{Net, Result, Shape};

/// What a probe changes a size to, as a factor and an addend. A net must accept the first; it may refuse the others.
const BATCH_PROBES: &[[(usize, usize); 1]] = &[[(2, 0)], [(3, 4)]];
const IMAGE_PROBES: &[[(usize, usize); 2]] =
    &[[(2, 0), (2, 0)], [(3, 0), (5, 0)], [(1, 13), (1, 6)], [(1, 2), (1, 7)], [(16, 0), (24, 0)]];

/// The size of an axis as the definition gives it, and then in each probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Size(Vec<usize>);

impl Size {
    pub fn defined(&self) -> usize {
        self.0[0]
    }

    pub fn fixed(&self) -> Option<usize> {
        self.0.iter().all(|&size| size == self.0[0]).then_some(self.0[0])
    }

    /// A size that is the same in all of this one's probes.
    pub fn constant(&self, size: usize) -> Size {
        Size(vec![size; self.0.len()])
    }

    pub fn times(&self, factors: &[Size]) -> Size {
        let product = |(probe, &size): (usize, &usize)| factors.iter().fold(size, |all, factor| all * factor.0[probe]);
        Size(self.0.iter().enumerate().map(product).collect())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Batch,
    Image,
    /// The values in a pass decide, as they do the number of detections.
    Computed,
}

/// Axes of some blobs that may change together.
pub struct Freedom {
    pub kind: Kind,
    /// For each probe that the net accepted, the shape of each blob.
    probes: Vec<Vec<Shape>>,
}

pub struct Sizes {
    defined: Vec<Shape>,
    pub freedoms: Vec<Freedom>,
}

impl Sizes {
    pub fn new(net: &Net) -> Sizes {
        Sizes { defined: shapes(net), freedoms: Vec::new() }
    }

    /// Frees each input by itself if it can be, and the others together. The inner error says why some stay fixed.
    pub fn free_inputs(&mut self, net: &Net, kind: Kind) -> Result<Result<()>> {
        let is_candidate = |&blob: &usize| match (kind, &self.defined[blob][..]) {
            (Kind::Batch, shape) => !shape.is_empty(),
            (_, shape) => matches!(shape, &[_, _, height, width] if height * width > 1),
        };
        let candidates: Vec<usize> = net.input_indices().iter().copied().filter(is_candidate).collect();
        let attempt = |sizes: &mut Self, blobs: &[usize]| match kind {
            Kind::Batch => sizes.free(net, kind, blobs, [0], BATCH_PROBES, 0),
            _ => sizes.free(net, kind, blobs, [2, 3], IMAGE_PROBES, 0),
        };
        let mut bound = Vec::new();
        for blob in candidates {
            if attempt(self, &[blob])?.is_err() {
                bound.push(blob);
            }
        }
        if bound.is_empty() { Ok(Ok(())) } else { attempt(self, &bound) }
    }

    /// Frees an axis of a layer's tops. The inner error is that of a later layer which cannot follow.
    pub fn free_tops(&mut self, net: &Net, layer: usize, axis: usize) -> Result<Result<()>> {
        self.free(net, Kind::Computed, &net.layers()[layer].tops, [axis], &[[(2, 1)]], layer + 1)
    }

    fn free<const N: usize>(
        &mut self,
        net: &Net,
        kind: Kind,
        blobs: &[usize],
        axes: [usize; N],
        changes: &[[(usize, usize); N]],
        first_layer: usize,
    ) -> Result<Result<()>> {
        let probe = |change: &[(usize, usize); N]| {
            for &blob in blobs {
                let mut shape = self.defined[blob].clone();
                for (&axis, &(factor, addend)) in axes.iter().zip(change) {
                    shape[axis] = shape[axis] * factor + addend;
                }
                net.blobs()[blob].blob.reshape(&shape)?;
            }
            net.reshape_range(first_layer..net.layers().len()).map(|()| shapes(net))
        };
        let probes = probe(&changes[0]).map(|first| {
            [first].into_iter().chain(changes[1..].iter().filter_map(|change| probe(change).ok())).collect()
        });
        blobs.iter().try_for_each(|&blob| net.blobs()[blob].blob.reshape(&self.defined[blob]))?;
        net.reshape()?;
        Ok(probes.map(|probes| self.freedoms.push(Freedom { kind, probes })))
    }

    pub fn of(&self, blob: usize) -> Vec<Size> {
        let all = || [&self.defined].into_iter().chain(self.freedoms.iter().flat_map(|freedom| &freedom.probes));
        (0..self.defined[blob].len()).map(|axis| Size(all().map(|shapes| shapes[blob][axis]).collect())).collect()
    }

    pub fn unit(&self) -> Size {
        Size(vec![1; 1 + self.freedoms.iter().map(|freedom| freedom.probes.len()).sum::<usize>()])
    }

    /// The indices of the freedoms that change a size.
    pub fn causes(&self, size: &Size) -> Vec<usize> {
        let owners =
            self.freedoms.iter().enumerate().flat_map(|(index, freedom)| freedom.probes.iter().map(move |_| index));
        let mut causes: Vec<usize> =
            owners.zip(&size.0[1..]).filter(|(_, probed)| **probed != size.defined()).map(|(index, _)| index).collect();
        causes.dedup();
        causes
    }
}

fn shapes(net: &Net) -> Vec<Shape> {
    net.blobs().iter().map(|named| named.blob.shape()).collect()
}
