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
  // Few blocks have long lines, so each thread keeps a batch of loads in flight.
  constexpr u32 BATCH = GROUP == BLOCK ? 16 : 4;
  const auto for_each = [&](auto visit) {
    for (u32 first = member; first < p.length; first += BATCH * GROUP) {
      const auto exists = [&](u32 turn) { return first + turn * GROUP < p.length; };
      const auto index = [&](u32 turn) { return start + (first + turn * GROUP) * step; };
      float values[BATCH];
      UNROLLED(turn, BATCH) values[turn] = exists(turn) ? p.input[index(turn)] : 0.0f;
      all_loads_started();
      UNROLLED(turn, BATCH) if (exists(turn)) visit(index(turn), values[turn]);
    }
  };
  float greatest = minus_infinity(), total = 0.0f;
  for_each([&](u32, float value) { greatest = fmaxf(greatest, value); });
  greatest = over_group<GROUP>(greatest, minus_infinity(), [](float value) { return warp_max(value); });
  for_each([&](u32, float value) { total += expf(value - greatest); });
  total = over_group<GROUP>(total, 0.0f, [](float value) { return warp_sum(value); });
  for_each([&](u32 index, float value) { p.output[index] = expf(value - greatest) / total; });
}

KERNEL(softmax_by_thread, LineParams) { softmax<1>(p); }

KERNEL(softmax_by_warp, LineParams) { softmax<WARP>(p); }

KERNEL(softmax_by_block, LineParams) { softmax<BLOCK>(p); }

// A key that orders elements by value and then by position, with NaN as minus infinity. It is never 0.
DEVICE u64 rank_key(float value, u32 position) {
  const u32 bits = __float_as_uint(value == value ? value + 0.0f : minus_infinity());
  return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | position;
}

// A thread or a warp takes each line, and finds the best key below the previous one k times.
template <u32 GROUP>
DEVICE void top_k(const LineParams& p) {
  const u32 line = blockIdx.x * (BLOCK / GROUP) + threadIdx.x / GROUP, member = threadIdx.x % GROUP;
  if (line >= p.lines) return;
  const float* input = p.input + p.start(line, p.length);
  u64 previous = ~0ull;
  for (u32 rank = 0; rank < p.k; ++rank) {
    u64 best = 0;
    for (u32 i = member; i < p.length; i += GROUP) {
      const u64 key = rank_key(input[i * p.inner.value], i);
      if (key < previous) best = max(best, key);
    }
    for (u32 distance = GROUP / 2; distance > 0; distance /= 2) {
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

KERNEL(top_k_by_thread, LineParams) { top_k<1>(p); }

KERNEL(top_k_by_warp, LineParams) { top_k<WARP>(p); }
