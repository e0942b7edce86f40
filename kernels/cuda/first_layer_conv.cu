// A first layer's convolution in TF32: it reads a few channels in NCHW and writes NHWC, with no copy before it.
//
// A block keeps the weights of FILTERS filters, which the host defines, and takes one tile of pixels after another.
// While it multiplies, the patch of the input under its next tile arrives. A warp takes two rows of a tile.

constexpr u32 SIDE = 16, SLICE = 8, CHUNKS = FILTERS / 32;

// The padding spreads a warp's reads over all banks.
constexpr u32 WEIGHT_PITCH = FILTERS + SLICE;

struct FirstLayerParams {
  Output output;
  const float *image, *filter;
  // No kernel that may still be running writes the filter.
  u32 filter_is_stable;
  u32 channels, filters, tiles, patch_size;
  Divisor depth, row_tiles, column_tiles, patch_rows, patch_columns;
  Axis rows, columns;
};

// A tile's item and its first pixel.
struct Corner {
  u32 item, row, column;

  DEVICE Corner(const FirstLayerParams& p, u32 tile) : item(tile) {
    column = p.column_tiles.pop(item) * SIDE;
    row = p.row_tiles.pop(item) * SIDE;
  }
};

DEVICE void cp_async_element(float* to, const float* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 4 : 0));
}

// Where a filter stands among its 32. A thread's sums are then two packs of filters, and four threads' are neighbours.
DEVICE u32 place_of(u32 filter) { return filter / 32 * 32 + filter % 16 / 4 * 8 + filter / 16 % 2 * 4 + filter % 4; }

// One row of weights, and one offset within a patch, for each channel and tap. Rows beyond the last are zeros.
DEVICE void start_weights(const FirstLayerParams& p, u32 padded_depth, float* weights, u32* offsets) {
  const u32 first = blockIdx.y * FILTERS;
  for (u32 at = threadIdx.x; at < padded_depth * FILTERS; at += BLOCK) {
    const u32 tap = at / (SLICE * FILTERS) * SLICE + at % SLICE, filter = at / SLICE % FILTERS;
    const bool exists = tap < p.depth.value && first + filter < p.filters;
    cp_async_element(weights + tap * WEIGHT_PITCH + place_of(filter),
                  p.filter + (exists ? (first + filter) * p.depth.value + tap : 0), exists);
  }
  for (u32 tap = threadIdx.x; tap < padded_depth; tap += BLOCK) {
    u32 channel = min(tap, p.depth.value - 1);
    const u32 x = p.columns.kernel.pop(channel), y = p.rows.kernel.pop(channel);
    offsets[tap] = (channel * p.patch_rows.value + y) * p.patch_columns.value + x;
  }
}

DEVICE void start_patch(const FirstLayerParams& p, u32 tile, float* patch) {
  const Corner corner(p, tile);
  const u32 top = corner.row * p.rows.stride.value - p.rows.pad, height = p.rows.input.value;
  const u32 left = corner.column * p.columns.stride.value - p.columns.pad, width = p.columns.input.value;
  const float* planes = p.image + corner.item * p.channels * height * width;
  for (u32 at = threadIdx.x; at < p.patch_size; at += BLOCK) {
    u32 channel = at;
    const u32 x = left + p.patch_columns.pop(channel), y = top + p.patch_rows.pop(channel);
    const bool exists = y < height && x < width;
    cp_async_element(patch + at, planes + (exists ? (channel * height + y) * width + x : 0), exists);
  }
}

// The four groups of eight pixels are the halves of the warp's two rows.
DEVICE u32 row_of(u32 group) { return threadIdx.x / WARP * 2 + group / 2; }

DEVICE u32 column_of(u32 group) { return group % 2 * 8 + threadIdx.x % WARP / 4; }

DEVICE void multiply(const FirstLayerParams& p, const float* patch, const float* weights, const u32* offsets,
                     Accumulators (&sums)[CHUNKS]) {
  const u32 lane = threadIdx.x % WARP;
  const u32* pixels[4];
  UNROLLED(group, 4) {
    pixels[group] = reinterpret_cast<const u32*>(patch) + row_of(group) * p.rows.stride.value * p.patch_columns.value +
                    column_of(group) * p.columns.stride.value;
  }
  const auto add_slice = [&](u32 first, bool is_whole) {
    Fragments image, filters[CHUNKS];
    UNROLLED(half, 2) {
      const u32 tap = first + half * PACK + lane % 4, offset = offsets[tap];
      // A weight of zero would turn an infinite pixel into NaN.
      UNROLLED(group, 4)
        image.at[half][group] = is_whole || tap < p.depth.value ? rounded_to_tf32(pixels[group][offset]) : 0;
      UNROLLED(chunk, CHUNKS) {
        const Pack<4> pack = load<4>(weights + tap * WEIGHT_PITCH + chunk * 32 + lane / 4 * 4);
        UNROLLED(group, 4) filters[chunk].at[half][group] = __float_as_uint(pack.at[group]);
      }
    }
    UNROLLED(chunk, CHUNKS) sums[chunk].add_product(image, filters[chunk]);
  };
  u32 first = 0;
#pragma unroll 1
  for (; first + 2 * SLICE <= p.depth.value; first += 2 * SLICE) add_slice(first, true), add_slice(first + SLICE, true);
#pragma unroll 1
  for (; first < p.depth.value; first += SLICE) add_slice(first, false);
}

DEVICE void write_results(const FirstLayerParams& p, u32 tile, const Accumulators (&sums)[CHUNKS]) {
  const Corner corner(p, tile);
  UNROLLED(chunk, CHUNKS) UNROLLED(half, 2) {
    const u32 filter = blockIdx.y * FILTERS + chunk * 32 + half * 16 + threadIdx.x % 4 * 4;
    if (filter >= p.filters) continue;
    const Pack<4> bias = p.output.bias ? load<4>(p.output.bias + filter) : splat<4>(0.0f);
    UNROLLED(group, 4) {
      const u32 row = corner.row + row_of(group), column = corner.column + column_of(group);
      if (row >= p.rows.output.value || column >= p.columns.output.value) continue;
      const u32 index =
          ((corner.item * p.rows.output.value + row) * p.columns.output.value + column) * p.filters + filter;
      const auto& own = sums[chunk].at[group];
      const Pack<4> values = {{own[0][half], own[1][half], own[2][half], own[3][half]}};
      p.output.complete(index, values + bias, p.output.fetch<4>(index));
    }
  }
}

EAGER_KERNEL(first_layer_conv, FirstLayerParams, BLOCK, 2) {
  extern __shared__ Pack<4> memory[];
  const u32 padded_depth = (p.depth.value + SLICE - 1) / SLICE * SLICE;
  float* const weights = memory[0].at;
  u32* const offsets = reinterpret_cast<u32*>(weights + padded_depth * WEIGHT_PITCH);
  float* const patches = weights + padded_depth * (WEIGHT_PITCH + 1);

  if (!p.filter_is_stable) await_earlier_kernels();
  start_weights(p, padded_depth, weights, offsets);
  cp_async_commit();
  await_earlier_kernels();
  start_patch(p, blockIdx.x, patches);
  cp_async_commit();
  cp_async_wait<1>();
  for (u32 at = threadIdx.x; at < padded_depth * FILTERS; at += BLOCK) {
    float& weight = weights[at / FILTERS * WEIGHT_PITCH + at % FILTERS];
    weight = __uint_as_float(rounded_to_tf32(__float_as_uint(weight)));
  }

#pragma unroll 1
  for (u32 tile = blockIdx.x, slot = 0; tile < p.tiles; tile += gridDim.x, slot ^= 1) {
    cp_async_wait<0>();
    if (tile + gridDim.x < p.tiles) start_patch(p, tile + gridDim.x, patches + (slot ^ 1) * p.patch_size);
    cp_async_commit();
    Accumulators sums[CHUNKS];
    multiply(p, patches + slot * p.patch_size, weights, offsets, sums);
    write_results(p, tile, sums);
  }
}
