// Reduces a formula over some axes, in one launch and always in the same order.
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
  Loops kept, reduced;
  // A power of two.
  u32 folding_lanes;
  u32 innermost_is_kept;
};

DEVICE float neutral() { return TAKES_MAXIMUM ? minus_infinity() : 0.0f; }

DEVICE float fold(float a, float b) { return TAKES_MAXIMUM ? fmaxf(a, b) : a + b; }

#define EACH_RESULT(r) UNROLLED(r, RESULTS)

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

// Reduces `finish(start(i))` for i from `first` to `end` by `step`, with the loads of BATCH starts in flight.
template <int N, u32 BATCH, typename Start, typename Finish>
DEVICE Results<N> fold_series(u32 first, u32 step, u32 end, Start start, Finish finish) {
  Results<N> total = neutral_results<N>();
#pragma unroll 1
  for (; first < end; first += BATCH * step) {
    const auto exists = [&](u32 member) { return first + member * step < end; };
    decltype(start(0)) started[BATCH];
    UNROLLED(member, BATCH) started[member] = start(exists(member) ? first + member * step : first);
    all_loads_started();
    UNROLLED(member, BATCH) {
      const Results<N> next = fold(total, finish(started[member]));
      EACH_RESULT(r) EACH(i) total.of[r].at[i] = exists(member) ? next.of[r].at[i] : total.of[r].at[i];
    }
  }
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

template <int N, bool BY_COLUMNS = false>
DEVICE void reduce(const ReduceParams& p) {
  const u32 lanes = p.folding_lanes, kept_lanes = BLOCK / lanes;
  const u32 spacing = p.innermost_is_kept ? kept_lanes : 1;
  const u32 lane = threadIdx.x / spacing % lanes;
  const u32 kept = blockIdx.x * kept_lanes + (p.innermost_is_kept ? threadIdx.x % kept_lanes : threadIdx.x / lanes);
  const bool is_real = kept < p.kept.turns;
  const Offsets start = p.kept.advance(Offsets{}, is_real ? kept : 0);

  const u32 first = blockIdx.y * lanes + lane, step = gridDim.y * lanes, end = is_real ? p.reduced.turns : 0;
  const auto unchanged = [](const Results<N>& results) { return results; };
  Results<N> total;
  if constexpr (BY_COLUMNS) {
    // From the last row, which the step before has left in the cache, to the first, which the next step needs first.
    const Column column(p.formula, p.reduced.strides[0], is_real ? kept : 0);
    const auto pixel = [&](u32 turn) { return column.start(end - 1 - turn); };
    total =
        fold_series<N, COLUMN_BATCH>(first, step, end, pixel, [&](const auto& pixel) { return column.results(pixel); });
  } else {
    const auto element = [&](u32 turn) { return p.formula.at<N>(p.reduced.advance(start, turn)); };
    total = fold_series<N, (INPUTS > 3 ? 2 : 4)>(first, step, end, element, unchanged);
  }
  total = fold_lanes(total, lane, lanes, spacing);

  if (gridDim.y > 1) {
    Results<N>* partials = reinterpret_cast<Results<N>*>(p.partials) + kept;
    if (is_real && lane == 0) partials[blockIdx.y * p.kept.turns] = total;
    if (!is_last_to_arrive(p.arrivals + blockIdx.x)) return;
    const auto partial = [&](u32 part) { return partials[part * p.kept.turns]; };
    total = fold_series<N, (N * RESULTS > 8 ? 4
                            : BY_COLUMNS    ? 8
                                            : 4)>(lane, lanes, is_real ? gridDim.y : 0, partial, unchanged);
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

// The host launches only as many blocks as are resident at once.
BOUNDED_KERNEL(reduce_columns, ReduceParams, BLOCK, 2) {
  if constexpr (COLUMN_BATCH > 0) reduce<Column::N, true>(p);
}
