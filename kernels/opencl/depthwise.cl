// Channels-last convolution with one filter for each channel, and its gradients.

typedef struct {
  uint items, channels;
  // Work-items lie in rows of `breadth` packs of channels, so that few filters serve a work-group.
  Divisor breadth, bands, runs;
  // For dgrad.
  uint is_transposed;
  Axis rows, columns;
} DepthwiseParams;

#ifdef RUN

// A work-item takes RUN pixels of a column, and loads each row of their windows once. The host defines WINDOW_ROWS,
// WINDOW_COLUMNS and ROW_STRIDE. It gives a dgrad without strides as the convolution with the window turned round.
#define TAPS (WINDOW_ROWS * WINDOW_COLUMNS)

KERNEL depthwise_runs(OUTPUT_PARAMETERS, IN(image), IN(filter), const DepthwiseParams p) {
  uint rest = item_index();
  if (rest >= p.items) return;
  const uint within = pop(&rest, p.breadth), column = pop(&rest, p.columns.output), top = pop(&rest, p.runs) * RUN;
  const uint channel = (pop(&rest, p.bands) * p.breadth.value + within) * WIDTH;
  if (channel >= p.channels) return;

  // The weights of a pack's channels lie together, channel by channel.
  float stored[WIDTH * TAPS];
#define SPREAD(lane, of) stored[tap * WIDTH + lane] = loaded of;
  UNROLLED(tap, TAPS) {
    const Pack loaded = load(VALUE(filter), channel * TAPS + tap * WIDTH);
    EACH_LANE(SPREAD)
  }
  Pack weights[TAPS], sums[RUN];
#define COLLECT(lane, of) weights[tap] of = stored[lane * TAPS + (TURNS_WINDOW ? TAPS - 1 - tap : tap)];
  UNROLLED(tap, TAPS) { EACH_LANE(COLLECT) }
  UNROLLED(pixel, RUN) sums[pixel] = ZEROS;

  const uint height = p.rows.input.value, width = p.columns.input.value;
  UNROLLED(row, (RUN - 1) * ROW_STRIDE + WINDOW_ROWS) UNROLLED(across, WINDOW_COLUMNS) {
    const uint y = top * p.rows.stride.value + row * p.rows.dilation - p.rows.pad;
    const uint x = column * p.columns.stride.value + across * p.columns.dilation - p.columns.pad;
    Pack values = ZEROS;
    if ((y < height) & (x < width)) values = load(VALUE(image), ((rest * height + y) * width + x) * p.channels + channel);
    UNROLLED(pixel, RUN) {
      const uint down = row - pixel * ROW_STRIDE;
      if (down < WINDOW_ROWS) sums[pixel] += values * weights[min(down, WINDOW_ROWS - 1u) * WINDOW_COLUMNS + across];
    }
  }
  const Output output = OUTPUT;
  UNROLLED(pixel, RUN) if (top + pixel < p.rows.output.value) {
    const uint position = (rest * p.rows.output.value + top + pixel) * p.columns.output.value + column;
    finish(&output, position * p.channels + channel, sums[pixel]);
  }
}

#else

// The position in the other image that a tap links to this one, or one beyond that image.
DEVICE uint linked(Axis axis, bool is_transposed, uint position, uint tap) {
  if (!is_transposed) return position * axis.stride.value + tap * axis.dilation - axis.pad;
  const uint padded = position + axis.pad, reach = tap * axis.dilation;
  uint output = padded - reach;
  return padded >= reach && pop(&output, axis.stride) == 0 ? output : UINT_MAX;
}

// Any window and stride, forward or dgrad. A work-item takes one pixel.
KERNEL depthwise(OUTPUT_PARAMETERS, IN(image), IN(filter), const DepthwiseParams p) {
  uint rest = item_index();
  if (rest >= p.items) return;
  const uint channel = pop(&rest, p.breadth) * WIDTH, taps = p.rows.window.value * p.columns.window.value;
  Divisor own_rows = p.rows.output, own_columns = p.columns.output;
  uint height = p.rows.input.value, width = p.columns.input.value;
  if (p.is_transposed) {
    own_rows = p.rows.input, own_columns = p.columns.input;
    height = p.rows.output.value, width = p.columns.output.value;
  }
  const uint column = pop(&rest, own_columns), row = pop(&rest, own_rows);
  Pack sum = ZEROS;
  for (uint down = 0; down < p.rows.window.value; ++down) {
    const uint y = linked(p.rows, p.is_transposed, row, down);
    for (uint across = 0; y < height && across < p.columns.window.value; ++across) {
      const uint x = linked(p.columns, p.is_transposed, column, across);
      if (x >= width) continue;
      const Pack weights = load_strided(VALUE(filter), channel * taps + down * p.columns.window.value + across, taps);
      sum += load(VALUE(image), ((rest * height + y) * width + x) * p.channels + channel) * weights;
    }
  }
  const Output output = OUTPUT;
  finish(&output, item_index() * WIDTH, sum);
}

// A work-item takes one tap over every n-th row of the output, with `runs` as n. The host sums those parts.
KERNEL depthwise_wgrad(OUT(parts), IN(image), IN(gradient), const DepthwiseParams p) {
  uint part = item_index();
  if (part >= p.items) return;
  const uint channel = pop(&part, p.breadth) * WIDTH, across = pop(&part, p.columns.window);
  const uint down = pop(&part, p.rows.window), taps = p.rows.window.value * p.columns.window.value;
  const uint height = p.rows.input.value, width = p.columns.input.value, columns = p.columns.output.value;
  Pack sum = ZEROS;
  // Here `bands` counts the rows of all items.
  for (uint line = part; line < p.bands.value; line += p.runs.value) {
    uint item = line;
    const uint y = linked(p.rows, false, pop(&item, p.rows.output), down);
    for (uint column = 0; y < height && column < columns; ++column) {
      const uint x = linked(p.columns, false, column, across);
      if (x >= width) continue;
      sum += load(VALUE(image), ((item * height + y) * width + x) * p.channels + channel) *
             load(VALUE(gradient), (line * columns + column) * p.channels + channel);
    }
  }
  global float *first = START(parts) + ((part * p.channels + channel) * taps + down * p.columns.window.value + across);
#define WRITE(lane, of) first[lane * taps] = sum of;
  EACH_LANE(WRITE)
}

#endif
