// Applies an epilogue to what a product left unfinished.

struct EpilogueParams {
  Output output;
  u32 packs;
};

// In place, after a library call that could not.
template <int N>
DEVICE void epilogue(const EpilogueParams& p) {
  const u32 pack = thread_index();
  if (pack < p.packs) p.output.finish(pack * N, load<N>(p.output.values + p.output.spread(pack * N, p.output.gap)));
}

PACKED_KERNELS(epilogue, EpilogueParams)

// After a library call that did all of it, in fp16.
template <int N>
DEVICE void check_range(const EpilogueParams& p) {
  const u32 pack = thread_index();
  if (pack < p.packs) p.output.check.of<Result>(load<N>(p.output.values + p.output.spread(pack * N, p.output.gap)));
}

PACKED_KERNELS(check_range, EpilogueParams)

struct SplitKParams {
  Output output;
  const float* partial_sums;
  u32 packs, splits;
  // The threads that share a pack: a power of two, up to the warps of a block.
  u32 lanes;
};

// Adds up the partial sums of a split-K product.
BOUNDED_KERNEL(split_k_reduce, SplitKParams, BLOCK, 4) {
  constexpr u32 N = 4, BATCH = 8;
  __shared__ Pack<N> totals[BLOCK];
  const u32 breadth = BLOCK / p.lanes, lane = threadIdx.x / breadth,
            pack = blockIdx.x * breadth + threadIdx.x % breadth;
  Pack<N> total = splat<N>(0.0f);
  for (u32 first = lane; pack < p.packs && first < p.splits; first += BATCH * p.lanes) {
    Loading<N> sums[BATCH];
    UNROLLED(turn, BATCH) {
      const u32 split = first + turn * p.lanes;
      if (split < p.splits) sums[turn].start(p.partial_sums + (split * p.packs + pack) * N);
    }
    all_loads_started();
    UNROLLED(turn, BATCH) total += sums[turn].get<float>();
  }
  if (p.lanes > 1) {
    totals[threadIdx.x] = total;
    __syncthreads();
  }
  if (lane != 0 || pack >= p.packs) return;
  UNROLLED(other, BLOCK / WARP) if (other > 0 && other < p.lanes) total += totals[threadIdx.x + other * breadth];
  p.output.finish(pack * N, total);
}
