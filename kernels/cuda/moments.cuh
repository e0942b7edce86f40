// The mean and variance of each channel, in two steps. First each block sums its rows' deviations from one of them,
// which keeps squares from cancelling. `merge_moments` in moments.cu then merges what the blocks found.

// What the blocks leave in the workspace: for each part of the rows and each channel, the mean and the sum of squared
// deviations from it; and after those, the rows of each part.
struct PartialMoments {
  Pack<2>* moments;
  u32 count, channels;

  DEVICE float* rows() const { return reinterpret_cast<float*>(moments + count * channels); }

  // Plain sums lie in the same place.
  DEVICE float* sums() const { return reinterpret_cast<float*>(moments); }

  DEVICE void record(u32 part, u32 channel, float part_rows, float origin, Pack<2> sums) const {
    const float shift = sums.at[0] / fmaxf(part_rows, 1.0f);
    moments[part * channels + channel] = {{origin + shift, sums.at[1] - shift * sums.at[0]}};
    if (channel == 0) rows()[part] = part_rows;
  }
};

// One thread's sums of deviations, and of their squares, for a pack of channels.
template <int N>
struct Deviations {
  Pack<N> sums = splat<N>(0.0f), squares = splat<N>(0.0f);

  DEVICE void add(Pack<N> values, Pack<N> origin) {
    EACH(i) {
      const float deviation = values.at[i] - origin.at[i];
      sums.at[i] += deviation;
      squares.at[i] += deviation * deviation;
    }
  }

  // The block's threads lie in rows of `breadth` packs. Thread c gets the block's two sums for its channel c.
  // `scratch` is shared memory for two packs a thread.
  DEVICE Pack<2> over_block(u32 breadth, float* scratch) const {
    store(scratch + threadIdx.x * N, sums);
    store(scratch + (BLOCK + threadIdx.x) * N, squares);
    __syncthreads();
    Pack<2> total = splat<2>(0.0f);
    if (threadIdx.x >= breadth * N) return total;
    for (u32 lane = 0, lanes = BLOCK / breadth; lane < lanes; ++lane) {
      total.at[0] += scratch[lane * breadth * N + threadIdx.x];
      total.at[1] += scratch[(BLOCK + lane * breadth) * N + threadIdx.x];
    }
    return total;
  }
};
