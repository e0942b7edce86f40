//! Packs filters for the GEMM, and unpacks their gradients.

use std::ops::Range;

use super::Geometry;
use crate::epilogue::Epilogue;
use crate::gemm::{Panel, Panels, Region};
use crate::kernel::{Call, LINE, Packing, Ptr};
use crate::simd::Vector;
use crate::transpose::{Matrix, transpose};

/// A filter as the right operand of the forward pass or of dgrad.
#[derive(Clone, Copy)]
pub struct Filter<V> {
    pub geometry: Geometry,
    pub is_dgrad: bool,
    /// The channels of one group that are summed over.
    pub sources: usize,
    /// One group, with a row for each tap and source channel. For dgrad, the taps are reversed.
    pub panels: Panels<V>,
}

impl<V: Vector> Filter<V> {
    pub fn new(geometry: Geometry, is_dgrad: bool) -> Self {
        let Geometry { channels, filters, .. } = geometry;
        let (sources, results) = if is_dgrad { (filters, channels) } else { (channels, filters) };
        Self { geometry, is_dgrad, sources, panels: Panels::new(geometry.taps() * sources, results) }
    }

    /// The weights that connect some result channels to some source channels.
    pub fn region(&self, filter: Ptr, group: usize, [results, sources]: [Range<usize>; 2]) -> Region {
        let (Geometry { channels, filters, .. }, taps) = (self.geometry, self.geometry.taps());
        let (rows, within) = if self.is_dgrad { (sources, results) } else { (results, sources) };
        let start = filter + ((group * filters + rows.start) * channels + within.start) * taps;
        Region { start, rows: rows.len(), stride: channels * taps, length: within.len() * taps }
    }

    /// The form that [`Filter::pack_all`] makes.
    pub fn packing(&self) -> Packing {
        Packing::new("panels", self.geometry.groups * self.panels.elements())
    }

    /// Packs every group's panels of the call's second input.
    pub unsafe fn pack_all(&self, call: &Call<'_>, packed: Ptr) {
        let panels = self.panels;
        call.parallel_ranges::<V>(
            self.geometry.groups * panels.count(),
            panels.depth * Panels::<V>::WIDTH,
            |part, _| {
                for (group, index) in part.map(|index| (index / panels.count(), index % panels.count())) {
                    let Panel { columns, start, .. } = panels.panel(index);
                    let to = packed + group * panels.elements() + start;
                    // SAFETY: by the caller; the panel is the task's own.
                    unsafe { self.pack(call.inputs[1], None, group, [columns, 0..self.sources], to) };
                }
            },
        );
    }

    /// Packs one panel at `to`, as if there were only these result and source channels. Going forward, there may be a
    /// factor for each filter.
    pub unsafe fn pack(&self, filter: Ptr, factors: Option<Ptr>, group: usize, part: [Range<usize>; 2], to: Ptr) {
        let [results, sources] = &part;
        let (taps, panel) = (self.geometry.taps(), Panels::<V>::new(0, results.len()));
        let factors = factors.map(|factors| factors + group * self.geometry.filters + results.start);
        let sources = sources.len();
        let Region { start, stride, length, .. } = self.region(filter, group, part);
        V::enter(
            #[inline(always)]
            // SAFETY: the caller vouches for the panel, and a group's filter is `filters` x `channels` x `taps`.
            || unsafe {
                if !self.is_dgrad {
                    let from = Matrix { start, stride };
                    if taps == 1 {
                        return panel.pack_columns(from, factors, sources, 0.., 0, to);
                    }
                    let (mut channel, mut tap) = (0, 0);
                    let rows = std::iter::repeat_with(|| {
                        let row = tap * sources + channel;
                        (channel, tap) = if tap + 1 == taps { (channel + 1, 0) } else { (channel, tap + 1) };
                        row
                    });
                    return panel.pack_columns(from, factors, length, rows, 0, to);
                }
                for filter in 0..sources {
                    let from = Matrix { start: start + filter * stride, stride: taps };
                    (from.start + 8 * stride).prefetch_run(length);
                    match taps {
                        1 => panel.pack_rows(from, filter..filter + 1, 0..1, to),
                        _ => panel.pack_columns(
                            from,
                            None,
                            taps,
                            (0..taps).rev().map(|tap| tap * sources + filter),
                            0,
                            to,
                        ),
                    }
                }
            },
        );
    }
}

/// The partial sums of wgrad, in the shared scratch: for each split of the pixels and each group, a matrix
/// with a row for each channel and tap, and a column for each filter.
#[derive(Clone, Copy)]
pub struct PartialSums {
    geometry: Geometry,
    pub splits: usize,
    /// The distance between rows.
    pub row: usize,
}

impl PartialSums {
    pub fn new<V: Vector>(geometry: Geometry, splits: usize) -> Self {
        Self { geometry, splits, row: padded_stride(geometry.filters.next_multiple_of(V::LANES)) }
    }

    #[inline(always)]
    pub fn offset(&self, split: usize, group: usize) -> usize {
        (split * self.geometry.groups + group) * self.geometry.channels * self.geometry.taps() * self.row
    }

    pub fn elements(&self) -> usize {
        self.offset(self.splits, 0)
    }

    /// For a task that has done its part of a block. If there is no other part, it is stored while it is in the cache.
    pub unsafe fn block_done<V: Vector>(
        &self,
        call: &Call<'_>,
        group: usize,
        channels: Range<usize>,
        filters: Range<usize>,
    ) {
        if self.splits == 1 {
            let taps = self.geometry.taps();
            // SAFETY: by the caller.
            unsafe { self.store::<V>(call, group, channels.start * taps..channels.end * taps, filters) };
        }
    }

    /// For when all tasks have ended.
    pub unsafe fn all_done<V: Vector>(&self, call: &Call<'_>) {
        let Geometry { groups, channels, filters, .. } = self.geometry;
        let rows = channels * self.geometry.taps();
        let bands = rows.div_ceil(LINE);
        if self.splits > 1 {
            call.parallel_ranges::<V>(groups * bands, LINE * filters * (1 + self.splits / 4), |part, _| {
                for (group, band) in part.map(|index| (index / bands, index % bands)) {
                    // SAFETY: all sums are complete, and the bands are apart.
                    unsafe { self.store::<V>(call, group, band * LINE..rows.min((band + 1) * LINE), 0..filters) };
                }
            });
        }
    }

    /// Adds up the splits of a block, and stores it in the filter's layout.
    unsafe fn store<V: Vector>(&self, call: &Call<'_>, group: usize, rows: Range<usize>, filters: Range<usize>) {
        let sums = Matrix { start: call.shared + self.offset(0, group), stride: self.row };
        let filter = self.geometry.channels * self.geometry.taps();
        let total = Epilogue::plain(sums.start).for_partial_sum(false, true);
        V::enter(
            #[inline(always)]
            // SAFETY: the caller vouches that the block is complete and its own.
            || unsafe {
                for part in (1..self.splits).map(|split| call.shared + self.offset(split, group)) {
                    for at in rows.clone().map(|row| row * sums.stride + filters.start) {
                        total.store_run::<V>(at, Some(part + at), filters.len());
                    }
                }
                transpose::<V>(sums, rows, filters, &call.epilogue.at(group * self.geometry.filters * filter), filter);
            },
        );
    }
}

/// A stride for rows of this length that avoids cache set conflicts along a column.
pub fn padded_stride(length: usize) -> usize {
    length + if length.is_multiple_of(4 * LINE) { LINE } else { 0 }
}
