// Pooling over small windows, and its gradient, by patches.

// Max pooling with strides of 1, first along the rows and then down the columns. Ties go to the first element.
template <int N>
DEVICE void pool_patches(const PatchParams& patches) {
  constexpr u32 ROWS = PATCH_HEIGHT + HEIGHT - 1, COLUMNS = PATCH_WIDTH + WIDTH - 1;
  const PoolParams& p = patches.pool;
  if (thread_index() >= p.packs) return;
  const Patch patch(patches, thread_index() * N);
  const u32 top = patch.row * PATCH_HEIGHT, left = patch.column * PATCH_WIDTH, height = p.rows.input.value,
            width = p.columns.input.value;
  Pack<N> inputs[ROWS][COLUMNS];
  UNROLLED(down, ROWS) UNROLLED(across, COLUMNS) {
    const u32 y = top + down - p.rows.pad, x = left + across - p.columns.pad;
    inputs[down][across] =
        y < height && x < width ? load<N>(p.input + patch.index(p, height, width, y, x)) : splat<N>(LOWEST);
  }
  UNROLLED(across, PATCH_WIDTH) {
    Pack<N> of_rows[ROWS];
    u32 columns[ROWS][N] = {};
    UNROLLED(down, ROWS) EACH(i) {
      // Unlike a comparison, this passes over NaN in either place.
      float& best = of_rows[down].at[i] = fmaxf(inputs[down][across].at[i], LOWEST);
      UNROLLED(tap, WIDTH - 1) {
        const float value = inputs[down][across + tap + 1].at[i];
        if (value > best) best = value, columns[down][i] = tap + 1;
      }
    }
    UNROLLED(down, PATCH_HEIGHT) {
      if (top + down >= p.rows.output.value || left + across >= p.columns.output.value) continue;
      Pack<N> result = splat<N>(LOWEST);
      Pack<N, u8> argmax;
      EACH(i) {
        u32 best_index = HEIGHT * WIDTH;
        UNROLLED(tap, HEIGHT) if (of_rows[down + tap].at[i] > result.at[i]) {
          result.at[i] = of_rows[down + tap].at[i], best_index = tap * WIDTH + columns[down + tap][i];
        }
        argmax.at[i] = best_index;
      }
      const u32 index = patch.index(p, p.rows.output.value, p.columns.output.value, top + down, left + across);
      p.output.finish(index, result);
      if (ARGMAX_ARE_BYTES) store(static_cast<u8*>(p.argmax) + index, argmax);
    }
  }
}

template <int N>
DEVICE void pool_gradient_patches(const PatchParams& patches) {
  const PoolParams& p = patches.pool;
  if (thread_index() >= p.packs) return;
  const Patch patch(patches, thread_index() * N);
  Pack<N> totals[PATCH_HEIGHT][PATCH_WIDTH] = {};
  gather_gradient(p, patch, totals);
  UNROLLED(row, PATCH_HEIGHT) {
    const u32 y = patch.row * PATCH_HEIGHT + row - p.rows.pad, left = patch.column * PATCH_WIDTH - p.columns.pad;
    const auto exists = [&](u32 column) { return y < p.rows.input.value && left + column < p.columns.input.value; };
    const auto index = [&](u32 column) {
      return patch.index(p, p.rows.input.value, p.columns.input.value, y, left + column);
    };
    SideInputs<N> side_inputs[PATCH_WIDTH];
    UNROLLED(column, PATCH_WIDTH) if (exists(column)) side_inputs[column] = p.output.fetch<N>(index(column));
    UNROLLED(column, PATCH_WIDTH)
      if (exists(column)) p.output.complete(index(column), totals[row][column], side_inputs[column]);
  }
}

KERNEL(pool_patches_1, PatchParams) {
  if constexpr (METHOD == MAXIMUM && ROW_STRIDE * COLUMN_STRIDE == 1) pool_patches<1>(p);
}

KERNEL(pool_patches_wide, PatchParams) {
  if constexpr (METHOD == MAXIMUM && ROW_STRIDE * COLUMN_STRIDE == 1) pool_patches<4>(p);
}

KERNEL(pool_gradient_patches_1, PatchParams) { pool_gradient_patches<1>(p); }

KERNEL(pool_gradient_patches_wide, PatchParams) { pool_gradient_patches<4>(p); }
