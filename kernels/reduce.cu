// Folds a formula over some axes, in one launch and always in the same order.
//
// A block's threads form a grid of kept lanes, one for each pack of outputs, by folding lanes; whichever walks the
// innermost loop varies fastest, so that accesses coalesce. Where there are too few outputs to fill the card, several
// blocks share them, and the one that finishes last combines their partial results. The host defines TAKES_MAXIMUM.

struct ReduceParams {
  Output output;
  float* partials;
  // One for each column of blocks. They are zero before and after.
  u32* arrivals;
  Formula formula;
  Loops kept, folded;
  // A power of two.
  u32 folding_lanes;
  u32 innermost_is_kept;
};

DEVICE float neutral() { return TAKES_MAXIMUM ? minus_infinity() : 0.0f; }

DEVICE float fold(float a, float b) { return TAKES_MAXIMUM ? fmaxf(a, b) : a + b; }

template <int N>
DEVICE Pack<N> fold(Pack<N> a, Pack<N> b) {
  EACH(i) a.at[i] = fold(a.at[i], b.at[i]);
  return a;
}

// Folding lane 0 gets the total over the folding lanes, which are `spacing` threads apart.
template <int N>
DEVICE Pack<N> fold_lanes(Pack<N> total, u32 lane, u32 lanes, u32 spacing) {
  __shared__ Pack<N> totals[BLOCK];
  for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
    if (lane >= distance && lane < 2 * distance) totals[threadIdx.x] = total;
    __syncthreads();
    if (lane < distance) total = fold(total, totals[threadIdx.x + distance * spacing]);
  }
  return total;
}

DEVICE bool is_last_to_arrive(u32* arrivals) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  // The counter wraps to zero as the last block arrives.
  if (threadIdx.x == 0) is_last = atomicInc(arrivals, gridDim.y - 1) == gridDim.y - 1;
  __syncthreads();
  __threadfence();
  return is_last;
}

template <int N>
DEVICE void reduce(const ReduceParams& p) {
  const u32 lanes = p.folding_lanes, kept_lanes = BLOCK / lanes;
  const u32 spacing = p.innermost_is_kept ? kept_lanes : 1;
  const u32 lane = threadIdx.x / spacing % lanes;
  const u32 kept = blockIdx.x * kept_lanes + (p.innermost_is_kept ? threadIdx.x % kept_lanes : threadIdx.x / lanes);
  const bool is_real = kept < p.kept.turns;
  const Offsets start = p.kept.advance(Offsets{}, is_real ? kept : 0);

  Pack<N> total = splat<N>(neutral());
  if (is_real) {
#pragma unroll 4
    for (u32 turn = blockIdx.y * lanes + lane; turn < p.folded.turns; turn += gridDim.y * lanes) {
      total = fold(total, p.formula.at<N>(p.folded.advance(start, turn)).of[0]);
    }
  }
  total = fold_lanes(total, lane, lanes, spacing);

  if (gridDim.y > 1) {
    if (is_real && lane == 0) store(p.partials + (blockIdx.y * p.kept.turns + kept) * N, total);
    if (!is_last_to_arrive(p.arrivals + blockIdx.x)) return;
    total = splat<N>(neutral());
#pragma unroll 4
    for (u32 part = lane; is_real && part < gridDim.y; part += lanes) {
      EACH(i) total.at[i] = fold(total.at[i], __ldcg(p.partials + (part * p.kept.turns + kept) * N + i));
    }
    total = fold_lanes(total, lane, lanes, spacing);
  }

  if (!is_real || lane != 0) return;
  const u32 index = start.of[OPERANDS - 1];
  if (p.innermost_is_kept) {
    EACH(i) p.output.finish(index + i * p.formula.steps[OPERANDS - 1], splat<1>(total.at[i]));
  } else {
    float whole = neutral();
    EACH(i) whole = fold(whole, total.at[i]);
    p.output.finish(index, splat<1>(whole));
  }
}

PACKED_KERNELS(reduce, ReduceParams)
