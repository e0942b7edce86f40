// Pooling with the map before it, and its gradient with the map or the sums after it. The host defines that `Fused`
// formula, and whether it IS_SUMS. A thread keeps its pack of channels.

struct PoolFormulaParams {
  PatchParams patches;
  FormulaOperands operands;
  // The map's result with its pitch, or the partial sums for `merge_sums`.
  void* results;
  u32 results_pitch;
  // The packs of channels that one block takes: a power of two.
  u32 breadth;
  // Of all images: the pixels of the result, or the patches of the gradient.
  u32 count;

  DEVICE u32 channel() const { return (blockIdx.x * breadth + threadIdx.x % breadth) * 4; }

  // Calls `visit` for each of the thread's pixels or patches.
  template <typename Visit>
  DEVICE void for_each(Visit visit) const {
    const u32 lanes = BLOCK / breadth;
#pragma unroll 1
    for (u32 index = blockIdx.y * lanes + threadIdx.x / breadth; index < count; index += gridDim.y * lanes)
      visit(index);
  }

  DEVICE void start(Loading<4>* images, u32 pixel) const {
    UNROLLED(index, Fused::IMAGES)
      images[index].start(operands.images[index] + (pixel * operands.pitches[index] + channel()));
  }
};

BOUNDED_KERNEL(pool_of_map, PoolFormulaParams, BLOCK, 2) {
  constexpr int N = 4;
  const PoolParams& pool = p.patches.pool;
  if (p.channel() >= pool.channels.value) return;
  OnChannels<Fused> formula;
  formula.read(p.operands, p.channel());
  p.for_each([&](u32 index) {
    u32 item = index;
    const u32 column = pool.columns.output.pop(item), row = pool.rows.output.pop(item);
    const u32 top = row * ROW_STRIDE - pool.rows.pad, left = column * COLUMN_STRIDE - pool.columns.pad;
    const u32 height = pool.rows.input.value, width = pool.columns.input.value;
    const auto exists = [&](u32 tap) { return top + tap / WIDTH < height & left + tap % WIDTH < width; };
    Loading<N> images[HEIGHT * WIDTH][Fused::IMAGES + 1];
    UNROLLED(tap, HEIGHT * WIDTH)
      p.start(images[tap], exists(tap) ? (item * height + top + tap / WIDTH) * width + left + tap % WIDTH : 0);
    all_loads_started();
    Pack<N> result = splat<N>(METHOD == MAXIMUM ? LOWEST : 0.0f);
    u32 argmax[N];
    EACH(i) argmax[i] = HEIGHT * WIDTH;
    bool fits = true;
    UNROLLED(tap, HEIGHT * WIDTH) {
      Pack<N> values[Fused::RESULTS];
      formula.evaluate(p.operands, {}, images[tap], values);
      fits &= RangeCheck::admits<First>(values[0]);
      if constexpr (METHOD == AVERAGE) EACH(i) result.at[i] += exists(tap) ? values[0].at[i] : 0.0f;
      else EACH(i) if (exists(tap) & values[0].at[i] > result.at[i]) result.at[i] = values[0].at[i], argmax[i] = tap;
    }
    pool.output.check.require(fits);
    if (METHOD == AVERAGE) EACH(i) result.at[i] *= __frcp_rn(averaged(pool.rows, row) * averaged(pool.columns, column));
    const u32 element = index * pool.channels.value + p.channel();
    pool.output.finish(element, result);
    Pack<N, u8> bytes;
    EACH(i) bytes.at[i] = argmax[i];
    if (ARGMAX_ARE_BYTES) store(static_cast<u8*>(pool.argmax) + element, bytes);
  });
}

// The gradient itself is stored only if it has a place.
BOUNDED_KERNEL(of_pool_gradient, PoolFormulaParams, BLOCK, 2) {
  constexpr int N = 4;
  const PoolParams& pool = p.patches.pool;
  const u32 channels = pool.channels.value, height = pool.rows.input.value, width = pool.columns.input.value;
  Pack<N> sums[Fused::RESULTS] = {};
  if (p.channel() < channels) {
    OnChannels<Fused> formula;
    formula.read(p.operands, p.channel());
    p.for_each([&](u32 index) {
      const Patch patch(p.patches, index, p.channel());
      const u32 top = patch.row * PATCH_HEIGHT - pool.rows.pad, left = patch.column * PATCH_WIDTH - pool.columns.pad;
      const auto for_each_pixel = [&](auto visit) {
        UNROLLED(row, PATCH_HEIGHT) UNROLLED(column, PATCH_WIDTH) if (top + row < height && left + column < width) {
          visit(row, column, (patch.item * height + top + row) * width + left + column);
        }
      };
      Loading<N> images[PATCH_HEIGHT][PATCH_WIDTH][Fused::IMAGES + 1];
      SideInputs<N> side_inputs[PATCH_HEIGHT][PATCH_WIDTH];
      for_each_pixel([&](u32 row, u32 column, u32 pixel) {
        p.start(images[row][column], pixel);
        if (IS_STORED) side_inputs[row][column] = pool.output.fetch<N>(pixel * channels + p.channel());
      });
      Pack<N> gradients[PATCH_HEIGHT][PATCH_WIDTH] = {};
      gather_gradient(pool, patch, gradients);
      for_each_pixel([&](u32 row, u32 column, u32 pixel) {
        Pack<N> own = gradients[row][column], results[Fused::RESULTS];
        if (IS_STORED) own = pool.output.complete(pixel * channels + p.channel(), own, side_inputs[row][column]);
        formula.evaluate(p.operands, own, images[row][column], results);
        if constexpr (IS_SUMS) UNROLLED(result, Fused::RESULTS) sums[result] += results[result];
        else store(static_cast<First*>(p.results) + (pixel * p.results_pitch + p.channel()), results[0]);
      });
    });
  }
  if constexpr (IS_SUMS) {
    __shared__ Pack<N> totals[Fused::RESULTS][BLOCK];
    UNROLLED(result, Fused::RESULTS) totals[result][threadIdx.x] = sums[result];
    __syncthreads();
    const u32 result = threadIdx.x / p.breadth;
    if (result >= Fused::RESULTS || p.channel() >= channels) return;
    Pack<N> total = {};
    for (u32 thread = threadIdx.x % p.breadth; thread < BLOCK; thread += p.breadth) total += totals[result][thread];
    store(static_cast<float*>(p.results) + ((blockIdx.y * Fused::RESULTS + result) * channels + p.channel()), total);
  }
}
