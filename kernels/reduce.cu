// Folds a formula over some axes, in one launch and always in the same order.
//
// A block's threads form a grid of kept lanes, one for each pack of outputs, by folding lanes; whichever walks the
// innermost loop varies fastest, so that accesses coalesce. Where there are too few outputs to fill the card, several
// blocks share them, and the one that finishes last combines their partial results. The host defines TAKES_MAXIMUM.

struct ReduceParams {
  // The first result, and the others, which have no epilogue. There is a spare element.
  Output output;
  float* further_outputs[RESULTS];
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

#define EACH_RESULT(r) _Pragma("unroll") for (int r = 0; r < RESULTS; ++r)

template <int N>
DEVICE Results<N> neutral_results() {
  Results<N> results;
  EACH_RESULT(r) results.of[r] = splat<N>(neutral());
  return results;
}

template <int N>
DEVICE Results<N> fold(Results<N> a, const Results<N>& b) {
  EACH_RESULT(r) EACH(i) a.of[r].at[i] = fold(a.of[r].at[i], b.of[r].at[i]);
  return a;
}

// Folds `term` of `first`, `first + step` and so on below `end`, with several loads in flight.
template <int N, typename Term>
DEVICE Results<N> fold_series(u32 first, u32 step, u32 end, Term term) {
  constexpr u32 BATCH = INPUTS > 3 ? 2 : 4;
  Results<N> total = neutral_results<N>();
  for (; first + (BATCH - 1) * step < end; first += BATCH * step) {
#pragma unroll
    for (u32 member = 0; member < BATCH; ++member) total = fold(total, term(first + member * step));
  }
#pragma unroll 1
  for (; first < end; first += step) total = fold(total, term(first));
  return total;
}

// Folding lane 0 gets the total over the folding lanes, which are `spacing` threads apart.
template <int N>
DEVICE Results<N> fold_lanes(Results<N> total, u32 lane, u32 lanes, u32 spacing) {
  __shared__ Results<N> totals[BLOCK];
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

  const auto element = [&](u32 turn) { return p.formula.at<N>(p.folded.advance(start, turn)); };
  Results<N> total = fold_series<N>(blockIdx.y * lanes + lane, gridDim.y * lanes, is_real ? p.folded.turns : 0, element);
  total = fold_lanes(total, lane, lanes, spacing);

  if (gridDim.y > 1) {
    Results<N>* partials = reinterpret_cast<Results<N>*>(p.partials) + kept;
    if (is_real && lane == 0) partials[blockIdx.y * p.kept.turns] = total;
    if (!is_last_to_arrive(p.arrivals + blockIdx.x)) return;
    total = fold_series<N>(lane, lanes, is_real ? gridDim.y : 0, [&](u32 part) { return partials[part * p.kept.turns]; });
    total = fold_lanes(total, lane, lanes, spacing);
  }

  if (!is_real || lane != 0) return;
  EACH_RESULT(r) {
    const auto write = [&](u32 index, float value) {
      if (r == 0) p.output.finish(index, splat<1>(value));
      else p.further_outputs[r - 1][index] = value;
    };
    if (p.innermost_is_kept) {
      EACH(i) write(start.of[OPERANDS - 1] + i * p.formula.steps[OPERANDS - 1], total.of[r].at[i]);
    } else {
      float whole = neutral();
      EACH(i) whole = fold(whole, total.of[r].at[i]);
      write(start.of[OPERANDS - 1], whole);
    }
  }
}

PACKED_KERNELS(reduce, ReduceParams)
