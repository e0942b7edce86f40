// The mean and variance of each channel of an image whose channels are innermost, in one pass over it.
//
// Each work-item sums deviations from its own first row, which keeps squares from cancelling. Those moments are merged
// in pairs, within the work-group and then, by a second launch, over the parts.

typedef struct {
  uint rows, channels;
  // A power of two.
  uint lanes;
  // The work-groups of one part.
  Divisor columns;
  uint parts;
} MomentsParams;

typedef struct {
  // `squares` is the sum of squared deviations from the mean.
  Pack mean, squares;
  float count;
} Moments;

DEVICE Moments merged(Moments a, Moments b) {
  if (b.count == 0.0f) return a;
  if (a.count == 0.0f) return b;
  const float share = b.count / (a.count + b.count);
  const Pack shift = b.mean - a.mean;
  const Moments both = {a.mean + shift * share, a.squares + b.squares + shift * shift * (a.count * share), a.count + b.count};
  return both;
}

DEFINE_FOLD(merge_lanes, Moments, merged)

// With one part it stores the results. Otherwise the parts' means, squares and counts lie in three planes each.
DEVICE void record(MomentsParams p, Moments moments, uint part, uint channel, global float *first, global float *second) {
  if (p.parts == 1) {
    store(first + channel, moments.mean);
    store(second + channel, moments.squares / moments.count);
  } else {
    global float *own = first + (3 * part * p.channels + channel);
    store(own, moments.mean);
    store(own + p.channels, moments.squares);
    own[2 * p.channels] = moments.count;
  }
}

#define MOMENTS_KERNEL(name) KERNEL name(OUT(first), OUT(second), IN(input), const MomentsParams p)
#define BATCH 4

MOMENTS_KERNEL(moments) {
  local Moments scratch[GROUP];
  uint part = group_index();
  const uint breadth = GROUP / p.lanes, lane = local_index() / breadth, step = p.parts * p.lanes;
  const uint channel = (pop(&part, p.columns) * breadth + local_index() % breadth) * WIDTH;
  uint row = part * p.lanes + lane;
  Moments own = {ZEROS, ZEROS, 0.0f};
  if (channel < p.channels && row < p.rows) {
    const uint first_row = row;
    const Pack origin = load(VALUE(input), row * p.channels + channel);
    Pack sums = ZEROS, squares = ZEROS, deviations[BATCH];
    for (; row < p.rows; row += BATCH * step) {
      // A row beyond the end reads the origin, which adds nothing.
      UNROLLED(member, BATCH) {
        const uint next = row + member * step;
        deviations[member] = load(VALUE(input), (next < p.rows ? next : first_row) * p.channels + channel) - origin;
      }
      UNROLLED(member, BATCH) sums += deviations[member], squares += deviations[member] * deviations[member];
    }
    own.count = (p.rows - first_row + step - 1) / step;
    own.mean = origin + sums / own.count;
    own.squares = squares - sums * (sums / own.count);
    own.squares = RELU(Pack, own.squares);
  }
  own = merge_lanes(own, p.lanes, breadth, scratch);
  if (lane == 0 && channel < p.channels) record(p, own, part, channel, START(first), START(second));
}

// Its rows are the parts of the launch before.
MOMENTS_KERNEL(merge_moments) {
  local Moments scratch[GROUP];
  const uint breadth = GROUP / p.lanes, lane = local_index() / breadth;
  const uint channel = (group_index() * breadth + local_index() % breadth) * WIDTH;
  Moments own = {ZEROS, ZEROS, 0.0f};
  for (uint row = lane; channel < p.channels && row < p.rows; row += p.lanes) {
    const Value parts = VALUE(input);
    const uint at = 3 * row * p.channels + channel;
    const Moments next = {load(parts, at), load(parts, at + p.channels), load_one(parts, at + 2 * p.channels)};
    own = merged(own, next);
  }
  own = merge_lanes(own, p.lanes, breadth, scratch);
  if (lane == 0 && channel < p.channels) record(p, own, 0, channel, START(first), START(second));
}
