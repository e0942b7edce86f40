// Gives a filter the form that pipelined_conv.cu reads: for each channel of the result and each tap, the weights along
// the sum. For dgrad that is a transposition. Where narrow groups are taken as one, the others' weights are zeros.

struct PackParams {
  First* packed;
  const First* filter;
  // The result's channels, and the length of a sum for one tap.
  u32 columns, depth;
  u32 is_gradient;
  // No kernel that may still be running writes the filter.
  u32 filter_is_stable;
  // The columns of the groups that are taken as one.
  Divisor bundle_columns;
  // Of one of the convolution's own groups.
  Divisor channels, filters;
  Divisor taps, depth_tiles;
};

constexpr u32 SIDE = 32, TURNS = SIDE * SIDE / BLOCK;

// A block takes a square of one tap. It reads along the filter's channels, and writes along the depth.
EAGER_KERNEL(pack_filter, PackParams, BLOCK) {
  if (!p.filter_is_stable) await_earlier_kernels();
  __shared__ First square[SIDE][SIDE + 1];
  u32 block = blockIdx.x;
  const u32 first_depth = p.depth_tiles.pop(block) * SIDE, tap = p.taps.pop(block), first_column = block * SIDE;
  const u32 lane = threadIdx.x % SIDE;
  UNROLLED(turn, TURNS) {
    const u32 line = turn * (BLOCK / SIDE) + threadIdx.x / SIDE;
    const u32 down = p.is_gradient ? lane : line, across = p.is_gradient ? line : lane, column = first_column + down;
    const u32 summed = p.bundle_columns.divide(column) * p.depth + first_depth + across;
    u32 group = p.is_gradient ? column : summed;
    const u32 filter = p.is_gradient ? summed : column, channel = p.channels.pop(group);
    const bool exists = column < p.columns && first_depth + across < p.depth && p.filters.divide(filter) == group;
    square[down][across] = exists ? p.filter[(filter * p.taps.value + tap) * p.channels.value + channel] : First{};
  }
  __syncthreads();
  await_earlier_kernels();
  UNROLLED(turn, TURNS) {
    const u32 down = turn * (BLOCK / SIDE) + threadIdx.x / SIDE;
    if (first_column + down < p.columns && first_depth + lane < p.depth)
      p.packed[((first_column + down) * p.taps.value + tap) * p.depth + first_depth + lane] = square[down][lane];
  }
}
