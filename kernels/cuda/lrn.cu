// Local response normalisation across channels, channels-last. The gradient recomputes the scales.
//
// The wide kernels keep a pack of four and its two neighbours in registers, which serves windows of up to five
// channels.

struct LrnParams {
  Output output;
  const First* input;
  const Second* gradient;
  u32 packs;
  Divisor channels;
  // Channels on each side of the centre.
  u32 reach;
  // Alpha over the window's size.
  float weight;
  float beta, k;
};

DEVICE float attenuation(const LrnParams& p, float scale) { return exp2f(-p.beta * __log2f(scale)); }

DEVICE u32 channel_of(const LrnParams& p, u32 index) { return p.channels.pop(index); }

// Sums a term over the window around a channel.
template <typename Term>
DEVICE float window_sum(const LrnParams& p, u32 channel, Term term) {
  const u32 end = min(channel + p.reach + 1, p.channels.value);
  float total = 0.0f;
  for (u32 other = channel > p.reach ? channel - p.reach : 0; other < end; ++other) total += term(other);
  return total;
}

DEVICE float scale_at(const LrnParams& p, const First* pixel, u32 channel) {
  return p.k + p.weight * window_sum(p, channel, [&](u32 other) { return pixel[other] * pixel[other]; });
}

KERNEL(lrn_1, LrnParams) {
  const u32 index = thread_index();
  if (index >= p.packs) return;
  const u32 channel = channel_of(p, index);
  const First* pixel = p.input + (index - channel);
  p.output.finish(index, splat<1>(pixel[channel] * attenuation(p, scale_at(p, pixel, channel))));
}

KERNEL(lrn_gradient_1, LrnParams) {
  const u32 index = thread_index();
  if (index >= p.packs) return;
  const u32 channel = channel_of(p, index);
  const First* pixel = p.input + (index - channel);
  const Second* gradient = p.gradient + (index - channel);
  const float through_scales = window_sum(p, channel, [&](u32 other) {
    const float scale = scale_at(p, pixel, other);
    return gradient[other] * pixel[other] * attenuation(p, scale) / scale;
  });
  const float direct = gradient[channel] * attenuation(p, scale_at(p, pixel, channel));
  p.output.finish(index, splat<1>(direct - 2.0f * p.weight * p.beta * pixel[channel] * through_scales));
}

// A pack at positions 4 to 7, with its neighbours, or zeros beyond the first and the last channel.
struct Neighbourhood {
  float at[12];

  template <typename T>
  DEVICE Neighbourhood(const LrnParams& p, const T* centre, u32 channel) {
    const Pack<4> before = channel > 0 ? load<4>(centre - 4) : splat<4>(0.0f), own = load<4>(centre);
    const Pack<4> after = channel + 4 < p.channels.value ? load<4>(centre + 4) : splat<4>(0.0f);
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = before.at[i], at[4 + i] = own.at[i], at[8 + i] = after.at[i];
  }
};

template <typename Term>
DEVICE float near_sum(const LrnParams& p, int position, Term term) {
  float total = term(position);
  if (p.reach >= 1) total += term(position - 1) + term(position + 1);
  if (p.reach >= 2) total += term(position - 2) + term(position + 2);
  return total;
}

DEVICE float scale_at(const LrnParams& p, const Neighbourhood& x, int position) {
  return p.k + p.weight * near_sum(p, position, [&](int other) { return x.at[other] * x.at[other]; });
}

KERNEL(lrn_wide, LrnParams) {
  if (thread_index() >= p.packs) return;
  const u32 index = thread_index() * 4;
  const Neighbourhood x(p, p.input + index, channel_of(p, index));
  Pack<4> result;
#pragma unroll
  for (int i = 0; i < 4; ++i) result.at[i] = x.at[4 + i] * attenuation(p, scale_at(p, x, 4 + i));
  p.output.finish(index, result);
}

KERNEL(lrn_gradient_wide, LrnParams) {
  if (thread_index() >= p.packs) return;
  const u32 index = thread_index() * 4, channel = channel_of(p, index);
  const Neighbourhood x(p, p.input + index, channel), gradient(p, p.gradient + index, channel);
  float direct[12], through_scale[12];
#pragma unroll
  for (int position = 2; position < 10; ++position) {
    const float scale = scale_at(p, x, position);
    // With k = 0 the scale of a channel that does not exist may be 0.
    const bool exists = channel + position - 4 < p.channels.value;
    direct[position] = gradient.at[position] * attenuation(p, scale);
    through_scale[position] = exists ? __fdividef(direct[position] * x.at[position], scale) : 0.0f;
  }
  Pack<4> result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float through_scales = near_sum(p, 4 + i, [&](int other) { return through_scale[other]; });
    result.at[i] = direct[4 + i] - 2.0f * p.weight * p.beta * x.at[4 + i] * through_scales;
  }
  p.output.finish(index, result);
}
