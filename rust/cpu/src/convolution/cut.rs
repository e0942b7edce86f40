//! How direct convolution is cut into tasks.

use super::Geometry;
use super::filter::Filter;
use super::sweep::Sweep;
use crate::kernel::{Site, tasks_for};
use crate::product::CACHED_ELEMENTS;
use crate::simd::Vector;

/// With fewer pixels than this in a task, its borders make poor tiles and its filters are hardly reused.
const AMPLE_PIXELS: usize = 384;
pub const FEW_PIXELS: usize = 256;

/// A thread with so many pixels of a pointwise convolution computes long enough on each panel to fetch the next.
const STREAMING_PIXELS: usize = 90;

/// The input of a band that stays in the cache while the panels pass by.
const CACHED_BAND: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Cut {
    /// A task is a group, a block of its panels, and a band of the result's rows.
    pub blocks: usize,
    pub bands: usize,
    /// Whether neighbouring tasks, which one thread takes, have the same band. Otherwise they have the same block.
    pub keeps_bands: bool,
}

impl Cut {
    pub fn new<V: Vector>(site: Site<'_>, filter: &Filter<V>, sweep: &Sweep) -> Self {
        let (Geometry { batch, groups, .. }, panels, threads) = (filter.geometry, filter.panels, site.threads);
        let rows = batch * sweep.rows.result_size;
        let (pixels, tasks) =
            (rows * sweep.columns.result_size, tasks_for(filter.geometry.cycles::<V>(), threads).div_ceil(groups));

        // A thread then goes on with the pixels that it made in the step before, and which another's cache gives up slowly.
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

    /// A task's group, block and band.
    #[inline(always)]
    pub fn locate(&self, task: usize) -> [usize; 3] {
        let (group, task) = (task / (self.blocks * self.bands), task % (self.blocks * self.bands));
        match self.keeps_bands {
            true => [group, task % self.blocks, task / self.blocks],
            false => [group, task / self.bands, task % self.bands],
        }
    }
}
