//! Depthwise 3x3 convolution from bf16 to bf16 with AVX-512, in registers. A load holds 32 channels, which a shift and a
//! mask widen to the even and the odd ones. Each column of the input is added to the three outputs that see it.

use std::arch::x86_64::*;
use std::ops::Range;

use super::depthwise::{Shape, distance};
use super::format::Storage;
use super::requantize::Scaling;
use super::small_groups::interleaved_bf16;
use crate::kernel::{Call, Ptr, Site, pieces};
use crate::simd::first_lanes;

/// The even channels, and the odd.
type Pair = [__m512; 2];

pub fn suits(site: Site<'_>, shape: &Shape) -> bool {
    site.extension.has_bf16() && shape.is_plain_3x3(site, Storage::Bf16 { is_native: true })
}

/// # Safety
/// The shape must suit, the rows and channels be the task's own, and the scratch have room for two strips.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn run(shape: &Shape, call: &Call<'_>, band: Range<usize>, channels: Range<usize>, scratch: Ptr) {
    let (&Shape { rows, columns, .. }, pixel) = (shape, 2 * shape.channels);
    let floor = _mm512_set1_ps(if call.epilogue.relu { 0.0 } else { f32::NEG_INFINITY });
    for strip in pieces(channels, 32) {
        let (mask, mut filter) = (first_lanes(strip.len()) as u32, [[[floor; 2]; 3]; 3]);
        // SAFETY: by the caller; the packed filter has whole strips.
        let bias = unsafe {
            for tap in 0..9 {
                filter[tap % 3][tap / 3] = load_pair(call.inputs[1] + tap * shape.padded() + strip.start);
            }
            shape.prepare(call, strip.clone(), Scaling { factors: scratch, offsets: scratch + 32 });
            load_pair(scratch + 32)
        };
        for row in band.clone() {
            let (top, y) = (row / rows.output * rows.input, row % rows.output);
            // A row of padding loads no lane.
            let (mut sources, mut masks) = ([call.inputs[0]; 3], [0; 3]);
            for tap in 0..3 {
                if let Some(source) = rows.source(y, tap) {
                    sources[tap] = call.inputs[0].add_bytes((top + source) * columns.input * pixel + 2 * strip.start);
                    masks[tap] = mask;
                }
            }
            let column = |padded: usize| {
                let (x, mut halves) = (padded.wrapping_sub(columns.pad), [_mm512_setzero_si512(); 3]);
                if x < columns.input {
                    sources[2].add_bytes((x + rows.stride * columns.input) * pixel).prefetch();
                    for tap in 0..3 {
                        // SAFETY: the lanes lie in the input.
                        halves[tap] =
                            unsafe { _mm512_maskz_loadu_epi16(masks[tap], sources[tap].add_bytes(x * pixel).0.cast()) };
                    }
                }
                halves
            };
            let mut to = call.outputs[0].add_bytes(row * columns.output * pixel + 2 * strip.start);
            let ahead = distance(&band, row, columns.output * pixel);
            let mut store = |[even, odd]: Pair| {
                // SAFETY: the processor has the instructions, and the lanes are the task's own.
                unsafe {
                    let halves = interleaved_bf16([_mm512_max_ps(floor, even), _mm512_max_ps(floor, odd)]);
                    _mm512_mask_storeu_epi16(to.0.cast(), mask, halves);
                }
                to.add_bytes(ahead).prefetch_for_write();
                to = to.add_bytes(pixel);
            };
            let mut begun = add(bias, column(0), &filter[0]);
            if columns.stride == 1 {
                let second = column(1);
                let mut nearly = add(begun, second, &filter[1]);
                begun = add(bias, second, &filter[0]);
                for x in 0..columns.output {
                    let right = column(x + 2);
                    store(add(nearly, right, &filter[2]));
                    (nearly, begun) = (add(begun, right, &filter[1]), add(bias, right, &filter[0]));
                }
            } else {
                for x in 0..columns.output {
                    let (nearly, right) = (add(begun, column(2 * x + 1), &filter[1]), column(2 * x + 2));
                    store(add(nearly, right, &filter[2]));
                    begun = add(bias, right, &filter[0]);
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn add([mut even, mut odd]: Pair, column: [__m512i; 3], weights: &[Pair; 3]) -> Pair {
    for row in 0..3 {
        even = _mm512_fmadd_ps(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(column[row])), weights[row][0], even);
        odd = _mm512_fmadd_ps(
            _mm512_castsi512_ps(_mm512_and_si512(column[row], _mm512_set1_epi32(-1 << 16))),
            weights[row][1],
            odd,
        );
    }
    [even, odd]
}

#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn load_pair(from: Ptr) -> Pair {
    // SAFETY: the caller vouches for 32 numbers.
    let [low, high] = unsafe { from.0.cast::<Pair>().read_unaligned() };
    let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    [
        _mm512_permutex2var_ps(low, even, high),
        _mm512_permutex2var_ps(low, _mm512_or_si512(even, _mm512_set1_epi32(1)), high),
    ]
}
