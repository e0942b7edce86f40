// Local response normalisation across channels, channels-last. The gradient computes the scales again.

typedef struct {
  uint packs;
  Divisor channels;
  // Channels on each side of the centre.
  uint reach;
  // Alpha over the window's size.
  float weight;
  float beta, k;
} LrnParams;

DEVICE float attenuation(LrnParams p, float scale) { return exp2(-p.beta * log2(scale)); }

DEVICE uint channel_of(LrnParams p, uint index) { return pop(&index, p.channels); }

#define LRN_KERNEL(name) KERNEL name(OUTPUT_PARAMETERS, IN(input), IN(gradient), const LrnParams p)

#if WIDTH == 4

// Windows of up to five channels, in registers: a pack at positions 4 to 7, and its neighbours or zeros.
DEVICE void load_neighbourhood(LrnParams p, Value from, uint index, float *to) {
  const uint channel = channel_of(p, index);
  const Pack before = channel > 0 ? load(from, index - 4) : ZEROS, own = load(from, index);
  const Pack after = channel + 4 < p.channels.value ? load(from, index + 4) : ZEROS;
#define SPREAD(lane, of) to[lane] = before of, to[4 + lane] = own of, to[8 + lane] = after of;
  EACH_LANE(SPREAD)
}

DEVICE float window_sum(LrnParams p, const float *terms, uint at) {
  float sum = terms[at];
  if (p.reach >= 1) sum += terms[at - 1] + terms[at + 1];
  if (p.reach >= 2) sum += terms[at - 2] + terms[at + 2];
  return sum;
}

LRN_KERNEL(lrn) {
  if (item_index() >= p.packs) return;
  const uint index = item_index() * 4;
  float x[12], squares[12];
  load_neighbourhood(p, VALUE(input), index, x);
  UNROLLED(at, 12) squares[at] = x[at] * x[at];
  Pack result;
#define NORMALISE(lane, of) result of = x[4 + lane] * attenuation(p, p.k + p.weight * window_sum(p, squares, 4 + lane));
  EACH_LANE(NORMALISE)
  const Output output = OUTPUT;
  finish(&output, index, result);
}

LRN_KERNEL(lrn_gradient) {
  if (item_index() >= p.packs) return;
  const uint index = item_index() * 4, channel = channel_of(p, index);
  float x[12], dy[12], squares[12], direct[12], through_scale[12];
  load_neighbourhood(p, VALUE(input), index, x);
  load_neighbourhood(p, VALUE(gradient), index, dy);
  UNROLLED(at, 12) squares[at] = x[at] * x[at];
  UNROLLED(near, 8) {
    const uint at = near + 2;
    const float logarithm = log2(p.k + p.weight * window_sum(p, squares, at));
    direct[at] = dy[at] * exp2(-p.beta * logarithm);
    // With k = 0 the scale of a channel that does not exist may be 0.
    through_scale[at] = channel + at - 4 < p.channels.value ? dy[at] * x[at] * exp2((-1.0f - p.beta) * logarithm) : 0.0f;
  }
  const float slope = 2.0f * p.weight * p.beta;
  Pack result;
#define COMBINE(lane, of) result of = direct[4 + lane] - slope * x[4 + lane] * window_sum(p, through_scale, 4 + lane);
  EACH_LANE(COMBINE)
  const Output output = OUTPUT;
  finish(&output, index, result);
}

#else

#define EACH_NEIGHBOUR(other, channel) \
  for (uint other = sub_sat(channel, p.reach); other < min(channel + p.reach + 1, p.channels.value); ++other)

DEVICE float scale_at(LrnParams p, Value image, uint pixel, uint channel) {
  float squares = 0.0f;
  EACH_NEIGHBOUR(other, channel) {
    const float x = load(image, pixel + other);
    squares += x * x;
  }
  return p.k + p.weight * squares;
}

LRN_KERNEL(lrn) {
  const uint index = item_index();
  if (index >= p.packs) return;
  const uint channel = channel_of(p, index);
  const Output output = OUTPUT;
  finish(&output, index, load(VALUE(input), index) * attenuation(p, scale_at(p, VALUE(input), index - channel, channel)));
}

LRN_KERNEL(lrn_gradient) {
  const uint index = item_index();
  if (index >= p.packs) return;
  const uint channel = channel_of(p, index), pixel = index - channel;
  const Value x = VALUE(input), dy = VALUE(gradient);
  float through_scales = 0.0f;
  EACH_NEIGHBOUR(near, channel) {
    const float scale = scale_at(p, x, pixel, near);
    through_scales += load(dy, pixel + near) * load(x, pixel + near) * attenuation(p, scale) / scale;
  }
  const float direct = load(dy, index) * attenuation(p, scale_at(p, x, pixel, channel));
  const Output output = OUTPUT;
  finish(&output, index, direct - 2.0f * p.weight * p.beta * load(x, index) * through_scales);
}

#endif
