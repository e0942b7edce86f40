// Resizing along an axis, moving elements by their positions, and pooling over regions.

struct ResampleParams {
  float* output;
  const float* input;
  u32 threads, inputs, input_step, output_step, reach, inner;
  // So many threads share the `inner` elements at one place of the axis.
  Divisor outputs, lanes;
};

// The weights cost more than the loads, so a thread applies them to several elements.
KERNEL(resample, ResampleParams) {
  constexpr u32 N = 4;
  u32 outer = thread_index();
  if (outer >= p.threads) return;
  const u32 lane = p.lanes.pop(outer);
  float* output = p.output + outer * p.inner;
  const u64 centre = u64(p.outputs.pop(outer)) * p.output_step;
  u32 tap = p.input_step > 0 && centre >= p.reach ? (centre - p.reach) / p.input_step + 1 : 0;
  const auto within = [&](u32 i) { return lane + i * p.lanes.value; };
  Pack<N> sums = splat<N>(0.0f);
  for (; tap < p.inputs; ++tap) {
    const u64 place = u64(tap) * p.input_step, distance = place > centre ? place - centre : centre - place;
    if (distance >= p.reach) break;
    const float* input = p.input + (outer * p.inputs + tap) * p.inner;
    const float weight = float(p.reach - u32(distance)) / float(p.reach);
    EACH(i) if (within(i) < p.inner) sums.at[i] += input[within(i)] * weight;
  }
  EACH(i) if (within(i) < p.inner) output[within(i)] = sums.at[i];
}

struct PositionParams {
  float* output;
  const float* input;
  const float* positions;
  // All positions, all of the matrix, a row of it, and a row of positions.
  u32 total, elements, length;
  Divisor count;
};

KERNEL(pick, PositionParams) {
  const u32 index = thread_index();
  if (index >= p.total) return;
  const float position = p.positions[index];
  const u32 row = p.count.divide(index);
  p.output[index] = is_below(position, p.length) ? p.input[row * p.length + __float2uint_rz(position)] : 0.0f;
}

// A block takes a tile of a row. Each warp sums its share of the values into its own copy of that tile, so that sums
// need no atomics and always have the same order.
KERNEL(place_sums, PositionParams) {
  constexpr u32 TILE = 1024, WARPS = BLOCK / WARP, BATCH = 4;
  __shared__ float sums[WARPS][TILE];
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, start = blockIdx.y * TILE;
  const u32 size = min(TILE, p.length - start), end = (blockIdx.x + 1) * p.count.value;
  for (u32 at = lane; at < size; at += WARP) sums[warp][at] = 0.0f;
  for (u32 first = blockIdx.x * p.count.value + warp * WARP; first < end; first += BATCH * BLOCK) {
    u32 places[BATCH];
    float values[BATCH];
    UNROLLED(turn, BATCH) {
      const u32 index = first + turn * BLOCK + lane;
      const float position = index < end ? p.positions[index] : -1.0f;
      places[turn] = is_below(position, p.length) ? min(__float2uint_rz(position) - start, TILE) : TILE;
      values[turn] = places[turn] < TILE ? p.input[index] : 0.0f;
    }
    UNROLLED(turn, BATCH) {
      // The first of the lanes that name one place adds for them all.
      const u32 peers = __match_any_sync(ALL_LANES, places[turn]);
      const bool is_first = places[turn] < TILE && lane + 1 == __ffs(peers);
      float sum = values[turn];
      for (u32 rest = is_first ? peers & (peers - 1) : 0; __any_sync(ALL_LANES, rest); rest &= rest - 1) {
        const float term = __shfl_sync(ALL_LANES, values[turn], __ffs(rest) - 1);
        if (rest) sum += term;
      }
      __syncwarp();
      if (is_first) sums[warp][places[turn]] += sum;
    }
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < size; at += BLOCK) {
    float sum = 0.0f;
    UNROLLED(each, WARPS) sum += sums[each][at];
    p.output[blockIdx.x * p.length + start + at] = sum;
  }
}

// Where the last value stays, these three run in turn. Between them, each element of the matrix holds 1 + the index of
// the last value that names it.
template <int N>
DEVICE void clear_places(const PositionParams& p) {
  if (thread_index() < p.elements / N) store(p.output + thread_index() * N, splat<N>(0.0f));
}

PACKED_KERNELS(clear_places, PositionParams)

KERNEL(claim_places, PositionParams) {
  const u32 index = thread_index();
  if (index >= p.total) return;
  const float position = p.positions[index];
  u32* row = reinterpret_cast<u32*>(p.output) + p.count.divide(index) * p.length;
  if (is_below(position, p.length)) atomicMax(row + __float2uint_rz(position), index + 1);
}

template <int N>
DEVICE void fill_places(const PositionParams& p) {
  if (thread_index() >= p.elements / N) return;
  float* output = p.output + thread_index() * N;
  const Pack<N, u32> claims = load<N>(reinterpret_cast<const u32*>(output));
  Pack<N> values;
  EACH(i) values.at[i] = claims.at[i] > 0 ? p.input[claims.at[i] - 1] : 0.0f;
  store(output, values);
}

PACKED_KERNELS(fill_places, PositionParams)

struct RegionParams {
  float* output;
  float* argmax;
  const float* input;
  const float* regions;
  u32 count, images, height, width;
  float scale;
  Divisor rows, columns, channels;
};

struct Span {
  u32 start, end;
};

// As Regions::span on the host. The intrinsics keep the compiler from fusing roundings away.
DEVICE Span span_of(float from, float to, float scale, u32 bin, u32 bins, u32 limit) {
  constexpr float FAR = 16777216.0f;
  const float first = fminf(fmaxf(roundf(__fmul_rn(from, scale)), -FAR), FAR);
  const float last = fminf(fmaxf(roundf(__fmul_rn(to, scale)), -FAR), FAR);
  const float size = __fdiv_rn(fmaxf(last - first + 1.0f, 1.0f), float(bins));
  const u32 start = __float2uint_rz(first + floorf(__fmul_rn(float(bin), size)));
  const u32 end = __float2uint_rz(first + ceilf(__fmul_rn(float(bin + 1), size)));
  return {min(start, limit), min(end, limit)};
}

KERNEL(pool_regions, RegionParams) {
  u32 rest = thread_index();
  if (rest >= p.count) return;
  const u32 channel = p.channels.pop(rest), bin_column = p.columns.pop(rest), bin_row = p.rows.pop(rest);
  const float* region = p.regions + rest * 5;
  const Span rows = span_of(region[2], region[4], p.scale, bin_row, p.rows.value, p.height);
  const Span columns = span_of(region[1], region[3], p.scale, bin_column, p.columns.value, p.width);
  float best = 0.0f, best_index = -1.0f;
  if (is_below(region[0], p.images) && rows.start < rows.end && columns.start < columns.end) {
    best = LOWEST;
    for (u32 row = rows.start; row < rows.end; ++row) {
      for (u32 column = columns.start; column < columns.end; ++column) {
        const u32 pixel = (__float2uint_rz(region[0]) * p.height + row) * p.width + column;
        const float value = p.input[pixel * p.channels.value + channel];
        if (value > best) best = value, best_index = float(pixel);
      }
    }
  }
  p.output[thread_index()] = best;
  p.argmax[thread_index()] = best_index;
}
