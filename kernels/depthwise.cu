// Convolution with one filter for each channel, and its input gradient, channels-last. A thread takes one pixel of a
// pack of channels, and does the whole epilogue.
//
// The host defines the window's HEIGHT and WIDTH.

struct DepthwiseParams {
  Output output;
  const First* input;
  const Second* filter;
  u32 packs;
  Divisor channels;
  Axis rows, columns;
};

constexpr u32 TAPS = HEIGHT * WIDTH;

// The position that a tap reads: in the input, or for the gradient in the output. Where there is none it is too large.
template <bool IS_GRADIENT>
DEVICE u32 source(const Axis& axis, u32 position, u32 tap) {
  if (!IS_GRADIENT) return position * axis.stride.value + tap * axis.dilation - axis.pad;
  u32 output = position + axis.pad - tap * axis.dilation;
  return position + axis.pad < tap * axis.dilation || axis.stride.pop(output) != 0 ? ~0u : output;
}

template <int N, bool IS_GRADIENT>
DEVICE void sweep(const DepthwiseParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 item = pack * N;
  const u32 channel = p.channels.pop(item);
  const u32 column = (IS_GRADIENT ? p.columns.input : p.columns.output).pop(item);
  const u32 row = (IS_GRADIENT ? p.rows.input : p.rows.output).pop(item);
  const u32 height = (IS_GRADIENT ? p.rows.output : p.rows.input).value;
  const u32 width = (IS_GRADIENT ? p.columns.output : p.columns.input).value;

  // The filters of a pack of channels lie side by side, and are as many packs as a filter has taps.
  Pack<N> weights[TAPS];
#pragma unroll
  for (u32 part = 0; part < TAPS; ++part) weights[part] = load<N>(p.filter + channel * TAPS + part * N);

  Pack<N> total = splat<N>(0.0f);
#pragma unroll
  for (u32 tap = 0; tap < TAPS; ++tap) {
    const u32 y = source<IS_GRADIENT>(p.rows, row, tap / WIDTH), x = source<IS_GRADIENT>(p.columns, column, tap % WIDTH);
    const u32 index = ((item * height + y) * width + x) * p.channels.value + channel;
    const Pack<N> values = y < height && x < width ? load<N>(p.input + index) : splat<N>(0.0f);
    EACH(i) total.at[i] += values.at[i] * weights[(i * TAPS + tap) / N].at[(i * TAPS + tap) % N];
  }
  p.output.finish(pack * N, total);
}

KERNEL(convolve_1, DepthwiseParams) { sweep<1, false>(p); }

KERNEL(convolve_wide, DepthwiseParams) { sweep<4, false>(p); }

KERNEL(convolve_input_gradient_1, DepthwiseParams) { sweep<1, true>(p); }

KERNEL(convolve_input_gradient_wide, DepthwiseParams) { sweep<4, true>(p); }
