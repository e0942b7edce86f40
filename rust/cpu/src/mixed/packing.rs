//! A filter as the panels of a narrow product.
//!
//! Each merged group has its panels, and each panel the runs of one phase after another. Then come each channel's
//! weight scale and, for each phase, the sum of its codes times the image's zero point.

use std::ops::Range;

use ferrocaffe_engine::ir::WeightScale;

use super::geometry::Product;
use super::microkernels::{MAX_WIDTH, Microkernel, Word};
use super::staging::Depth;
use crate::kernel::{Packing, Ptr};
use crate::simd::to_bf16;

pub struct Panels {
    depth: Depth,
    /// The merged groups, and the columns and panels of each.
    pub groups: usize,
    pub columns: usize,
    pub count: usize,
    lanes: usize,
    widest: usize,
    /// The words of the depth before each phase, and in all.
    starts: Vec<usize>,
    zero: f32,
}

pub struct Panel {
    /// Those of the output.
    pub channels: Range<usize>,
    /// With padding.
    pub width: usize,
    start: usize,
}

impl Panels {
    pub fn new(product: &Product, depth: Depth, microkernel: &Microkernel, zero: f32) -> Self {
        let (columns, mut starts) = (depth.merged * product.columns, vec![0]);
        for phase in 0..product.phases() {
            starts.push(starts[phase] + depth.runs(product, phase) * depth.words);
        }
        let (lanes, widest) = (microkernel.lanes, microkernel.width);
        Self {
            depth,
            groups: product.groups / depth.merged,
            columns,
            count: columns.div_ceil(widest),
            lanes,
            widest,
            starts,
            zero,
        }
    }

    /// The words of a column, over all phases.
    pub fn depth(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    /// The words of all panels.
    pub fn words(&self) -> usize {
        self.groups * self.columns.next_multiple_of(self.lanes) * self.depth()
    }

    /// They are counted through the groups.
    #[inline(always)]
    pub fn panel(&self, index: usize) -> Panel {
        let (group, first) = (index / self.count, index % self.count * self.widest);
        let (count, channel) = (self.widest.min(self.columns - first), group * self.columns + first);
        let start = (group * self.columns.next_multiple_of(self.lanes) + first) * self.depth();
        Panel { channels: channel..channel + count, width: count.next_multiple_of(self.lanes), start }
    }

    /// Consecutive ones of one group, found without division.
    #[inline(always)]
    pub fn all(&self, indices: Range<usize>) -> impl Iterator<Item = Panel> + Clone {
        let (first, last) = (self.panel(indices.start), self.panel(indices.end - 1));
        let (widest, depth, count) = (self.widest, self.depth(), indices.len());
        (0..count).map(move |index| {
            let channel = first.channels.start + index * widest;
            let width = if index + 1 < count { widest } else { last.width };
            Panel {
                channels: channel..last.channels.end.min(channel + widest),
                width,
                start: first.start + index * widest * depth,
            }
        })
    }

    /// A phase's part of a panel.
    #[inline(always)]
    pub fn at(&self, packed: Ptr, panel: &Panel, phase: usize) -> Ptr {
        packed + panel.start + self.starts[phase] * panel.width
    }

    pub fn scales(&self, packed: Ptr) -> Ptr {
        packed + self.words()
    }

    pub fn excess(&self, packed: Ptr, phase: usize) -> Ptr {
        self.scales(packed) + (1 + phase) * self.groups * self.columns
    }

    pub fn packing(&self, product: &Product) -> Packing {
        let taps = [&product.down, &product.across].map(|line| &line.phases);
        let details = (self.depth, self.lanes, self.widest, self.zero.to_bits(), taps, product.filter);
        Packing::new(("narrow panels", details), self.words() + self.starts.len() * self.groups * self.columns)
    }

    #[inline(always)]
    pub unsafe fn pack(&self, product: &Product, filter: Ptr, index: usize, packed: Ptr) {
        let (panel, Depth { word, sources, taps, words, .. }) = (self.panel(index), self.depth);
        let (strides, kernel_width) = (product.filter, product.across.taps());
        let mut scales = [WeightScale { scale: 1.0, inverse: 1.0 }; MAX_WIDTH];
        // SAFETY: the caller vouches for the filter and the room, and the panel is the task's own.
        unsafe {
            (packed + panel.start).0.write_bytes(0, self.depth() * panel.width);
            for group in panel.channels.start / product.columns..panel.channels.end.div_ceil(product.columns) {
                let channels = panel.channels.start.max(group * product.columns)
                    ..panel.channels.end.min((group + 1) * product.columns);
                let (count, lane) = (channels.len(), channels.start - panel.channels.start);
                let filter = filter + group * strides.group + (channels.start % product.columns) * strides.column;
                let (mut weights, scales) = ([0.0; MAX_WIDTH], &mut scales[..count]);
                let weights = &mut weights[..count];
                if word != Word::Bf16 {
                    let mut greatest = [0.0_f32; MAX_WIDTH];
                    for source in 0..product.sources {
                        for tap in 0..product.down.taps() * kernel_width {
                            gather(filter + source * strides.source + tap, strides.column, weights);
                            for (greatest, weight) in greatest.iter_mut().zip(&*weights) {
                                // NaN stays, and reaches the output through the scale.
                                *greatest = f32::from_bits(greatest.to_bits().max(weight.abs().to_bits()));
                            }
                        }
                    }
                    scales.iter_mut().zip(greatest).for_each(|(scale, greatest)| *scale = WeightScale::of(greatest));
                }
                for phase in 0..product.phases() {
                    let ([down, across], mut sums) = (product.taps_of(phase), [0; MAX_WIDTH]);
                    for source in 0..product.sources {
                        let mut place = Place { run: 0, element: 0 };
                        for row in down {
                            for run in across.chunks(taps) {
                                place.element = group % self.depth.merged * product.sources + source;
                                for tap in run {
                                    gather(
                                        filter + source * strides.source + row.index * kernel_width + tap.index,
                                        strides.column,
                                        weights,
                                    );
                                    let bit = 8 * word.element_bytes() * place.element;
                                    let to = self.at(packed, &panel, phase)
                                        + (place.run * words + bit / 32) * panel.width
                                        + lane;
                                    insert(
                                        word,
                                        weights,
                                        scales,
                                        &mut sums,
                                        std::slice::from_raw_parts_mut(to.0.cast(), count),
                                        bit % 32,
                                    );
                                    place.element += sources;
                                }
                                place.run += 1;
                            }
                        }
                    }
                    for (channel, sum) in channels.clone().zip(sums) {
                        (self.excess(packed, phase) + channel).write(sum as f32 * self.zero);
                    }
                }
                channels.zip(scales).for_each(|(channel, scale)| (self.scales(packed) + channel).write(scale.scale));
            }
        }
    }
}

/// That of one output channel's weights. NaN stays, and reaches the output through it.
#[inline(always)]
pub fn weight_scale(weights: &[f32]) -> WeightScale {
    WeightScale::of(f32::from_bits(weights.iter().fold(0, |most, weight| most.max(weight.abs().to_bits()))))
}

struct Place {
    run: usize,
    element: usize,
}

#[inline(always)]
unsafe fn gather(from: Ptr, stride: usize, to: &mut [f32]) {
    for (index, weight) in to.iter_mut().enumerate() {
        // SAFETY: by the caller.
        *weight = unsafe { (from + index * stride).read() };
    }
}

/// Rounds a weight of each column, and puts it into that column's word.
#[inline(always)]
fn insert(word: Word, weights: &[f32], scales: &[WeightScale], sums: &mut [i32], words: &mut [u32], shift: usize) {
    if word == Word::Bf16 {
        return words.iter_mut().zip(weights).for_each(|(word, &weight)| *word |= u32::from(to_bf16(weight)) << shift);
    }
    let mask = (1 << (8 * word.element_bytes())) - 1;
    for (((word, sum), &weight), scale) in words.iter_mut().zip(sums).zip(weights).zip(scales) {
        let code = i32::from(scale.quantize(weight));
        *sum += code;
        *word |= (code.cast_unsigned() & mask) << shift;
    }
}
