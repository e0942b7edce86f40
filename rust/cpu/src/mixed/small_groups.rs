//! Convolution in groups of 4 to 32 channels and as many filters, in int8 or bf16 with AVX-512.
//!
//! As GEMMs the groups would leave lanes idle. Here a strip of 64 channels is loaded as it lies, and each lane sums the
//! filters that its own word stands for. A permutation swaps the words within each group, so a lane meets them all.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::Axis;

use super::format::Storage;
use super::packing::weight_scale;
use super::requantize::{Requantizer, Scaling};
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, Scratch, Site, pieces, tasks_for};
use crate::simd::{Avx512, Extension, InstructionSet, first_lanes, round_natively, to_bf16};
use crate::threads::share;

const STRIP: usize = 64;

/// The vectors of a strip's sums, and the pixels of a tile.
const SUMS: usize = 4;
const TILE: usize = 6;

pub fn compile(site: Site<'_>) -> Option<Box<dyn Kernel>> {
    let (geometry, requantizer) = (site.node.op.convolution()?, Requantizer::new(site));
    let [rows, columns]: [Axis; 2] = geometry.axes[..].try_into().ok()?;
    let (channels, group, storage) =
        (geometry.channels, geometry.channels / geometry.groups, requantizer.input.storage);
    let has_instructions = match storage {
        Storage::Codes => site.extension != Extension::None,
        // Processors with AMX are slow at this dot product.
        _ => site.extension == Extension::Bf16,
    };
    let suits = site.instructions == InstructionSet::Avx512
        && has_instructions
        && matches!(group, 4 | 8 | 16 | 32)
        && (geometry.groups > 1 && geometry.filters == channels && geometry.taps() <= u32::BITS as usize)
        && requantizer.output.storage == storage
        && site.node.epilogue.addend.or(site.node.epilogue.gate).is_none();
    if !suits {
        return None;
    }
    let (pixels, strips) = (geometry.batch * rows.output * columns.output, channels.div_ceil(STRIP));
    let tasks = tasks_for(geometry.products() * storage.bytes() / 96, site.threads);
    // Threads share the pixels of a large image, as in the steps around it, and the channels of a small one.
    let blocks = if pixels < 90 * site.threads { tasks.min(site.threads).min(strips) } else { 1 };
    let bands = (tasks / blocks).min((pixels / (90 * site.threads)).max(1) * site.threads / blocks).clamp(1, pixels);
    let taps_inside = |axis: Axis, position, bits: &dyn Fn(usize) -> u32| {
        (0..axis.kernel).filter(|&tap| axis.source(position, tap).is_some()).map(bits).sum::<u32>()
    };
    let (row_bits, column_bits) =
        (u32::MAX >> (32 - columns.kernel), (0..rows.kernel).map(|y| 1 << (y * columns.kernel)));
    let column_bits: u32 = column_bits.sum();
    let offset = |tap: usize| {
        (tap / columns.kernel * rows.dilation * columns.input + tap % columns.kernel * columns.dilation) * channels
    };
    Some(Box::new(SmallGroups {
        channels,
        group,
        rows,
        columns,
        pixels,
        bands,
        blocks,
        offsets: (0..geometry.taps()).map(|tap| offset(tap) * storage.bytes()).collect(),
        row_taps: (0..rows.output).map(|y| taps_inside(rows, y, &|tap| row_bits << (tap * columns.kernel))).collect(),
        column_taps: (0..columns.output).map(|x| taps_inside(columns, x, &|tap| column_bits << tap)).collect(),
        requantizer,
    }))
}

/// Its packed filter has, for each strip, tap and permutation, a vector of words for each of the sums. Then
/// come each channel's weight scale, and what the zero point adds to its sum.
struct SmallGroups {
    channels: usize,
    group: usize,
    rows: Axis,
    columns: Axis,
    pixels: usize,
    bands: usize,
    blocks: usize,
    /// The bytes from a window's corner to each tap.
    offsets: Vec<usize>,
    /// For each row and each column of the output, a bit for each tap that is not in the padding along that axis.
    row_taps: Vec<u32>,
    column_taps: Vec<u32>,
    requantizer: Requantizer,
}

/// The windows of a tile. Missing pixels repeat the last.
struct Windows {
    corners: [Ptr; TILE],
    taps: [u32; TILE],
    outputs: [Ptr; TILE],
}

impl Kernel for SmallGroups {
    /// The scaling in the order of the channels and in that of the sums, and then a pixel of padding.
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: 5 * self.padded() }
    }

    fn packing(&self) -> Option<Packing> {
        let form = ("permutations of groups", self.bytes(), self.requantizer.input.zero.to_bits());
        Some(Packing::new(form, self.strip_start(self.padded()) + 2 * self.channels))
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        let (taps, word, scales) = (self.offsets.len(), 4 / self.bytes(), to + self.strip_start(self.padded()));
        let size = self.group * taps;
        call.parallel_ranges::<Avx512>(self.padded() / STRIP, 8 * STRIP * size, |strips, _| {
            for first in strips.map(|strip| strip * STRIP) {
                // SAFETY: by the caller; the strip and its scales are the task's own.
                unsafe {
                    let start = (to + self.strip_start(first)).0.cast::<u32>();
                    let words = std::slice::from_raw_parts_mut(start, self.strip_start(STRIP));
                    words.fill(0);
                    for filter in first..self.channels.min(first + STRIP) {
                        let weights = std::slice::from_raw_parts((call.inputs[1] + filter * size).0, size);
                        let (scale, mut sum) = (weight_scale(weights), 0);
                        for (index, &weight) in weights.iter().enumerate() {
                            let (channel, tap) = (index / taps, index % taps);
                            let code = scale.quantize(weight);
                            sum += i32::from(code);
                            let bits = if word == 4 { code.cast_unsigned().into() } else { to_bf16(weight) };
                            let permutation = (channel / word) ^ (filter % self.group / word);
                            words[(tap * self.permutations() + permutation) * STRIP + self.place(filter - first)] |=
                                u32::from(bits) << (32 / word * (channel % word));
                        }
                        (scales + filter).write(if word == 4 { scale.scale } else { 1.0 });
                        (scales + self.channels + filter).write(sum as f32 * self.requantizer.input.zero);
                    }
                }
            }
        });
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let this = &*self;
        call.parallel_for::<Avx512>(
            this.bands * this.blocks,
            #[inline(always)]
            |task, scratch| {
                let tiles = share(this.pixels.div_ceil(TILE), this.bands, task / this.blocks);
                let strips = share(this.padded() / STRIP, this.blocks, task % this.blocks);
                let pixels = tiles.start * TILE..this.pixels.min(tiles.end * TILE);
                let channels = strips.start * STRIP..this.channels.min(strips.end * STRIP);
                // SAFETY: by the caller; tasks differ in their pixels or their channels.
                unsafe {
                    match this.bytes() {
                        1 => this.task::<false>(call, pixels, channels, scratch),
                        _ => this.task::<true>(call, pixels, channels, scratch),
                    }
                }
            },
        );
        Ok(())
    }
}

impl SmallGroups {
    #[inline(always)]
    fn bytes(&self) -> usize {
        self.requantizer.input.bytes()
    }

    #[inline(always)]
    fn padded(&self) -> usize {
        self.channels.next_multiple_of(STRIP)
    }

    /// The words of a group.
    #[inline(always)]
    fn permutations(&self) -> usize {
        self.group * self.bytes() / 4
    }

    #[inline(always)]
    fn strip_start(&self, first_channel: usize) -> usize {
        first_channel * self.offsets.len() * self.permutations()
    }

    /// Where a strip's sums have one of its channels.
    #[inline(always)]
    fn place(&self, channel: usize) -> usize {
        match self.bytes() {
            1 => channel % 4 * LINE + channel / 4,
            _ => (channel / 32 * 2 + channel % 2) * LINE + channel % 32 / 2,
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn task<const IS_BF16: bool>(&self, call: &Call<'_>, pixels: Range<usize>, own: Range<usize>, scratch: Ptr) {
        let Self { channels, rows, columns, .. } = *self;
        let (padded, bytes) = (self.padded(), if IS_BF16 { 2 } else { 1 });
        let [in_order, scaling] =
            [0, 2].map(|at| Scaling { factors: scratch + at * padded, offsets: scratch + (at + 1) * padded });
        let (padding, scales) = (scratch + 4 * padded, call.inputs[1] + self.strip_start(padded) + own.start);
        // SAFETY: by the caller; the scratch has its parts.
        unsafe {
            self.requantizer.prepare(&call.epilogue, own.clone(), scales, scales + channels, in_order.at(own.start));
            for channel in own.clone() {
                let place = channel / STRIP * STRIP + self.place(channel % STRIP);
                (scaling.factors + place).write((in_order.factors + channel).read());
                (scaling.offsets + place).write((in_order.offsets + channel).read());
            }
            padding.0.cast::<u8>().write_bytes(self.requantizer.input.zero as u8, channels * bytes);
        }
        let (line, mut x) = (pixels.start / columns.output, pixels.start % columns.output);
        let (mut image, mut y) = (line / rows.output, line % rows.output);
        for tile in pieces(pixels, TILE) {
            let mut windows = Windows { corners: [Ptr::NULL; TILE], taps: [0; TILE], outputs: [Ptr::NULL; TILE] };
            for i in 0..TILE {
                let top = (image * rows.input + y * rows.stride).wrapping_sub(rows.pad);
                let corner = top.wrapping_mul(columns.input).wrapping_add(x * columns.stride).wrapping_sub(columns.pad);
                windows.corners[i] = call.inputs[0].add_bytes(corner.wrapping_mul(channels * bytes));
                windows.taps[i] = self.row_taps[y] & self.column_taps[x];
                windows.outputs[i] = call.outputs[0].add_bytes((tile.start + i).min(tile.end - 1) * channels * bytes);
                if i + 1 < tile.len() || tile.len() == TILE {
                    x += 1;
                    if x == columns.output {
                        (x, y, image) = if y + 1 == rows.output { (0, 0, image + 1) } else { (0, y + 1, image) };
                    }
                }
            }
            for strip in pieces(own.clone(), STRIP) {
                // SAFETY: by the caller; only taps inside the image are read from it.
                unsafe {
                    let sums = self.multiply::<IS_BF16>(&windows, padding, call.inputs[1], strip.clone());
                    self.store::<IS_BF16>(&windows, sums, scaling.at(strip.start), call.epilogue.relu, strip);
                }
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn multiply<const IS_BF16: bool>(
        &self,
        windows: &Windows,
        padding: Ptr,
        packed: Ptr,
        strip: Range<usize>,
    ) -> [[__m512i; SUMS]; TILE] {
        let vectors = if IS_BF16 { 2 } else { 1 };
        let (start, mask) = (strip.start * vectors, first_lanes(strip.len() * vectors / 4));
        let (mut weights, mut sums) = (packed + self.strip_start(strip.start), [[_mm512_setzero_si512(); SUMS]; TILE]);
        let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        for i in 0..TILE {
            for vector in 0..vectors {
                windows.outputs[i].add_bytes(start + 64 * vector).prefetch_for_write();
            }
        }
        for (tap, &offset) in self.offsets.iter().enumerate() {
            let mut sources = [padding; TILE];
            for i in 0..TILE {
                let is_inside = windows.taps[i] >> tap & 1 == 1;
                sources[i] = std::hint::select_unpredictable(is_inside, windows.corners[i].add_bytes(offset), padding);
            }
            for permutation in 0..self.permutations() {
                let order = _mm512_xor_si512(lanes, _mm512_set1_epi32(permutation as i32));
                // SAFETY: by the caller; the packed filter has whole strips.
                unsafe {
                    let filter = weights.0.cast::<[__m512i; SUMS]>().read_unaligned();
                    for i in 0..TILE {
                        for vector in 0..vectors {
                            let from = sources[i].add_bytes(start + 64 * vector).0.cast();
                            let words = _mm512_maskz_loadu_epi32((mask >> (16 * vector)) as u16, from);
                            let words = _mm512_permutexvar_epi32(order, words);
                            for j in vector * SUMS / vectors..(vector + 1) * SUMS / vectors {
                                sums[i][j] = dot::<IS_BF16>(sums[i][j], words, filter[j]);
                            }
                        }
                    }
                }
                weights = weights + STRIP;
            }
        }
        sums
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn store<const IS_BF16: bool>(
        &self,
        windows: &Windows,
        sums: [[__m512i; SUMS]; TILE],
        scaling: Scaling,
        relu: bool,
        strip: Range<usize>,
    ) {
        let floor = _mm512_set1_ps(if relu { self.requantizer.output.zero } else { f32::NEG_INFINITY });
        let mask = first_lanes(strip.len());
        for i in 0..TILE {
            let mut values = [floor; SUMS];
            // SAFETY: by the caller; the scaling has room for whole strips.
            unsafe {
                for j in 0..SUMS {
                    let sum = if IS_BF16 { _mm512_castsi512_ps(sums[i][j]) } else { _mm512_cvtepi32_ps(sums[i][j]) };
                    let (factor, offset) = ((scaling.factors + j * LINE).0, (scaling.offsets + j * LINE).0);
                    values[j] =
                        _mm512_max_ps(floor, _mm512_fmadd_ps(sum, _mm512_loadu_ps(factor), _mm512_loadu_ps(offset)));
                }
                if IS_BF16 {
                    for vector in 0..2 {
                        let to = windows.outputs[i].add_bytes(2 * strip.start + 64 * vector).0.cast();
                        let halves = interleaved_bf16([values[2 * vector], values[2 * vector + 1]]);
                        _mm512_mask_storeu_epi16(to, (mask >> (32 * vector)) as u32, halves);
                    }
                } else {
                    _mm512_mask_storeu_epi8(
                        windows.outputs[i].add_bytes(strip.start).0.cast(),
                        mask,
                        interleaved_codes(values),
                    );
                }
            }
        }
    }
}

/// As in the microkernels, assembly keeps each sum in its register.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dot<const IS_BF16: bool>(mut sums: __m512i, image: __m512i, filter: __m512i) -> __m512i {
    // SAFETY: the caller knows that the processor has the instruction, which touches only these registers.
    unsafe {
        match IS_BF16 {
            true => {
                asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) image, in(zmm_reg) filter, options(nomem, nostack, preserves_flags))
            }
            false => {
                asm!("vpdpbusd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) image, in(zmm_reg) filter, options(nomem, nostack, preserves_flags))
            }
        }
    }
    sums
}

/// Each word gets its lane of all four.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn interleaved_codes(values: [__m512; SUMS]) -> __m512i {
    let mut whole = [_mm512_setzero_si512(); SUMS];
    for j in 0..SUMS {
        whole[j] = _mm512_cvtps_epi32(_mm512_min_ps(_mm512_set1_ps(255.0), values[j]));
    }
    let bytes = _mm512_packus_epi16(_mm512_packs_epi32(whole[0], whole[1]), _mm512_packs_epi32(whole[2], whole[3]));
    _mm512_shuffle_epi8(bytes, _mm512_set4_epi32(0x0f0b_0703, 0x0e0a_0602, 0x0d09_0501, 0x0c08_0400))
}

/// Each word gets its lane of both.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub unsafe fn interleaved_bf16([even, odd]: [__m512; 2]) -> __m512i {
    const ORDER: [u16; 32] = {
        let (mut order, mut lane) = ([0; 32], 0);
        while lane < 32 {
            order[lane] = (lane / 2 + lane % 2 * 16) as u16;
            lane += 1;
        }
        order
    };
    // SAFETY: the caller knows that the processor has AVX-512 BF16, and the array fills a vector.
    unsafe { _mm512_permutexvar_epi16(_mm512_loadu_si512(ORDER.as_ptr().cast()), round_natively(even, odd)) }
}
