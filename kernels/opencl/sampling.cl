// Resizing along an axis, moving elements by their positions, and pooling over regions.

// A region's bins must round as on the host.
#pragma OPENCL FP_CONTRACT OFF

typedef struct {
  uint count, inputs, input_step, output_step, reach;
  Divisor outputs, inner;
} ResampleParams;

KERNEL resample(OUT(result), IN(input), const ResampleParams p) {
  uint outer = item_index();
  if (outer >= p.count) return;
  const uint within = pop(&outer, p.inner);
  const ulong centre = (ulong)pop(&outer, p.outputs) * p.output_step;
  float sum = 0.0f;
  for (uint tap = p.input_step > 0 && centre >= p.reach ? (centre - p.reach) / p.input_step + 1 : 0; tap < p.inputs; ++tap) {
    const ulong place = (ulong)tap * p.input_step, distance = max(place, centre) - min(place, centre);
    if (distance >= p.reach) break;
    const float weight = (float)(p.reach - (uint)distance) / (float)p.reach;
    sum += START(input)[(outer * p.inputs + tap) * p.inner.value + within] * weight;
  }
  START(result)[item_index()] = sum;
}

typedef struct {
  // All positions, a row of the matrix, and a row of positions.
  uint total, length;
  Divisor count;
} PositionParams;

#define POSITION_KERNEL(name) KERNEL name(OUT(result), IN(input), IN(positions), const PositionParams p)

POSITION_KERNEL(pick) {
  if (item_index() >= p.total) return;
  const float position = START(positions)[item_index()];
  const uint row = divide(item_index(), p.count);
  START(result)[item_index()] = is_below(position, p.length) ? START(input)[row * p.length + truncated(position)] : 0.0f;
}

// A work-group takes a row, and a work-item owns every GROUP-th element of it, so that sums keep their order.
POSITION_KERNEL(place_sums) {
  global float *row = START(result) + group_index() * p.length;
  const uint first = group_index() * p.count.value;
  for (uint at = local_index(); at < p.length; at += GROUP) row[at] = 0.0f;
  for (uint index = first; index < first + p.count.value; ++index) {
    const float position = START(positions)[index];
    if (is_below(position, p.length) && truncated(position) % GROUP == local_index()) {
      row[truncated(position)] += START(input)[index];
    }
  }
}

// A work-group takes a row. Each element first holds 1 + the index of the last value that names it, and then that value.
POSITION_KERNEL(place_last) {
  volatile global uint *row = (volatile global uint *)START(result) + group_index() * p.length;
  const uint first = group_index() * p.count.value;
  for (uint at = local_index(); at < p.length; at += GROUP) row[at] = 0;
  barrier(CLK_GLOBAL_MEM_FENCE);
  for (uint index = first + local_index(); index < first + p.count.value; index += GROUP) {
    const float position = START(positions)[index];
    if (is_below(position, p.length)) atomic_max(row + truncated(position), index + 1);
  }
  barrier(CLK_GLOBAL_MEM_FENCE);
  for (uint at = local_index(); at < p.length; at += GROUP) {
    const uint last = row[at];
    if (last > 0) row[at] = as_uint(START(input)[last - 1]);
  }
}

typedef struct {
  uint count, images, height, width;
  float scale;
  Divisor rows, columns, channels;
} RegionParams;

// Not every device rounds a quotient correctly. Its remainder is exact, and tells what is missing.
DEVICE float quotient(float dividend, float divisor) {
  const float estimate = dividend / divisor;
  return estimate + fma(-estimate, divisor, dividend) / divisor;
}

// The start and the end of a bin, as Regions::span on the host.
DEVICE uint2 span_of(float from, float to, float scale, uint bin, uint bins, uint limit) {
  const float first = fmin(fmax(round(from * scale), -0x1p24f), 0x1p24f);
  const float last = fmin(fmax(round(to * scale), -0x1p24f), 0x1p24f);
  const float size = quotient(fmax(last - first + 1.0f, 1.0f), (float)bins);
  const uint start = fmax(first + floor((float)bin * size), 0.0f), end = fmax(first + ceil((float)(bin + 1) * size), 0.0f);
  return (uint2)(min(start, limit), min(end, limit));
}

KERNEL pool_regions(OUT(result), OUT(argmax), IN(input), IN(regions), const RegionParams p) {
  uint rest = item_index();
  if (rest >= p.count) return;
  const uint channel = pop(&rest, p.channels), bin_column = pop(&rest, p.columns), bin_row = pop(&rest, p.rows);
  global const float *region = START(regions) + rest * 5;
  const float image = region[0];
  const uint2 rows = span_of(region[2], region[4], p.scale, bin_row, p.rows.value, p.height);
  const uint2 columns = span_of(region[1], region[3], p.scale, bin_column, p.columns.value, p.width);
  float best = 0.0f, best_pixel = -1.0f;
  if (is_below(image, p.images) && rows.x < rows.y && columns.x < columns.y) {
    best = -FLT_MAX;
    for (uint row = rows.x; row < rows.y; ++row) {
      for (uint column = columns.x; column < columns.y; ++column) {
        const uint pixel = (truncated(image) * p.height + row) * p.width + column;
        const float value = START(input)[pixel * p.channels.value + channel];
        if (value > best) best = value, best_pixel = (float)pixel;
      }
    }
  }
  START(result)[item_index()] = best;
  START(argmax)[item_index()] = best_pixel;
}
