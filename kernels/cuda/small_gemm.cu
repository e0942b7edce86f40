// A matrix product with little arithmetic, where only the launch latency counts. Up to a warp takes each result.

struct SmallGemmParams {
  Output output;
  const float *left, *right;
  Divisor columns;
  u32 count, depth;
  // Those that share one result: a power of two.
  u32 lanes;
  // From one row of the left matrix or column of the right one to the next, and along the depth.
  u32 left_pitch, left_step, right_pitch, right_step;
};

// With packs, both steps are 1.
template <int N>
DEVICE void small_gemm(const SmallGemmParams& p) {
  constexpr u32 BATCH = 8;
  const u32 index = thread_index() / p.lanes, member = threadIdx.x % p.lanes, step = p.lanes * N;
  u32 row = min(index, p.count - 1);
  const float* right = p.right + p.columns.pop(row) * p.right_pitch;
  const float* left = p.left + row * p.left_pitch;
  float total = 0.0f;
  for (u32 first = member * N; first < p.depth; first += BATCH * step) {
    const auto exists = [&](u32 turn) { return first + turn * step < p.depth; };
    Pack<N> a[BATCH], b[BATCH];
    UNROLLED(turn, BATCH) {
      const u32 at = exists(turn) ? first + turn * step : first;
      a[turn] = load<N>(left + at * p.left_step), b[turn] = load<N>(right + at * p.right_step);
    }
    all_loads_started();
    UNROLLED(turn, BATCH) if (exists(turn)) EACH(i) total += a[turn].at[i] * b[turn].at[i];
  }
  for (u32 distance = p.lanes / 2; distance > 0; distance /= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
  if (member == 0 && index < p.count) p.output.finish(index, splat<1>(total));
}

BOUNDED_KERNEL(small_gemm_1, SmallGemmParams, BLOCK, 4) { small_gemm<1>(p); }

BOUNDED_KERNEL(small_gemm_wide, SmallGemmParams, BLOCK, 2) { small_gemm<WIDE>(p); }
