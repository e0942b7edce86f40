//! The microkernels of narrow products. Each multiplies a block of pixels by a panel of the filter, into 32-bit sums.
//!
//! Both operands come in *words* of four bytes, which hold consecutive elements of the depth. A panel has a row of words
//! for each word of the depth.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod fused;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::requantize::{Sums, Writer};
use crate::kernel::{Ptr, Site};
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
use crate::simd::{Extension, InstructionSet};

/// The most pixels and columns of a block.
pub const MAX_ROWS: usize = 32;
pub const MAX_WIDTH: usize = 64;

/// The rows of one of AMX's tiles, and the most words in each.
pub const TILE: usize = 16;

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    /// Four codes of the image, or of the filter.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    Bytes,
    /// The same, with 128 taken from the image's.
    SignedBytes,
    /// Two codes as `i16`. A pair of products of bytes would saturate AVX2's 16-bit sums.
    Shorts,
    Bf16,
}

impl Word {
    pub fn element_bytes(self) -> usize {
        if matches!(self, Self::Bytes | Self::SignedBytes) { 1 } else { 2 }
    }

    pub fn elements(self) -> usize {
        4 / self.element_bytes()
    }
}

/// Memory to prefetch during a block.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: Ptr,
    pub bytes: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self { start: Ptr::NULL, bytes: 0 };
}

#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AMX reads the pitch and the step"))]
pub struct Block<'a> {
    pub image: Ptr,
    /// Where each pixel starts, in bytes. With tiles, only each tile's first counts, and the others are `pitch` apart.
    pub rows: &'a [usize],
    pub pitch: usize,
    /// Where each run of the depth starts, in bytes from its pixel. Each has `words` words.
    pub runs: &'a [usize],
    pub words: usize,
    /// What [`Microkernel::step`] gives for them.
    pub step: usize,
    pub panel: Ptr,
    /// The panel's columns: a multiple of the microkernel's lanes.
    pub width: usize,
    pub ahead: Ahead,
    /// It gets a row of `width` sums for each pixel, and has room for [`MAX_ROWS`] of them.
    pub sums: Ptr,
}

#[derive(Clone, Copy)]
pub struct Microkernel {
    pub word: Word,
    pub lanes: usize,
    /// Those of a whole block.
    pub rows: usize,
    pub width: usize,
    /// The products of words in one cycle, roughly.
    pub rate: usize,
    /// Whether it uses AMX, for which pixels come in whole tiles, and [`Microkernel::start`] must come first.
    pub has_tiles: bool,
    /// It calls the function before it writes any sums. AMX multiplies meanwhile.
    pub multiply: unsafe fn(&Block<'_>, &mut dyn FnMut()),
    /// The same for any number of rows, whose sums go from registers to the output. They stand for those that are given.
    pub fused: Option<unsafe fn(&Block<'_>, &Sums<'_>, &Writer)>,
}

impl Microkernel {
    pub fn for_int8(site: Site<'_>) -> Self {
        match (site.instructions, site.extension) {
            #[cfg(target_arch = "x86_64")]
            (InstructionSet::Avx512, extension) => match extension {
                Extension::Amx => amx::INT8,
                Extension::Bf16 | Extension::Vnni => x86::AVX512_VNNI,
                _ => x86::AVX512,
            },
            #[cfg(target_arch = "x86_64")]
            (InstructionSet::Avx2, extension) => {
                if extension == Extension::Vnni {
                    x86::AVX_VNNI
                } else {
                    x86::AVX2
                }
            }
            #[cfg(target_arch = "aarch64")]
            (InstructionSet::Neon, extension) => {
                if extension == Extension::DotProd {
                    neon::DOT_PROD
                } else {
                    neon::NEON
                }
            }
            _ => portable::INT8,
        }
    }

    pub fn for_bf16(site: Site<'_>) -> Self {
        match site.extension {
            #[cfg(target_arch = "x86_64")]
            Extension::Amx => amx::BF16,
            #[cfg(target_arch = "x86_64")]
            Extension::Bf16 => x86::AVX512_BF16,
            _ => portable::BF16,
        }
    }

    /// The length, of at least so many words, that a run must have. Tiles cut it into equal steps.
    pub fn run_length(&self, words: usize) -> usize {
        let least = words.div_ceil(TILE);
        match self.has_tiles {
            true => {
                words.next_multiple_of((least..=least + 1).find(|steps| words.is_multiple_of(*steps)).unwrap_or(least))
            }
            false => words,
        }
    }

    /// The words of each such step.
    pub fn step(words: usize) -> usize {
        let least = words.div_ceil(TILE);
        words / if words.is_multiple_of(least) { least } else { least + 1 }
    }

    /// Readies the thread for blocks with this step, until the result is dropped.
    pub fn start(&self, _step: usize) -> impl Sized + use<> {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: only a processor with AMX has a microkernel with tiles.
        self.has_tiles.then(|| unsafe { amx::Tiles::configure(_step) })
    }
}

/// A register of words, and the instruction that adds the dot products of two to 32-bit sums.
trait Dot: Copy {
    const LANES: usize;

    /// As [`crate::simd::Vector::enter`].
    unsafe fn enter(work: impl FnOnce());
    unsafe fn zero() -> Self;
    unsafe fn load(from: Ptr) -> Self;
    unsafe fn splat(from: Ptr) -> Self;
    unsafe fn store(self, to: Ptr);
    unsafe fn dot(self, image: Self, filter: Self) -> Self;
}

impl Microkernel {
    /// The one with tiles of up to `N` registers' width, which keeps its sums in those.
    const fn in_registers<D: Dot, const N: usize>(word: Word, rate: usize) -> Self {
        Self {
            word,
            lanes: D::LANES,
            rows: 24,
            width: N * D::LANES,
            rate,
            has_tiles: false,
            multiply: multiply::<D, N>,
            fused: None,
        }
    }
}

/// Where the sums of a tile go. Its rows start at `first`.
trait Sink<D>: Copy {
    /// Comes before the products.
    #[inline(always)]
    fn expect<const M: usize>(self, _first: usize) {}

    unsafe fn take<const M: usize, const N: usize>(self, first: usize, sums: [[D; N]; M]);
}

/// A block's `sums`.
impl<D: Dot> Sink<D> for Ptr {
    #[inline(always)]
    unsafe fn take<const M: usize, const N: usize>(self, first: usize, sums: [[D; N]; M]) {
        for i in 0..M {
            for j in 0..N {
                // SAFETY: by the caller.
                unsafe { sums[i][j].store(self + ((first + i) * N + j) * D::LANES) };
            }
        }
    }
}

unsafe fn multiply<D: Dot, const N: usize>(block: &Block<'_>, meanwhile: &mut dyn FnMut()) {
    meanwhile();
    // SAFETY: by the caller.
    unsafe { multiply_into::<D, N>(block, block.sums) }
}

#[inline(always)]
unsafe fn multiply_into<D: Dot, const N: usize>(block: &Block<'_>, sink: impl Sink<D>) {
    // SAFETY: by the caller.
    unsafe {
        match block.width / D::LANES {
            1 => cover::<D, 8, 1>(block, sink),
            _ if const { N == 2 } => cover::<D, 6, 2>(block, sink),
            2 => cover::<D, 8, 2>(block, sink),
            3 => cover::<D, 8, 3>(block, sink),
            _ => cover::<D, 6, 4>(block, sink),
        }
    }
}

#[inline(always)]
unsafe fn cover<D: Dot, const M: usize, const N: usize>(block: &Block<'_>, sink: impl Sink<D>) {
    let count = block.rows.len();
    let steps = count.div_ceil(M) * block.runs.len() * block.words;
    let mut ahead = Ahead { bytes: block.ahead.bytes.div_ceil(steps.max(1)).min(64), ..block.ahead };
    if ahead.bytes == 0 {
        // A prefetch of a page that does not exist is slow.
        ahead.start = block.sums;
    }
    // SAFETY: by the caller.
    unsafe {
        D::enter(
            #[inline(always)]
            || {
                // A few rows are quicker in pairs, if those have enough sums to hide the latency.
                let whole = if count % M > 2 * (N / 2).max(1) { count } else { count / M * M };
                for first in (0..whole).step_by(M) {
                    tile::<D, M, N>(block, first, &mut ahead, sink);
                }
                for first in (whole..count).step_by(2) {
                    tile::<D, 2, N>(block, first, &mut ahead, sink);
                }
            },
        );
    }
}

/// Missing rows repeat the last. `ahead` moves by its bytes for each word.
#[inline(always)]
unsafe fn tile<D: Dot, const M: usize, const N: usize>(
    block: &Block<'_>,
    first: usize,
    ahead: &mut Ahead,
    sink: impl Sink<D>,
) {
    sink.expect::<M>(first);
    let (mut starts, mut panel, Ahead { start: mut next, bytes }) = ([Ptr::NULL; M], block.panel, *ahead);
    for i in 0..M {
        starts[i] = block.image.add_bytes(block.rows[(first + i).min(block.rows.len() - 1)]);
    }
    // SAFETY: by the caller.
    unsafe {
        let mut sums = [[D::zero(); N]; M];
        for &run in block.runs {
            let (mut at, end) = (run, run + 4 * block.words);
            while at != end {
                let mut filter = [D::zero(); N];
                for j in 0..N {
                    filter[j] = D::load(panel + j * D::LANES);
                }
                next.prefetch();
                for i in 0..M {
                    let image = D::splat(starts[i].add_bytes(at));
                    for j in 0..N {
                        sums[i][j] = sums[i][j].dot(image, filter[j]);
                    }
                }
                (at, panel, next) = (at + 4, panel + N * D::LANES, next.add_bytes(bytes));
            }
        }
        sink.take(first, sums);
    }
    ahead.start = next;
}
