// Unfolds blocks of pixels of a plain image into the channels of a channels-last one, and folds a gradient back.

struct RepackParams {
  Output output;
  const First* input;
  u32 packs;
  // Of the plain image and of the unfolded one.
  Divisor channels, unfolded_channels;
  Axis rows, columns;
  Divisor runs_per_column;
};

// A thread takes a pack of channels in so many pixels, one above the other.
constexpr u32 RUN = 4;

template <int N>
DEVICE void repack(const RepackParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 item = pack * N;
  const u32 first = p.unfolded_channels.pop(item), column = p.columns.output.pop(item),
            top = p.runs_per_column.pop(item) * RUN;
  const u32 height = p.rows.input.value, width = p.columns.input.value;
  Pack<N> values[RUN];
  EACH(i) {
    u32 channel = first + i;
    const u32 x = column * p.columns.stride.value + p.columns.kernel.pop(channel) - p.columns.pad;
    const u32 first_y = top * p.rows.stride.value + p.rows.kernel.pop(channel) - p.rows.pad;
    const u32 plane = (item * p.channels.value + channel) * height * width + x;
    UNROLLED(pixel, RUN) {
      const u32 y = first_y + pixel * p.rows.stride.value;
      values[pixel].at[i] =
          channel < p.channels.value && x < width && y < height ? float(p.input[plane + y * width]) : 0.0f;
    }
  }
  UNROLLED(pixel, RUN) if (top + pixel < p.rows.output.value) {
    const u32 position = (item * p.rows.output.value + top + pixel) * p.columns.output.value + column;
    p.output.check.of<Result>(values[pixel]);
    store(p.output.values + position * p.unfolded_channels.value + first, values[pixel]);
  }
}

PACKED_KERNELS(repack, RepackParams)

// The blocks of a filter do not overlap, so each weight has one copy.
KERNEL(repack_gradient_1, RepackParams) {
  if (thread_index() >= p.packs) return;
  u32 item = thread_index();
  u32 column = p.columns.input.pop(item), row = p.rows.input.pop(item);
  const u32 channel = p.channels.pop(item), across = p.columns.kernel.pop(column), down = p.rows.kernel.pop(row);
  const u32 pixel = (item * p.rows.output.value + row) * p.columns.output.value + column;
  const u32 unfolded = (channel * p.rows.kernel.value + down) * p.columns.kernel.value + across;
  p.output.finish(thread_index(), splat<1>(p.input[pixel * p.unfolded_channels.value + unfolded]));
}
