// Softmax and top-k. A line is the elements along their axis.

struct LineParams {
  float* output;
  // Of top-k.
  float* positions;
  const float* input;
  u32 lines, length, k;
  // The distance between a line's elements.
  Divisor inner;

  // Where a line starts, in a value whose axis has this size.
  DEVICE u32 start(u32 line, u32 size) const {
    const u32 within = inner.pop(line);
    return line * size * inner.value + within;
  }
};

// Reduces a value over the thread group of one line: a thread, a warp or a block. Each call has its own shared memory.
template <u32 GROUP, typename WarpFold>
DEVICE float over_group(float value, float neutral, WarpFold over_warp) {
  if (GROUP > 1) value = over_warp(value);
  if constexpr (GROUP > WARP) {
    __shared__ float of_warps[GROUP / WARP];
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = over_warp(threadIdx.x % WARP < GROUP / WARP ? of_warps[threadIdx.x % WARP] : neutral);
  }
  return value;
}

template <u32 GROUP>
DEVICE void softmax(const LineParams& p) {
  const u32 line = blockIdx.x * (BLOCK / GROUP) + threadIdx.x / GROUP, member = threadIdx.x % GROUP;
  if (line >= p.lines) return;
  const u32 start = p.start(line, p.length), step = p.inner.value;
  const float* input = p.input + start;
  float greatest = minus_infinity(), total = 0.0f;
  for (u32 i = member; i < p.length; i += GROUP) greatest = fmaxf(greatest, input[i * step]);
  greatest = over_group<GROUP>(greatest, minus_infinity(), [](float value) { return warp_max(value); });
  for (u32 i = member; i < p.length; i += GROUP) total += expf(input[i * step] - greatest);
  total = over_group<GROUP>(total, 0.0f, [](float value) { return warp_sum(value); });
  for (u32 i = member; i < p.length; i += GROUP) p.output[start + i * step] = expf(input[i * step] - greatest) / total;
}

KERNEL(softmax_by_thread, LineParams) { softmax<1>(p); }

KERNEL(softmax_by_warp, LineParams) { softmax<WARP>(p); }

KERNEL(softmax_by_block, LineParams) { softmax<BLOCK>(p); }

// A key that orders elements by value and then by position, with NaN as minus infinity. It is never 0.
DEVICE u64 rank_key(float value, u32 position) {
  const u32 bits = __float_as_uint(value == value ? value + 0.0f : minus_infinity());
  return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | position;
}

// A warp takes each line, and finds the best key below the previous one k times.
KERNEL(top_k, LineParams) {
  const u32 line = blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP, member = threadIdx.x % WARP;
  if (line >= p.lines) return;
  const float* input = p.input + p.start(line, p.length);
  u64 previous = ~0ull;
  for (u32 rank = 0; rank < p.k; ++rank) {
    u64 best = 0;
    for (u32 i = member; i < p.length; i += WARP) {
      const u64 key = rank_key(input[i * p.inner.value], i);
      if (key < previous) best = max(best, key);
    }
    for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
      best = max(best, __shfl_xor_sync(ALL_LANES, best, distance));
    }
    previous = best;
    if (member == 0) {
      const u32 index = p.start(line, p.k) + rank * p.inner.value;
      p.output[index] = input[u32(best) * p.inner.value];
      p.positions[index] = u32(best);
    }
  }
}
