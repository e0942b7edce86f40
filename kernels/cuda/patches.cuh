// What the kernels share in which a thread takes a patch of pixels for a small pooling window. Neighbours then share
// their loads, and every tap is a constant. `packs` counts patches. The host defines the window's HEIGHT and WIDTH, its
// two strides, PATCH_HEIGHT and PATCH_WIDTH. A patch of the unpooled image is a multiple of the strides.

struct PatchParams {
  PoolParams pool;
  // In one image.
  Divisor patch_rows, patch_columns;
};

// A thread's patch.
struct Patch {
  u32 item, row, column, channel;

  DEVICE Patch(const PatchParams& p, u32 index, u32 channel) : item(index), channel(channel) {
    column = p.patch_columns.pop(item), row = p.patch_rows.pop(item);
  }

  // `element` counts the channels of all patches.
  DEVICE Patch(const PatchParams& p, u32 element)
      : Patch(p, p.pool.channels.divide(element), element - p.pool.channels.divide(element) * p.pool.channels.value) {}

  DEVICE u32 index(const PoolParams& p, u32 height, u32 width, u32 y, u32 x) const {
    return ((item * height + y) * width + x) * p.channels.value + channel;
  }
};

// Adds the gradient of a patch of the padded input. Patches tile that, so each meets the windows in the same way.
template <int N>
DEVICE void gather_gradient(const PoolParams& p, const Patch& patch, Pack<N> (&totals)[PATCH_HEIGHT][PATCH_WIDTH]) {
  // The windows that begin before the patch and reach into it, and all that meet it.
  constexpr u32 ABOVE = (HEIGHT - 1) / ROW_STRIDE, BEFORE = (WIDTH - 1) / COLUMN_STRIDE;
  constexpr u32 ROWS = ABOVE + PATCH_HEIGHT / ROW_STRIDE, COLUMNS = BEFORE + PATCH_WIDTH / COLUMN_STRIDE;
  UNROLLED(down, ROWS) UNROLLED(across, COLUMNS) {
    const u32 y = patch.row * (ROWS - ABOVE) + down - ABOVE, x = patch.column * (COLUMNS - BEFORE) + across - BEFORE;
    const bool exists = y < p.rows.output.value && x < p.columns.output.value;
    const u32 index = patch.index(p, p.rows.output.value, p.columns.output.value, y, x);
    Pack<N> gradient = exists ? load<N>(p.input + index) : splat<N>(0.0f);
    u32 argmax = 0;
    if constexpr (METHOD == AVERAGE) {
      const float share = __frcp_rn(averaged(p.rows, y) * averaged(p.columns, x));
      EACH(i) gradient.at[i] *= share;
    } else if (exists) {
      const u8* bytes = static_cast<const u8*>(p.argmax) + index;
      argmax = N == 1 ? *bytes : *reinterpret_cast<const u32*>(bytes);
    }
    UNROLLED(row, PATCH_HEIGHT) UNROLLED(column, PATCH_WIDTH) {
      const u32 tap_row = row + (ABOVE - down) * ROW_STRIDE, tap_column = column + (BEFORE - across) * COLUMN_STRIDE;
      if (tap_row >= HEIGHT || tap_column >= WIDTH) continue;
      const u32 differences = argmax ^ (tap_row * WIDTH + tap_column) * 0x01010101;
      EACH(i) if (METHOD == AVERAGE || (differences & 0xffu << 8 * i) == 0) totals[row][column].at[i] += gradient.at[i];
    }
  }
}
