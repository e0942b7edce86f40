// Pooling over small windows, and its gradient, where a thread takes a patch of pixels. Neighbours then share their
// loads, and every tap is a constant. `packs` counts patches. The host defines the window's HEIGHT and WIDTH, its two
// strides, and PATCH_HEIGHT and PATCH_WIDTH as multiples of them.

struct PatchParams {
  PoolParams pool;
  // In one image.
  Divisor patch_rows, patch_columns;
};

// A thread's patch.
struct Patch {
  u32 item, row, column, channel;

  DEVICE Patch(const PatchParams& p, u32 pack_width) : item(thread_index() * pack_width) {
    channel = p.pool.channels.pop(item), column = p.patch_columns.pop(item), row = p.patch_rows.pop(item);
  }

  DEVICE u32 index(const PoolParams& p, u32 height, u32 width, u32 y, u32 x) const {
    return ((item * height + y) * width + x) * p.channels.value + channel;
  }
};

// The maximum, with strides of 1. The first greatest of the rows' first greatest elements is the window's.
template <int N>
DEVICE void pool_patches(const PatchParams& patches) {
  constexpr u32 ROWS = PATCH_HEIGHT + HEIGHT - 1, COLUMNS = PATCH_WIDTH + WIDTH - 1;
  const PoolParams& p = patches.pool;
  if (thread_index() >= p.packs) return;
  const Patch patch(patches, N);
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
      Pack<N, u8> winners;
      EACH(i) {
        u32 winner = HEIGHT * WIDTH;
        UNROLLED(tap, HEIGHT) if (of_rows[down + tap].at[i] > result.at[i]) {
          result.at[i] = of_rows[down + tap].at[i], winner = tap * WIDTH + columns[down + tap][i];
        }
        winners.at[i] = winner;
      }
      const u32 index = patch.index(p, p.rows.output.value, p.columns.output.value, top + down, left + across);
      p.output.finish(index, result);
      if (WINNERS_ARE_BYTES) store(static_cast<u8*>(p.winners) + index, winners);
    }
  }
}

// Patches tile the padded input, so each meets the windows in the same way.
template <int N>
DEVICE void pool_gradient_patches(const PatchParams& patches) {
  // The windows that begin before the patch and reach into it, and all that meet it.
  constexpr u32 ABOVE = (HEIGHT - 1) / ROW_STRIDE, BEFORE = (WIDTH - 1) / COLUMN_STRIDE;
  constexpr u32 ROWS = ABOVE + PATCH_HEIGHT / ROW_STRIDE, COLUMNS = BEFORE + PATCH_WIDTH / COLUMN_STRIDE;
  const PoolParams& p = patches.pool;
  if (thread_index() >= p.packs) return;
  const Patch patch(patches, N);
  Pack<N> totals[PATCH_HEIGHT][PATCH_WIDTH] = {};
  UNROLLED(down, ROWS) UNROLLED(across, COLUMNS) {
    const u32 y = patch.row * (ROWS - ABOVE) + down - ABOVE, x = patch.column * (COLUMNS - BEFORE) + across - BEFORE;
    const bool exists = y < p.rows.output.value && x < p.columns.output.value;
    const u32 index = patch.index(p, p.rows.output.value, p.columns.output.value, y, x);
    Pack<N> gradient = exists ? load<N>(p.input + index) : splat<N>(0.0f);
    u32 winners = 0;
    if constexpr (METHOD == AVERAGE) {
      const float share = __frcp_rn(averaged(p.rows, y) * averaged(p.columns, x));
      EACH(i) gradient.at[i] *= share;
    } else if (exists) {
      const u8* bytes = static_cast<const u8*>(p.winners) + index;
      winners = N == 1 ? *bytes : *reinterpret_cast<const u32*>(bytes);
    }
    UNROLLED(row, PATCH_HEIGHT) UNROLLED(column, PATCH_WIDTH) {
      const u32 tap_row = row + (ABOVE - down) * ROW_STRIDE, tap_column = column + (BEFORE - across) * COLUMN_STRIDE;
      if (tap_row >= HEIGHT || tap_column >= WIDTH) continue;
      const u32 differences = winners ^ (tap_row * WIDTH + tap_column) * 0x01010101;
      EACH(i) if (METHOD == AVERAGE || (differences & 0xffu << 8 * i) == 0) totals[row][column].at[i] += gradient.at[i];
    }
  }

  UNROLLED(row, PATCH_HEIGHT) {
    const u32 y = patch.row * PATCH_HEIGHT + row - p.rows.pad, left = patch.column * PATCH_WIDTH - p.columns.pad;
    const auto exists = [&](u32 column) { return y < p.rows.input.value && left + column < p.columns.input.value; };
    const auto index = [&](u32 column) {
      return patch.index(p, p.rows.input.value, p.columns.input.value, y, left + column);
    };
    Companions<N> companions[PATCH_WIDTH];
    UNROLLED(column, PATCH_WIDTH) if (exists(column)) companions[column] = p.output.fetch<N>(index(column));
    UNROLLED(column, PATCH_WIDTH)
      if (exists(column)) p.output.complete(index(column), totals[row][column], companions[column]);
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
