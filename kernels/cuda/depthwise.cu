// Convolution with one filter for each channel, and its input gradient, channels-last. A thread takes a pack of
// channels in a run of pixels, one above the other, and does the whole epilogue.
//
// The host defines the window's HEIGHT and WIDTH, the length of a RUN, and the ROW_STRIDE from one pixel of a run to
// the next. Only an undilated convolution has runs of several pixels.

struct DepthwiseParams {
  Output output;
  const First* input;
  const Second* filter;
  // No kernel that may still be running writes the filter.
  u32 filter_is_stable;
  u32 channels, runs;
  // The packs of channels that one block takes: a power of two.
  u32 breadth;
  Divisor blocks_per_pixel, runs_per_column;
  Axis rows, columns;
};

constexpr u32 TAPS = HEIGHT * WIDTH, MAX_BREADTH = 8;

// The position that a tap reads: in the input, or for the gradient in the output. Where there is none it is too large.
template <bool IS_GRADIENT>
DEVICE u32 source(const Axis& axis, u32 position, u32 tap) {
  if (!IS_GRADIENT) return position * axis.stride.value + tap * axis.dilation - axis.pad;
  u32 output = position + axis.pad - tap * axis.dilation;
  return position + axis.pad < tap * axis.dilation || axis.stride.pop(output) != 0 ? ~0u : output;
}

template <int N, bool IS_GRADIENT>
DEVICE void sweep(const DepthwiseParams& p) {
  u32 block = blockIdx.x;
  const u32 first_channel = p.blocks_per_pixel.pop(block) * p.breadth * N, own = threadIdx.x % p.breadth;
  const u32 channel = first_channel + own * N, run = block * (BLOCK / p.breadth) + threadIdx.x / p.breadth;
  const Divisor& result_rows = IS_GRADIENT ? p.rows.input : p.rows.output;
  const Divisor& result_columns = IS_GRADIENT ? p.columns.input : p.columns.output;
  u32 item = run;
  const u32 column = result_columns.pop(item), row = p.runs_per_column.pop(item) * RUN;
  const u32 height = (IS_GRADIENT ? p.rows.output : p.rows.input).value;
  const u32 width = (IS_GRADIENT ? p.columns.output : p.columns.input).value;
  const bool exists = run < p.runs && channel < p.channels;

  if (!p.filter_is_stable) await_earlier_kernels();
  // A filter's taps are neighbours in memory, but a thread wants one tap of neighbouring filters.
  __shared__ Pack<N> weights[TAPS][MAX_BREADTH];
  const u32 count = min(p.breadth * N, p.channels - first_channel) * TAPS;
  for (u32 at = threadIdx.x; at < count; at += BLOCK) {
    weights[at % TAPS][at / TAPS / N].at[at / TAPS % N] = p.filter[first_channel * TAPS + at];
  }
  __syncthreads();
  await_earlier_kernels();
  if (!exists) return;

  Loading<N> bias;
  if (p.output.bias) bias.start(p.output.bias + channel);
  Pack<N> totals[RUN];
  UNROLLED(pixel, RUN) totals[pixel] = splat<N>(0.0f);
  UNROLLED(down, HEIGHT + (RUN - 1) * ROW_STRIDE) UNROLLED(across, WIDTH) {
    const u32 y = source<IS_GRADIENT>(p.rows, row, down), x = source<IS_GRADIENT>(p.columns, column, across);
    const u32 index = ((item * height + y) * width + x) * p.channels + channel;
    const Pack<N> values = y < height && x < width ? load<N>(p.input + index) : splat<N>(0.0f);
    UNROLLED(pixel, RUN) {
      const u32 tap_row = down - pixel * ROW_STRIDE;
      if (tap_row >= HEIGHT) continue;
      const Pack<N> factors = weights[tap_row * WIDTH + across][own];
      EACH(i) totals[pixel].at[i] += values.at[i] * factors.at[i];
    }
  }
  UNROLLED(pixel, RUN) if (row + pixel < result_rows.value) {
    const u32 index = ((item * result_rows.value + row + pixel) * result_columns.value + column) * p.channels + channel;
    p.output.complete(index, totals[pixel] + bias.template get<Bias>(), p.output.fetch<N>(index));
  }
}

EAGER_KERNEL(convolve_1, DepthwiseParams, BLOCK) { sweep<1, false>(p); }

EAGER_KERNEL(convolve_wide, DepthwiseParams, BLOCK) { sweep<4, false>(p); }

EAGER_KERNEL(convolve_input_gradient_1, DepthwiseParams, BLOCK) { if constexpr (RUN == 1) sweep<1, true>(p); }

EAGER_KERNEL(convolve_input_gradient_wide, DepthwiseParams, BLOCK) { if constexpr (RUN == 1) sweep<4, true>(p); }
