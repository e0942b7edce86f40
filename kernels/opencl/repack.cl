// The first layer's path: blocks of pixels of a row-major image become the channels of a channels-last one.

typedef struct {
  uint packs;
  // Of the row-major image, and of the repacked one.
  Divisor channels, packed_channels;
  Axis rows, columns;
} RepackParams;

KERNEL repack(OUTPUT_PARAMETERS, IN(input), const RepackParams p) {
  if (item_index() >= p.packs) return;
  uint item = item_index() * WIDTH;
  const uint first = pop(&item, p.packed_channels), column = pop(&item, p.columns.output), row = pop(&item, p.rows.output);
  const uint height = p.rows.input.value, width = p.columns.input.value;
  Pack values = ZEROS;
#define READ(lane, of)                                                                                        \
  {                                                                                                           \
    uint channel = first + lane;                                                                              \
    const uint x = column * p.columns.stride.value + pop(&channel, p.columns.window) - p.columns.pad;         \
    const uint y = row * p.rows.stride.value + pop(&channel, p.rows.window) - p.rows.pad;                     \
    if ((channel < p.channels.value) & (y < height) & (x < width))                                            \
      values of = load_one(VALUE(input), ((item * p.channels.value + channel) * height + y) * width + x);               \
  }
  EACH_LANE(READ)
  const Output output = OUTPUT;
  put(&output, item_index() * WIDTH, values);
}

// The blocks of a filter do not overlap, so each weight has one copy.
KERNEL repack_gradient(OUTPUT_PARAMETERS, IN(input), const RepackParams p) {
  uint item = item_index();
  if (item >= p.packs) return;
  uint column = pop(&item, p.columns.input), row = pop(&item, p.rows.input);
  const uint channel = pop(&item, p.channels), across = pop(&column, p.columns.window), down = pop(&row, p.rows.window);
  const uint pixel = (item * p.rows.output.value + row) * p.columns.output.value + column;
  const uint packed = (channel * p.rows.window.value + down) * p.columns.window.value + across;
  const Output output = OUTPUT;
  finish_one(&output, item_index(), load_one(VALUE(input), pixel * p.packed_channels.value + packed));
}
