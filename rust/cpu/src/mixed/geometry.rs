//! A convolution, its dgrad or a matrix product, as one loop over a grid of positions.
//!
//! Each position reads some taps of a padded source. A strided dgrad has several phases, which read the same source
//! with taps of their own, and whose results interleave.

use ferrocaffe_engine::ir::{Axis, Op};

#[derive(Clone, Copy, Debug, Hash)]
pub struct Tap {
    /// In the filter.
    pub index: usize,
    /// In the padded source, from `position * stride`.
    pub offset: usize,
}

/// One axis. A phase's result at a position is number `position * phases.len() + phase`, if there is such a one.
#[derive(Clone, Debug, Hash)]
pub struct Line {
    pub sources: usize,
    pub results: usize,
    pub stride: usize,
    pub pad: usize,
    /// The taps of each phase, by ascending offset. There may be none.
    pub phases: Vec<Vec<Tap>>,
}

impl Line {
    fn forward(axis: Axis) -> Self {
        let taps = (0..axis.kernel).map(|index| Tap { index, offset: index * axis.dilation }).collect();
        Self { sources: axis.input, results: axis.output, stride: axis.stride, pad: axis.pad, phases: vec![taps] }
    }

    fn dgrad(axis: Axis) -> Self {
        let pad = ((axis.kernel - 1) * axis.dilation).saturating_sub(axis.pad) / axis.stride;
        let tap = |phase: usize, index: usize| {
            let reach = (phase + axis.pad + pad * axis.stride).checked_sub(index * axis.dilation)?;
            reach.is_multiple_of(axis.stride).then_some(Tap { index, offset: reach / axis.stride })
        };
        let phases =
            (0..axis.stride).map(|phase| (0..axis.kernel).rev().filter_map(|index| tap(phase, index)).collect());
        Self { sources: axis.output, results: axis.input, stride: 1, pad, phases: phases.collect() }
    }

    fn pointwise(size: usize) -> Self {
        Self::forward(Axis { input: size, output: size, ..Axis::UNIT })
    }

    pub fn positions(&self) -> usize {
        self.results.div_ceil(self.phases.len())
    }

    /// The greatest offset.
    pub fn reach(&self) -> usize {
        self.phases.iter().flatten().map(|tap| tap.offset).max().unwrap_or(0)
    }

    pub fn taps(&self) -> usize {
        self.phases.iter().map(Vec::len).sum()
    }
}

/// The elements between neighbours in the filter. Taps are adjacent.
#[derive(Clone, Copy, Debug, Hash)]
pub struct FilterStrides {
    pub group: usize,
    pub source: usize,
    pub column: usize,
}

#[derive(Clone, Debug)]
pub struct Product {
    pub images: usize,
    pub groups: usize,
    /// The channels of one group: of the source, and of the result.
    pub sources: usize,
    pub columns: usize,
    pub down: Line,
    pub across: Line,
    pub filter: FilterStrides,
    /// Its pixels are the rows of one image, which is one pixel wide.
    pub is_pointwise: bool,
}

impl Product {
    pub fn of(op: &Op) -> Option<Self> {
        if let Op::MatMul(product) = op {
            let (sources, columns) = (product.depth, product.columns);
            let (source, column) = if product.right_transposed { (1, sources) } else { (columns, 1) };
            let (down, across, filter) =
                (Line::pointwise(product.rows), Line::pointwise(1), FilterStrides { group: 0, source, column });
            return Some(Self { images: 1, groups: 1, sources, columns, down, across, filter, is_pointwise: true });
        }
        let geometry = op.convolution()?;
        let [rows, columns]: [Axis; 2] = geometry.axes[..].try_into().ok()?;
        let (groups, taps, is_forward) = (geometry.groups, geometry.taps(), matches!(op, Op::Convolve(_)));
        let (channels, filters) = (geometry.channels / groups, geometry.filters / groups);
        let is_pointwise = [rows, columns].iter().all(|axis| axis.is_pointwise() && axis.input == axis.output);
        let (images, [down, across]) = match is_pointwise {
            true => (1, [geometry.batch * rows.input * columns.input, 1].map(Line::pointwise)),
            false => (geometry.batch, [rows, columns].map(if is_forward { Line::forward } else { Line::dgrad })),
        };
        let group = filters * channels * taps;
        let (sources, columns, filter) = match is_forward {
            true => (channels, filters, FilterStrides { group, source: taps, column: channels * taps }),
            false => (filters, channels, FilterStrides { group, source: channels * taps, column: taps }),
        };
        Some(Self { images, groups, sources, columns, down, across, filter, is_pointwise })
    }

    /// Rows of positions, counted through the batch.
    pub fn rows(&self) -> usize {
        self.images * self.down.positions()
    }

    pub fn phases(&self) -> usize {
        self.down.phases.len() * self.across.phases.len()
    }

    /// A phase's taps, down and across.
    pub fn taps_of(&self, phase: usize) -> [&[Tap]; 2] {
        let across = self.across.phases.len();
        [&self.down.phases[phase / across], &self.across.phases[phase % across]]
    }
}
