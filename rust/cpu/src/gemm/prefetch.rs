//! Software prefetch of the next block, spread over the arithmetic of the present one.
//!
//! A GEMM alternates between reading operands from memory and long stretches of arithmetic on what the cache holds.
//! The hardware prefetcher does not look far enough ahead to overlap the two.

use crate::epilogue::Epilogue;
use crate::kernel::{LINE, Ptr};
use crate::simd::Vector;

const MAX_REGIONS: usize = 4;

/// The rate counts cache lines for so many steps of a tile.
const RATE_STEPS: usize = 256;

/// The lines that are prefetched at once. Many more would fill the queue of cache misses, and stall the arithmetic.
const BURST: usize = 8;
const LONGEST_INTERVAL: usize = 64;

/// Rows of elements. Nothing is ever read from them, so they may reach beyond a tensor.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: Ptr,
    pub rows: usize,
    pub stride: usize,
    pub length: usize,
}

pub struct Prefetcher {
    /// The last is fetched first.
    regions: [Region; MAX_REGIONS],
    count: usize,
    /// What is left of the present row.
    at: Ptr,
    end: Ptr,
    lines: usize,
    rate: usize,
    /// The steps between fetches.
    pub interval: usize,
}

impl Prefetcher {
    pub const IDLE: Self = Self {
        regions: [Region { start: Ptr::NULL, rows: 0, stride: 0, length: 0 }; MAX_REGIONS],
        count: 0,
        at: Ptr::NULL,
        end: Ptr::NULL,
        lines: 0,
        rate: 0,
        interval: usize::MAX,
    };

    #[inline(always)]
    pub fn add(&mut self, mut region: Region) {
        if region.rows > 0 && region.length > 0 {
            if region.stride < region.length + LINE {
                region = Region { rows: 1, length: (region.rows - 1) * region.stride + region.length, ..region };
            }
            self.regions[self.count] = region;
            self.count += 1;
            self.lines += region.rows * region.length.div_ceil(LINE);
        }
    }

    /// Adds the memory that the epilogue touches for these rows.
    #[inline(always)]
    pub fn add_epilogue(&mut self, epilogue: &Epilogue, rows: usize, stride: usize, length: usize) {
        let addend = epilogue.addend.filter(|&addend| addend != epilogue.output);
        for start in [Some(epilogue.output), addend, epilogue.gate].into_iter().flatten() {
            self.add(Region { start, rows, stride, length });
        }
    }

    /// Spreads the fetches over a GEMM of so many multiply-adds.
    #[inline(always)]
    pub fn pace_over<V: Vector>(&mut self, multiply_adds: usize) {
        let per_step = V::REGISTERS / 4 * 3 * V::LANES;
        self.rate = (self.lines * RATE_STEPS * per_step / multiply_adds.max(1) + 1).min(RATE_STEPS);
        if self.lines > 0 {
            self.interval = (BURST * RATE_STEPS / self.rate).min(LONGEST_INTERVAL).next_power_of_two();
        }
    }

    /// Fetches what is due for so many steps.
    #[inline(always)]
    pub fn fetch(&mut self, steps: usize) {
        if self.rate == 0 {
            return;
        }
        let mut at = self.at;
        for _ in 0..(steps * self.rate).div_ceil(RATE_STEPS) {
            if at.0 >= self.end.0 {
                let Some(region) = self.regions.get_mut(self.count.wrapping_sub(1)) else {
                    self.rate = 0;
                    return;
                };
                (at, self.end) = (region.start, region.start + region.length);
                (region.start, region.rows) = (region.start + region.stride, region.rows - 1);
                self.count -= usize::from(region.rows == 0);
            }
            at.prefetch();
            at = at + LINE;
        }
        self.at = at;
    }
}
