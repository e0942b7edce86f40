//! AMX. Tiles 0 to 3 hold two by two sums, 4 and 5 pixels, and 6 and 7 the filter.

use std::arch::asm;

use super::{Block, Microkernel, TILE, Word};
use crate::kernel::{LINE, Ptr};

pub const INT8: Microkernel = Microkernel {
    word: Word::Bytes,
    lanes: TILE,
    rows: 2 * TILE,
    width: 2 * TILE,
    rate: 160,
    has_tiles: true,
    multiply: multiply::<false>,
    fused: None,
};
pub const BF16: Microkernel = Microkernel { word: Word::Bf16, multiply: multiply::<true>, ..INT8 };

/// While it lives, the thread's tiles are configured.
pub struct Tiles;

impl Tiles {
    pub unsafe fn configure(step: usize) -> Self {
        #[repr(C, align(64))]
        struct Configuration {
            palette: [u8; 16],
            row_bytes: [u16; 16],
            rows: [u8; 16],
        }
        let mut configuration = Configuration { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        configuration.palette[0] = 1;
        for tile in 0..8 {
            configuration.row_bytes[tile] = 4 * if matches!(tile, 4 | 5) { step } else { TILE } as u16;
            configuration.rows[tile] = if tile < 6 { TILE } else { step } as u8;
        }
        // SAFETY: the caller knows that the process may use AMX, and no tile exceeds 16 rows of 64 bytes.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &raw const configuration, options(nostack, readonly, preserves_flags))
        };
        Self
    }
}

impl Drop for Tiles {
    /// The system then need not save them at each switch of threads.
    fn drop(&mut self) {
        // SAFETY: they were configured.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}

#[inline(always)]
unsafe fn zero<const T: u8>() {
    // SAFETY: by the caller.
    unsafe { asm!("tilezero tmm{}", const T, options(nomem, nostack, preserves_flags)) }
}

#[inline(always)]
unsafe fn load<const T: u8>(from: Ptr, stride: usize) {
    // SAFETY: by the caller.
    unsafe {
        asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) from.0, in(reg) stride, options(nostack, readonly, preserves_flags))
    }
}

#[inline(always)]
unsafe fn store<const T: u8>(to: Ptr, stride: usize) {
    // SAFETY: by the caller.
    unsafe {
        asm!("tilestored [{} + {}], tmm{}", in(reg) to.0, in(reg) stride, const T, options(nostack, preserves_flags))
    }
}

#[inline(always)]
unsafe fn dot<const IS_BF16: bool, const SUMS: u8, const IMAGE: u8, const FILTER: u8>() {
    // SAFETY: by the caller.
    unsafe {
        match IS_BF16 {
            true => {
                asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const IMAGE, const FILTER, options(nomem, nostack, preserves_flags))
            }
            false => {
                asm!("tdpbusd tmm{}, tmm{}, tmm{}", const SUMS, const IMAGE, const FILTER, options(nomem, nostack, preserves_flags))
            }
        }
    }
}

unsafe fn multiply<const IS_BF16: bool>(block: &Block<'_>, meanwhile: &mut dyn FnMut()) {
    // SAFETY: by the caller.
    unsafe {
        match (block.rows.len() > TILE, block.width > TILE) {
            (true, true) => tiles::<IS_BF16, true, true>(block, meanwhile),
            (true, false) => tiles::<IS_BF16, true, false>(block, meanwhile),
            (false, true) => tiles::<IS_BF16, false, true>(block, meanwhile),
            (false, false) => tiles::<IS_BF16, false, false>(block, meanwhile),
        }
    }
}

#[inline(always)]
unsafe fn tiles<const IS_BF16: bool, const IS_TALL: bool, const IS_WIDE: bool>(
    block: &Block<'_>,
    meanwhile: &mut dyn FnMut(),
) {
    let Block { pitch, words, step, width, mut panel, sums, .. } = *block;
    let row_bytes = 4 * width;
    let [upper, lower] = [0, if IS_TALL { TILE } else { 0 }].map(|row| block.image.add_bytes(block.rows[row]));
    let (mut ahead, lines) =
        (block.ahead.start, (block.ahead.bytes * step).div_ceil((64 * block.runs.len() * words).max(1)));
    // SAFETY: the caller has configured the tiles for this step, and vouches for the block.
    unsafe {
        zero::<0>();
        zero::<1>();
        zero::<2>();
        zero::<3>();
        for &run in block.runs {
            let (mut at, end) = (run, run + 4 * words);
            while at < end {
                load::<4>(upper.add_bytes(at), pitch);
                load::<6>(panel, row_bytes);
                dot::<IS_BF16, 0, 4, 6>();
                if IS_WIDE {
                    load::<7>(panel + TILE, row_bytes);
                    dot::<IS_BF16, 1, 4, 7>();
                }
                if IS_TALL {
                    load::<5>(lower.add_bytes(at), pitch);
                    dot::<IS_BF16, 2, 5, 6>();
                }
                if IS_TALL && IS_WIDE {
                    dot::<IS_BF16, 3, 5, 7>();
                }
                for _ in 0..lines {
                    ahead.prefetch();
                    ahead = ahead + LINE;
                }
                (at, panel) = (at + 4 * step, panel + step * width);
            }
        }
        meanwhile();
        store::<0>(sums, row_bytes);
        if IS_WIDE {
            store::<1>(sums + TILE, row_bytes);
        }
        if IS_TALL {
            store::<2>(sums + TILE * width, row_bytes);
        }
        if IS_TALL && IS_WIDE {
            store::<3>(sums + TILE * width + TILE, row_bytes);
        }
    }
}
