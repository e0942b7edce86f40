// LRN over at most five channels and the maximum pooling after it, and their joint gradient. A thread has four channels
// of a patch, and gets their neighbours from the threads beside it. So a warp's first and last threads only help: they
// repeat the work of the warps before and after. The host defines the REACH of LRN on each side of a channel.

constexpr u32 N = 4, WRITERS_PER_WARP = WARP - 2;

struct LrnPoolParams {
  PatchParams patches;
  // The input of LRN, in the gradient.
  const Second* image;
  // As in `lrn.cu`.
  float weight, beta, k;
};

struct Worker {
  const LrnPoolParams& p;
  const u32 lane = threadIdx.x % WARP, pack = thread_index() / WARP * WRITERS_PER_WARP + lane - 1;
  const bool writes = lane - 1 < WRITERS_PER_WARP && pack < p.patches.pool.packs;
  const Patch patch{p.patches, min(pack, p.patches.pool.packs - 1) * N};

  // The sums over the window around each channel. The whole warp must call it.
  DEVICE Pack<N> window_sums(const Pack<N>& terms) const {
    float line[N + 4];
    UNROLLED(i, 2) {
      const float before = __shfl_up_sync(ALL_LANES, terms.at[N - 2 + i], 1);
      const float after = __shfl_down_sync(ALL_LANES, terms.at[i], 1);
      line[i] = patch.channel > 0 ? before : 0.0f;
      line[N + 2 + i] = patch.channel + N < p.patches.pool.channels.value ? after : 0.0f;
    }
    EACH(i) line[2 + i] = terms.at[i];
    Pack<N> sums = terms;
    if (REACH >= 1) EACH(i) sums.at[i] += line[i + 1] + line[i + 3];
    if (REACH >= 2) EACH(i) sums.at[i] += line[i] + line[i + 4];
    return sums;
  }

  DEVICE Pack<N> scales(const Pack<N>& x) const {
    Pack<N> values;
    EACH(i) values.at[i] = x.at[i] * x.at[i];
    values = window_sums(values);
    EACH(i) values.at[i] = p.k + p.weight * values.at[i];
    return values;
  }

  // These kernels are bound by instruction issue, so they flush denormals.
  DEVICE float attenuation(float scale) const {
    float value;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(scale));
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(-p.beta * value));
    return value;
  }
};

// The patch is of the pooled image.
BOUNDED_KERNEL(lrn_pool, LrnPoolParams, BLOCK, 2) {
  constexpr u32 ROWS = (PATCH_HEIGHT - 1) * ROW_STRIDE + HEIGHT, COLUMNS = (PATCH_WIDTH - 1) * COLUMN_STRIDE + WIDTH;
  const Worker worker{p};
  const PoolParams& pool = p.patches.pool;
  const Patch& patch = worker.patch;
  const u32 top = patch.row * PATCH_HEIGHT, left = patch.column * PATCH_WIDTH;
  const u32 height = pool.rows.input.value, width = pool.columns.input.value;
  Pack<N> best[PATCH_HEIGHT][PATCH_WIDTH];
  u32 argmax[PATCH_HEIGHT][PATCH_WIDTH][N];
  UNROLLED(row, PATCH_HEIGHT) UNROLLED(column, PATCH_WIDTH)
    EACH(i) best[row][column].at[i] = LOWEST, argmax[row][column][i] = HEIGHT * WIDTH;

  UNROLLED(down, ROWS) {
    const u32 y = top * ROW_STRIDE + down - pool.rows.pad, first = left * COLUMN_STRIDE - pool.columns.pad;
    Pack<N> line[COLUMNS];
    // NaN wins no window.
    UNROLLED(across, COLUMNS) {
      const bool exists = y < height && first + across < width;
      line[across] = exists ? load<N>(pool.input + patch.index(pool, height, width, y, first + across))
                            : splat<N>(__int_as_float(0x7fffffff));
    }
    UNROLLED(across, COLUMNS) {
      const Pack<N> scales = worker.scales(line[across]);
      EACH(i) line[across].at[i] *= worker.attenuation(scales.at[i]);
      UNROLLED(row, PATCH_HEIGHT) UNROLLED(column, PATCH_WIDTH) {
        const u32 tap_row = down - row * ROW_STRIDE, tap_column = across - column * COLUMN_STRIDE;
        if (tap_row >= HEIGHT || tap_column >= WIDTH) continue;
        EACH(i) if (line[across].at[i] > best[row][column].at[i]) {
          best[row][column].at[i] = line[across].at[i], argmax[row][column][i] = tap_row * WIDTH + tap_column;
        }
      }
    }
  }

  UNROLLED(row, PATCH_HEIGHT) UNROLLED(column, PATCH_WIDTH) {
    if (!worker.writes || top + row >= pool.rows.output.value || left + column >= pool.columns.output.value) continue;
    const u32 index = patch.index(pool, pool.rows.output.value, pool.columns.output.value, top + row, left + column);
    pool.output.finish(index, best[row][column]);
    Pack<N, u8> bytes;
    EACH(i) bytes.at[i] = argmax[row][column][i];
    if (ARGMAX_ARE_BYTES) store(static_cast<u8*>(pool.argmax) + index, bytes);
  }
}

// The patch is of the padded input.
BOUNDED_KERNEL(lrn_pool_gradient, LrnPoolParams, BLOCK, 3) {
  const Worker worker{p};
  const PoolParams& pool = p.patches.pool;
  const Patch& patch = worker.patch;
  const u32 top = patch.row * PATCH_HEIGHT - pool.rows.pad, left = patch.column * PATCH_WIDTH - pool.columns.pad;
  const u32 height = pool.rows.input.value, width = pool.columns.input.value;
  const auto exists = [&](u32 row, u32 column) { return top + row < height && left + column < width; };
  const auto index = [&](u32 row, u32 column) { return patch.index(pool, height, width, top + row, left + column); };
  Loading<N> image[PATCH_HEIGHT][PATCH_WIDTH];
  UNROLLED(row, PATCH_HEIGHT) UNROLLED(column, PATCH_WIDTH)
    if (exists(row, column)) image[row][column].start(p.image + index(row, column));
  Pack<N> gradients[PATCH_HEIGHT][PATCH_WIDTH] = {};
  gather_gradient(pool, patch, gradients);

  UNROLLED(row, PATCH_HEIGHT) UNROLLED(column, PATCH_WIDTH) {
    const bool writes = worker.writes && exists(row, column);
    SideInputs<N> side_inputs;
    if (writes) side_inputs = pool.output.fetch<N>(index(row, column));
    const Pack<N> x = image[row][column].get<Second>(), scales = worker.scales(x);
    Pack<N> result = gradients[row][column], through_scales;
    EACH(i) {
      result.at[i] *= worker.attenuation(scales.at[i]);
      through_scales.at[i] = __fdividef(result.at[i] * x.at[i], scales.at[i]);
    }
    through_scales = worker.window_sums(through_scales);
    EACH(i) result.at[i] -= 2.0f * p.weight * p.beta * x.at[i] * through_scales.at[i];
    if (writes) pool.output.complete(index(row, column), result, side_inputs);
  }
}
