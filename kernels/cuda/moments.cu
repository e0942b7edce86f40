// The moments of an image whose channels are innermost. See moments.cuh.

struct PartMomentsParams {
  PartialMoments parts;
  const First* input;
  u32 rows, pitch;
  // The packs of channels that one block takes: a power of two.
  u32 breadth;
};

// The blocks take turns along the rows, from the last, which the step before has left in the cache.
template <int N>
DEVICE void part_moments(const PartMomentsParams& p) {
  constexpr u32 BATCH = 8;
  __shared__ Pack<N> scratch[2 * BLOCK];
  const u32 lanes = BLOCK / p.breadth, first_turn = blockIdx.y * lanes, step = gridDim.y * lanes;
  const u32 first_channel = blockIdx.x * p.breadth * N, channel = first_channel + threadIdx.x % p.breadth * N;
  const auto row = [&](u32 turn) { return p.input + (p.rows - 1 - turn) * p.pitch; };

  Deviations<N> deviations;
  if (channel < p.parts.channels) {
    const Pack<N> origin = load<N>(row(first_turn) + channel);
    for (u32 turn = first_turn + threadIdx.x / p.breadth; turn < p.rows; turn += BATCH * step) {
      // A turn beyond the end reads the origin, which adds nothing.
      Loading<N> packs[BATCH];
      UNROLLED(member, BATCH)
        packs[member].start(row(turn + member * step < p.rows ? turn + member * step : first_turn) + channel);
      all_loads_started();
      UNROLLED(member, BATCH) deviations.add(packs[member].template get<First>(), origin);
    }
  }
  const Pack<2> sums = deviations.over_block(p.breadth, scratch[0].at);
  const u32 own = first_channel + threadIdx.x;
  if (threadIdx.x >= p.breadth * N || own >= p.parts.channels) return;
  const u32 rounds = (p.rows - first_turn) / step, rest = (p.rows - first_turn) % step;
  p.parts.record(blockIdx.y, own, rounds * lanes + min(rest, lanes), row(first_turn)[own], sums);
}

// The host launches only as many blocks as are resident at once.
BOUNDED_KERNEL(part_moments_1, PartMomentsParams, BLOCK, 3) { part_moments<1>(p); }

BOUNDED_KERNEL(part_moments_wide, PartMomentsParams, BLOCK, 3) { part_moments<WIDE>(p); }

struct MergeMomentsParams {
  PartialMoments parts;
  float *means, *variances;
  float rows;
};

// A block takes four channels.
BOUNDED_KERNEL(merge_moments, MergeMomentsParams, BLOCK, 4) {
  constexpr u32 BREADTH = 4, LANES = BLOCK / BREADTH, BATCH = 8;
  __shared__ Pack<2> totals[BLOCK / WARP][BREADTH];
  const u32 member = threadIdx.x % BREADTH, channel = min(blockIdx.x * BREADTH + member, p.parts.channels - 1);
  const float origin = p.parts.moments[channel].at[0];
  float sum = 0.0f, squares = 0.0f;
  for (u32 first = threadIdx.x / BREADTH; first < p.parts.count; first += BATCH * LANES) {
    Pack<2> moments[BATCH];
    float rows[BATCH];
    UNROLLED(turn, BATCH) {
      const u32 part = min(first + turn * LANES, p.parts.count - 1);
      moments[turn] = p.parts.moments[part * p.parts.channels + channel], rows[turn] = p.parts.rows()[part];
    }
    all_loads_started();
    UNROLLED(turn, BATCH) if (first + turn * LANES < p.parts.count) {
      const float deviation = moments[turn].at[0] - origin, weighted = rows[turn] * deviation;
      sum += weighted;
      squares += moments[turn].at[1] + weighted * deviation;
    }
  }
  for (u32 distance = WARP / 2; distance >= BREADTH; distance /= 2) {
    sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    squares += __shfl_xor_sync(ALL_LANES, squares, distance);
  }
  if (threadIdx.x % WARP < BREADTH) totals[threadIdx.x / WARP][member] = {{sum, squares}};
  __syncthreads();
  if (threadIdx.x >= BREADTH || blockIdx.x * BREADTH + member != channel) return;
  UNROLLED(other, BLOCK / WARP - 1) sum += totals[other + 1][member].at[0], squares += totals[other + 1][member].at[1];
  const float shift = sum / p.rows;
  p.means[channel] = origin + shift;
  p.variances[channel] = relu(squares / p.rows - shift * shift);
}

struct MergeSumsParams {
  // For each part and each result, the sums of all channels.
  const float* parts;
  float* results[4];
  // For the first result, or null.
  const float* addend;
  u32 count, channels;
};

// A block takes eight channels of one result.
KERNEL(merge_sums, MergeSumsParams) {
  constexpr u32 BREADTH = 8, LANES = BLOCK / BREADTH, BATCH = 8;
  __shared__ float totals[BLOCK / WARP][BREADTH];
  const u32 member = threadIdx.x % BREADTH, channel = blockIdx.x * BREADTH + member;
  float sum = 0.0f;
  for (u32 first = threadIdx.x / BREADTH; channel < p.channels && first < p.count; first += BATCH * LANES) {
    float terms[BATCH] = {};
    UNROLLED(turn, BATCH) if (first + turn * LANES < p.count) {
      terms[turn] = p.parts[((first + turn * LANES) * gridDim.y + blockIdx.y) * p.channels + channel];
    }
    UNROLLED(turn, BATCH) sum += terms[turn];
  }
  for (u32 distance = WARP / 2; distance >= BREADTH; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (threadIdx.x % WARP < BREADTH) totals[threadIdx.x / WARP][member] = sum;
  __syncthreads();
  if (threadIdx.x >= BREADTH || channel >= p.channels) return;
  UNROLLED(other, BLOCK / WARP - 1) sum += totals[other + 1][member];
  p.results[blockIdx.y][channel] = p.addend ? sum + p.addend[channel] : sum;
}
