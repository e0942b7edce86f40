//! Depthwise 3x3 convolution from codes to codes with AVX-512 VNNI. A word holds one channel's column of the window.
//!
//! Unpacking 64 channels gives vector `j` quarter `j` of each 16, and packing the results puts them back in order.

use std::arch::x86_64::*;
use std::ops::Range;

use super::depthwise::{Shape, distance};
use super::format::Storage;
use super::requantize::Scaling;
use crate::kernel::{Call, Ptr, Site, pieces};
use crate::simd::{Extension, InstructionSet, first_lanes};

type Strip = [__m512i; 4];

pub fn suits(site: Site<'_>, shape: &Shape) -> bool {
    site.instructions == InstructionSet::Avx512
        && site.extension != Extension::None
        && shape.is_plain_3x3(site, Storage::Codes)
}

/// What is the same for all pixels of a strip.
struct Filter {
    columns: [Strip; 3],
    factors: [__m512; 4],
    offsets: [__m512; 4],
    mask: u64,
}

/// # Safety
/// The shape must suit, the rows and channels be the task's own, and the scratch have room for two strips.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub unsafe fn run(shape: &Shape, call: &Call<'_>, band: Range<usize>, channels: Range<usize>, scratch: Ptr) {
    let Shape { rows, columns, channels: pixel, .. } = *shape;
    let zero = _mm512_set1_epi8(shape.requantizer.input.zero as u8 as i8);
    let floor = _mm512_set1_epi8(if call.epilogue.relu { shape.requantizer.output.zero as u8 as i8 } else { 0 });
    for strip in pieces(channels, 64) {
        // SAFETY: by the caller.
        let filter = unsafe { prepare(shape, call, strip.clone(), scratch) };
        for row in band.clone() {
            let (top, y) = (row / rows.output * rows.input, row % rows.output);
            // A row of padding loads no lane.
            let (mut sources, mut masks) = ([call.inputs[0]; 3], [0; 3]);
            for tap in 0..3 {
                if let Some(source) = rows.source(y, tap) {
                    sources[tap] = call.inputs[0].add_bytes((top + source) * columns.input * pixel + strip.start);
                    masks[tap] = filter.mask;
                }
            }
            let column = |padded: usize| {
                let (x, mut codes) = (padded.wrapping_sub(columns.pad), [zero; 3]);
                if x < columns.input {
                    sources[2].add_bytes((x + rows.stride * columns.input) * pixel).prefetch();
                    for tap in 0..3 {
                        // SAFETY: the lanes lie in the input.
                        codes[tap] = unsafe {
                            _mm512_mask_loadu_epi8(zero, masks[tap], sources[tap].add_bytes(x * pixel).0.cast())
                        };
                    }
                }
                interleave(codes)
            };
            let mut to = call.outputs[0].add_bytes(row * columns.output * pixel + strip.start);
            let ahead = distance(&band, row, columns.output * pixel);
            let mut store = |window: [Strip; 3]| {
                // SAFETY: the lanes are the task's own.
                unsafe {
                    _mm512_mask_storeu_epi8(to.0.cast(), filter.mask, _mm512_max_epu8(convolve(&filter, window), floor))
                };
                to.add_bytes(ahead).prefetch_for_write();
                to = to.add_bytes(pixel);
            };
            let mut left = column(0);
            if columns.stride == 1 {
                let mut middle = column(1);
                for x in 0..columns.output {
                    let right = column(x + 2);
                    store([left, middle, right]);
                    (left, middle) = (middle, right);
                }
            } else {
                for x in 0..columns.output {
                    let right = column(2 * x + 2);
                    store([left, column(2 * x + 1), right]);
                    left = right;
                }
            }
        }
    }
}

/// A word's fourth byte meets a zero in the filter.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn interleave([top, middle, bottom]: [__m512i; 3]) -> Strip {
    let (low, high) = (_mm512_unpacklo_epi8(top, middle), _mm512_unpackhi_epi8(top, middle));
    let (lower, higher) = (_mm512_unpacklo_epi8(bottom, bottom), _mm512_unpackhi_epi8(bottom, bottom));
    [
        _mm512_unpacklo_epi16(low, lower),
        _mm512_unpackhi_epi16(low, lower),
        _mm512_unpacklo_epi16(high, higher),
        _mm512_unpackhi_epi16(high, higher),
    ]
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn convolve(filter: &Filter, window: [Strip; 3]) -> __m512i {
    let mut sums = [_mm512_setzero_si512(); 4];
    for j in 0..4 {
        for tap in 0..3 {
            sums[j] = _mm512_dpbusd_epi32(sums[j], window[tap][j], filter.columns[tap][j]);
        }
        let scaled = _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums[j]), filter.factors[j], filter.offsets[j]);
        sums[j] = _mm512_cvtps_epi32(_mm512_min_ps(_mm512_set1_ps(255.0), scaled));
    }
    _mm512_packus_epi16(_mm512_packs_epi32(sums[0], sums[1]), _mm512_packs_epi32(sums[2], sums[3]))
}

/// 64 consecutive numbers, in the order of unpacked channels.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn load_unpacked(from: Ptr) -> [__m512; 4] {
    // SAFETY: by the caller.
    let [a, b, c, d] = unsafe { from.0.cast::<[__m512; 4]>().read_unaligned() };
    let even = [_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d)];
    let odd = [_mm512_shuffle_f32x4::<0xDD>(a, b), _mm512_shuffle_f32x4::<0xDD>(c, d)];
    [
        _mm512_shuffle_f32x4::<0x88>(even[0], even[1]),
        _mm512_shuffle_f32x4::<0x88>(odd[0], odd[1]),
        _mm512_shuffle_f32x4::<0xDD>(even[0], even[1]),
        _mm512_shuffle_f32x4::<0xDD>(odd[0], odd[1]),
    ]
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
unsafe fn prepare(shape: &Shape, call: &Call<'_>, strip: Range<usize>, scratch: Ptr) -> Filter {
    let (scaling, zero) =
        (Scaling { factors: scratch, offsets: scratch + 64 }, _mm512_set1_ps(shape.requantizer.input.zero));
    let (mut columns, mut sums) = ([[_mm512_setzero_si512(); 4]; 3], [_mm512_setzero_ps(); 4]);
    // SAFETY: by the caller; the packed filter has whole strips.
    let (factors, mut offsets) = unsafe {
        for tap in 0..9 {
            let weights = load_unpacked(call.inputs[1] + tap * shape.padded() + strip.start);
            for j in 0..4 {
                let byte = _mm512_and_si512(_mm512_cvtps_epi32(weights[j]), _mm512_set1_epi32(0xff));
                let shifted = _mm512_sllv_epi32(byte, _mm512_set1_epi32(8 * (tap / 3) as i32));
                columns[tap % 3][j] = _mm512_or_si512(columns[tap % 3][j], shifted);
                sums[j] = _mm512_add_ps(sums[j], weights[j]);
            }
        }
        shape.prepare(call, strip.clone(), scaling);
        (load_unpacked(scaling.factors), load_unpacked(scaling.offsets))
    };
    for j in 0..4 {
        offsets[j] = _mm512_fnmadd_ps(_mm512_mul_ps(sums[j], zero), factors[j], offsets[j]);
    }
    Filter { columns, factors, offsets, mask: first_lanes(strip.len()) }
}
