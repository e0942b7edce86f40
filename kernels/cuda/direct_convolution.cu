// Convolution over any number of spatial axes, in either layout, and unfolding. It serves what cuDNN has no engine for.

constexpr u32 OUTSIDE = 0xffffffffu;

// An array of items, channels and pixels. For filters the items are output channels, and the pixels are taps.
struct Planes {
  Divisor channels, pixels;
  // The pitch is that of channels-last pixels, or else 0.
  u32 pitch;

  DEVICE u32 index(u32 item, u32 channel, u32 pixel) const {
    return pitch ? (item * pixels.value + pixel) * pitch + channel
                 : (item * channels.value + channel) * pixels.value + pixel;
  }

  // The inverse of `index`, for a dense array. Returns the item.
  DEVICE u32 locate(u32 index, u32& channel, u32& pixel) const {
    if (pitch) channel = channels.pop(index);
    pixel = pixels.pop(index);
    if (!pitch) channel = channels.pop(index);
    return index;
  }
};

struct DirectParams {
  Output output;
  const First* first;
  const Second* second;
  u32 count, batch, group_filters, depth;
  Planes images, filters, features;
  // Innermost first.
  Axis axes[MAX_AXES];

  // The input pixel under a tap of the window at an output pixel.
  DEVICE u32 source(u32 pixel, u32 tap) const {
    u32 source = 0, stride = 1;
    for (u32 index = 0; index < depth; ++index) {
      const Axis& axis = axes[index];
      const u32 position = axis.output.pop(pixel) * axis.stride.value + axis.kernel.pop(tap) * axis.dilation - axis.pad;
      if (position >= axis.input.value) return OUTSIDE;
      source += position * stride;
      stride *= axis.input.value;
    }
    return source;
  }

  // The output pixel whose window has this tap on an input pixel.
  DEVICE u32 target(u32 pixel, u32 tap) const {
    u32 target = 0, stride = 1;
    for (u32 index = 0; index < depth; ++index) {
      const Axis& axis = axes[index];
      const u32 padded = axis.input.pop(pixel) + axis.pad, reach = axis.kernel.pop(tap) * axis.dilation;
      u32 position = padded - reach;
      if (padded < reach || axis.stride.pop(position) != 0 || position >= axis.output.value) return OUTSIDE;
      target += position * stride;
      stride *= axis.output.value;
    }
    return target;
  }
};

KERNEL(convolve, DirectParams) {
  if (thread_index() >= p.count) return;
  u32 filter, pixel;
  const u32 item = p.features.locate(thread_index(), filter, pixel), group_channels = p.filters.channels.value;
  const u32 first_channel = filter / p.group_filters * group_channels;
  float total = 0.0f;
  for (u32 tap = 0; tap < p.filters.pixels.value; ++tap) {
    const u32 source = p.source(pixel, tap);
    for (u32 channel = 0; source != OUTSIDE && channel < group_channels; ++channel) {
      total += p.first[p.images.index(item, first_channel + channel, source)] *
               p.second[p.filters.index(filter, channel, tap)];
    }
  }
  p.output.finish(thread_index(), splat<1>(total));
}

KERNEL(convolve_input_gradient, DirectParams) {
  if (thread_index() >= p.count) return;
  u32 group, pixel;
  const u32 item = p.images.locate(thread_index(), group, pixel), channel = p.filters.channels.pop(group);
  float total = 0.0f;
  for (u32 tap = 0; tap < p.filters.pixels.value; ++tap) {
    const u32 target = p.target(pixel, tap);
    for (u32 filter = group * p.group_filters; target != OUTSIDE && filter < (group + 1) * p.group_filters; ++filter) {
      total += p.first[p.features.index(item, filter, target)] * p.second[p.filters.index(filter, channel, tap)];
    }
  }
  p.output.finish(thread_index(), splat<1>(total));
}

// A warp takes each weight.
KERNEL(convolve_filter_gradient, DirectParams) {
  const u32 weight = blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP;
  if (weight >= p.count) return;
  u32 channel, tap;
  const u32 filter = p.filters.locate(weight, channel, tap);
  channel += filter / p.group_filters * p.filters.channels.value;
  float total = 0.0f;
  for (u32 turn = threadIdx.x % WARP; turn < p.batch * p.features.pixels.value; turn += WARP) {
    u32 item = turn;
    const u32 pixel = p.features.pixels.pop(item), source = p.source(pixel, tap);
    if (source != OUTSIDE) {
      total += p.first[p.images.index(item, channel, source)] * p.second[p.features.index(item, filter, pixel)];
    }
  }
  total = warp_sum(total);
  if (threadIdx.x % WARP == 0) p.output.finish(weight, splat<1>(total));
}

KERNEL(unfold, DirectParams) {
  if (thread_index() >= p.count) return;
  u32 plane = thread_index();
  const u32 pixel = p.features.pixels.pop(plane), tap = p.filters.pixels.pop(plane), source = p.source(pixel, tap);
  const float value = source == OUTSIDE ? 0.0f : float(p.first[plane * p.images.pixels.value + source]);
  p.output.finish(thread_index(), splat<1>(value));
}

KERNEL(fold, DirectParams) {
  if (thread_index() >= p.count) return;
  u32 plane = thread_index();
  const u32 pixel = p.images.pixels.pop(plane), taps = p.filters.pixels.value;
  float total = 0.0f;
  for (u32 tap = 0; tap < taps; ++tap) {
    const u32 target = p.target(pixel, tap);
    if (target != OUTSIDE) total += p.first[(plane * taps + tap) * p.features.pixels.value + target];
  }
  p.output.finish(thread_index(), splat<1>(total));
}
