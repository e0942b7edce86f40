//! How direct convolution and wgrad are partitioned into tasks.

use std::ops::Range;

use super::Geometry;
use super::filter::Filter;
use super::sweep::Sweep;
use crate::gemm::{CACHED_ELEMENTS, Panels};
use crate::kernel::{Site, tasks_for};
use crate::simd::Vector;
use crate::threads::share;

/// With fewer pixels than this in a task, its borders make poor tiles and its filters are hardly reused.
const AMPLE_PIXELS: usize = 384;
pub const FEW_PIXELS: usize = 256;

/// A thread with so many pixels of a pointwise convolution computes long enough on each panel to fetch the next.
const STREAMING_PIXELS: usize = 90;

/// The input of a band that stays in the cache while the panels pass by.
const CACHED_BAND: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Partition {
    pub blocks: usize,
    pub bands: usize,
    /// Whether neighbouring tasks, which one thread takes, have the same band. Otherwise they have the same block.
    pub keeps_bands: bool,
}

/// A convolution group, a block of its panels, and a band of the result's rows.
pub struct Task {
    pub group: usize,
    pub block: usize,
    pub band: usize,
}

impl Partition {
    pub fn new<V: Vector>(site: Site<'_>, filter: &Filter<V>, sweep: &Sweep) -> Self {
        let Geometry { batch, groups, .. } = filter.geometry;
        let panels = filter.panels;
        let threads = site.threads;
        let rows = batch * sweep.rows.result_size;
        let pixels = rows * sweep.columns.result_size;
        let tasks = tasks_for(filter.geometry.cycles::<V>(), threads).div_ceil(groups);

        // A thread then keeps the pixels that it wrote in the step before, which other cores would be slow to read.
        if groups * filter.geometry.taps() == 1
            && pixels >= STREAMING_PIXELS * threads
            && tasks >= threads
            && rows >= threads
        {
            let is_small = panels.elements() <= CACHED_ELEMENTS;
            let blocks = if is_small { 1 } else { panels.elements().div_ceil(CACHED_ELEMENTS / 3).min(panels.count()) };
            let cached = if is_small { 1 } else { (pixels * filter.sources).div_ceil(CACHED_BAND) };
            let bands = tasks.div_ceil(blocks).max(cached).min(pixels / STREAMING_PIXELS).min(rows);
            return Self { blocks, bands: (bands / threads).max(1) * threads, keeps_bands: true };
        }
        let ample_bands = (pixels / AMPLE_PIXELS).max(1);
        // With few pixels the filters stream through the cache, which must also hold those that are fetched ahead.
        let cached = if pixels < FEW_PIXELS { CACHED_ELEMENTS / 2 } else { CACHED_ELEMENTS };
        let blocks = panels.elements().div_ceil(cached).max(tasks.div_ceil(ample_bands)).min(panels.count());
        let wanted = if groups * blocks * ample_bands >= threads { ample_bands } else { rows };
        Self { blocks, bands: tasks.div_ceil(blocks).min(wanted).min(rows), keeps_bands: false }
    }

    #[inline(always)]
    pub fn locate(&self, task: usize) -> Task {
        let (group, task) = (task / (self.blocks * self.bands), task % (self.blocks * self.bands));
        match self.keeps_bands {
            true => Task { group, block: task % self.blocks, band: task / self.blocks },
            false => Task { group, block: task / self.bands, band: task % self.bands },
        }
    }
}

/// A split of the pixels, a convolution group, and a block of its channels and of its filters' panels.
pub struct WgradTask {
    pub split: usize,
    pub group: usize,
    pub own_channels: Range<usize>,
    pub own_panels: Range<usize>,
}

impl WgradTask {
    #[inline(always)]
    pub fn locate<V: Vector>(task: usize, geometry: &Geometry, block_channels: usize, filter_blocks: usize) -> Self {
        let Geometry { groups, channels, filters, .. } = *geometry;
        let channel_blocks = channels.div_ceil(block_channels);
        let (filter_block, task) = (task % filter_blocks, task / filter_blocks);
        let (first_channel, task) = (task % channel_blocks * block_channels, task / channel_blocks);
        Self {
            split: task / groups,
            group: task % groups,
            own_channels: first_channel..channels.min(first_channel + block_channels),
            own_panels: share(Panels::<V>::new(0, filters).count(), filter_blocks, filter_block),
        }
    }
}
