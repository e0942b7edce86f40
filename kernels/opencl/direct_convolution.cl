// Convolution in either layout, and unfolding, with a work-item for each result. The host defines AXES.

#define OUTSIDE UINT_MAX

// Items, channels and pixels. For filters the items are output channels, and the pixels are taps.
typedef struct {
  Divisor channels, pixels;
  uint channels_last;
} Planes;

typedef struct {
  uint count, batch;
  Divisor group_filters;
  Planes images, filters, features;
  // Innermost first.
  Axis axes[AXES];
} DirectParams;

typedef struct {
  uint item, channel, pixel;
} Element;

DEVICE uint index_of(Planes planes, uint item, uint channel, uint pixel) {
  return planes.channels_last ? (item * planes.pixels.value + pixel) * planes.channels.value + channel
                              : (item * planes.channels.value + channel) * planes.pixels.value + pixel;
}

DEVICE Element element_at(Planes planes, uint index) {
  Element element;
  if (planes.channels_last) element.channel = pop(&index, planes.channels);
  element.pixel = pop(&index, planes.pixels);
  if (!planes.channels_last) element.channel = pop(&index, planes.channels);
  element.item = index;
  return element;
}

// The input pixel under a tap of the window at an output pixel.
DEVICE uint source_of(const DirectParams *p, uint pixel, uint tap) {
  uint source = 0, stride = 1;
  bool is_inside = true;
  UNROLLED(index, AXES) {
    const Axis axis = p->axes[index];
    const uint position = pop(&pixel, axis.output) * axis.stride.value + pop(&tap, axis.window) * axis.dilation - axis.pad;
    is_inside &= position < axis.input.value;
    source += position * stride;
    stride *= axis.input.value;
  }
  return is_inside ? source : OUTSIDE;
}

// The output pixel whose window has this tap on an input pixel.
DEVICE uint target_of(const DirectParams *p, uint pixel, uint tap) {
  uint target = 0, stride = 1;
  bool is_inside = true;
  UNROLLED(index, AXES) {
    const Axis axis = p->axes[index];
    const uint padded = pop(&pixel, axis.input) + axis.pad, reach = pop(&tap, axis.window) * axis.dilation;
    uint position = padded - reach;
    is_inside &= padded >= reach && pop(&position, axis.stride) == 0 && position < axis.output.value;
    target += position * stride;
    stride *= axis.output.value;
  }
  return is_inside ? target : OUTSIDE;
}

#define DIRECT_KERNEL(name) KERNEL name(OUTPUT_PARAMETERS, IN(first), IN(second), const DirectParams p)

DIRECT_KERNEL(convolve) {
  if (item_index() >= p.count) return;
  const Element own = element_at(p.features, item_index());
  const uint channels = p.filters.channels.value, first_channel = divide(own.channel, p.group_filters) * channels;
  float sum = 0.0f;
  for (uint tap = 0; tap < p.filters.pixels.value; ++tap) {
    const uint source = source_of(&p, own.pixel, tap);
    for (uint channel = 0; source != OUTSIDE && channel < channels; ++channel) {
      sum += load_one(VALUE(first), index_of(p.images, own.item, first_channel + channel, source)) *
             load_one(VALUE(second), index_of(p.filters, own.channel, channel, tap));
    }
  }
  const Output output = OUTPUT;
  finish(&output, item_index(), sum);
}

DIRECT_KERNEL(convolve_input_gradient) {
  if (item_index() >= p.count) return;
  const Element own = element_at(p.images, item_index());
  uint group = own.channel;
  const uint channel = pop(&group, p.filters.channels), first_filter = group * p.group_filters.value;
  float sum = 0.0f;
  for (uint tap = 0; tap < p.filters.pixels.value; ++tap) {
    const uint target = target_of(&p, own.pixel, tap);
    for (uint filter = first_filter; target != OUTSIDE && filter < first_filter + p.group_filters.value; ++filter) {
      sum += load_one(VALUE(first), index_of(p.features, own.item, filter, target)) *
             load_one(VALUE(second), index_of(p.filters, filter, channel, tap));
    }
  }
  const Output output = OUTPUT;
  finish(&output, item_index(), sum);
}

DEFINE_FOLD(sum_lanes, float, SUM)

// A work-group takes each weight.
DIRECT_KERNEL(convolve_filter_gradient) {
  local float scratch[GROUP];
  const Element own = element_at(p.filters, group_index());
  const uint channel = divide(own.item, p.group_filters) * p.filters.channels.value + own.channel;
  float sum = 0.0f;
  for (uint turn = local_index(); turn < p.batch * p.features.pixels.value; turn += GROUP) {
    uint item = turn;
    const uint pixel = pop(&item, p.features.pixels), source = source_of(&p, pixel, own.pixel);
    if (source != OUTSIDE) {
      sum += load_one(VALUE(first), index_of(p.images, item, channel, source)) *
             load_one(VALUE(second), index_of(p.features, item, own.item, pixel));
    }
  }
  sum = sum_lanes(sum, GROUP, 1, scratch);
  const Output output = OUTPUT;
  if (local_index() == 0) finish(&output, group_index(), sum);
}

DIRECT_KERNEL(unfold) {
  uint plane = item_index();
  if (plane >= p.count) return;
  const uint pixel = pop(&plane, p.features.pixels), source = source_of(&p, pixel, pop(&plane, p.filters.pixels));
  START(result)[item_index()] = source == OUTSIDE ? 0.0f : load_one(VALUE(first), plane * p.images.pixels.value + source);
}

DIRECT_KERNEL(fold) {
  uint plane = item_index();
  if (plane >= p.count) return;
  const uint pixel = pop(&plane, p.images.pixels), taps = p.filters.pixels.value;
  float sum = 0.0f;
  for (uint tap = 0; tap < taps; ++tap) {
    const uint target = target_of(&p, pixel, tap);
    if (target != OUTSIDE) sum += load_one(VALUE(first), (plane * taps + tap) * p.features.pixels.value + target);
  }
  START(result)[item_index()] = sum;
}
