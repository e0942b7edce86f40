// Resizing along an axis, moving elements by their positions, and pooling over regions.

struct ResampleParams {
  float* output;
  const float* input;
  u32 count, inputs, input_step, output_step, reach;
  Divisor outputs, inner;
};

KERNEL(resample, ResampleParams) {
  u32 outer = thread_index();
  if (outer >= p.count) return;
  const u32 within = p.inner.pop(outer);
  const u64 centre = u64(p.outputs.pop(outer)) * p.output_step;
  u32 tap = p.input_step > 0 && centre >= p.reach ? (centre - p.reach) / p.input_step + 1 : 0;
  float sum = 0.0f;
  for (; tap < p.inputs; ++tap) {
    const u64 place = u64(tap) * p.input_step, distance = place > centre ? place - centre : centre - place;
    if (distance >= p.reach) break;
    sum +=
        p.input[(outer * p.inputs + tap) * p.inner.value + within] * (float(p.reach - u32(distance)) / float(p.reach));
  }
  p.output[thread_index()] = sum;
}

struct PositionParams {
  float* output;
  const float* input;
  const float* positions;
  // All positions, a row of the matrix, and a row of positions.
  u32 total, length;
  Divisor count;
};

KERNEL(pick, PositionParams) {
  const u32 index = thread_index();
  if (index >= p.total) return;
  const float position = p.positions[index];
  const u32 row = p.count.divide(index);
  p.output[index] = is_below(position, p.length) ? p.input[row * p.length + __float2uint_rz(position)] : 0.0f;
}

// A block takes a row, and a thread owns every BLOCK-th element of it, so that sums keep their order.
KERNEL(place_sums, PositionParams) {
  float* row = p.output + blockIdx.x * p.length;
  const u32 first = blockIdx.x * p.count.value;
  for (u32 at = threadIdx.x; at < p.length; at += BLOCK) row[at] = 0.0f;
  for (u32 index = first; index < first + p.count.value; ++index) {
    const float position = p.positions[index];
    const u32 at = __float2uint_rz(position);
    if (is_below(position, p.length) && at % BLOCK == threadIdx.x) row[at] += p.input[index];
  }
}

// A block takes a row. Each element first holds 1 + the index of the last value that names it, and then that value.
KERNEL(place_last, PositionParams) {
  u32* row = reinterpret_cast<u32*>(p.output) + blockIdx.x * p.length;
  const u32 first = blockIdx.x * p.count.value;
  for (u32 at = threadIdx.x; at < p.length; at += BLOCK) row[at] = 0;
  __syncthreads();
  for (u32 index = first + threadIdx.x; index < first + p.count.value; index += BLOCK) {
    const float position = p.positions[index];
    if (is_below(position, p.length)) atomicMax(row + __float2uint_rz(position), index + 1);
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < p.length; at += BLOCK) {
    const u32 last = row[at];
    if (last > 0) row[at] = __float_as_uint(p.input[last - 1]);
  }
}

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
