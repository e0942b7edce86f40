// Crops, pads, transposes and joins. The host defines AXES.

typedef struct {
  // In the output.
  Divisor size;
  // Of the input. The offset may be negative, and wraps.
  uint offset, limit, stride;
} CopyAxis;

typedef struct {
  uint packs;
  // Whether a pack of the output is an aligned pack of the input, wholly inside or outside it.
  uint packs_match;
  // Innermost first.
  CopyAxis axes[AXES];
} CopyParams;

KERNEL copy(OUTPUT_PARAMETERS, IN(input), const CopyParams p) {
  if (item_index() >= p.packs) return;
  uint rest = item_index() * WIDTH, row = 0;
  const CopyAxis inner = p.axes[0];
  const uint first = pop(&rest, inner.size) + inner.offset;
  bool is_inside = true;
  UNROLLED(index, AXES - 1) {
    const CopyAxis axis = p.axes[index + 1];
    const uint position = pop(&rest, axis.size) + axis.offset;
    is_inside &= position < axis.limit;
    row += position * axis.stride;
  }
  Pack values = ZEROS;
  if (p.packs_match) {
    if (is_inside && first < inner.limit) values = load(VALUE(input), row + first);
  } else {
#define READ(lane, of) \
  if (is_inside && first + lane < inner.limit) values of = load_one(VALUE(input), row + (first + lane) * inner.stride);
    EACH_LANE(READ)
  }
  const Output output = OUTPUT;
  finish(&output, item_index() * WIDTH, values);
}

// Up to four neighbouring inputs of a concatenation. Together they give runs of elements, each at the same place in a
// longer run of the output.
typedef struct {
  uint packs;
  // Where each input's share of a run ends. Absent inputs end with the run.
  uint ends[4];
  Divisor run;
  uint output_run, start;
} JoinParams;

KERNEL join(OUTPUT_PARAMETERS, IN(first), IN(second), IN(third), IN(fourth), const JoinParams p) {
  if (item_index() >= p.packs) return;
  uint run = item_index() * WIDTH;
  const uint position = pop(&run, p.run);
#define FROM(input, begin, end) load(VALUE(input), run * (end - begin) + position - begin)
  const Pack values = position < p.ends[0]   ? FROM(first, 0, p.ends[0])
                      : position < p.ends[1] ? FROM(second, p.ends[0], p.ends[1])
                      : position < p.ends[2] ? FROM(third, p.ends[1], p.ends[2])
                                             : FROM(fourth, p.ends[2], p.ends[3]);
  const Output output = OUTPUT;
  put(&output, run * p.output_run + p.start + position, values);
}
