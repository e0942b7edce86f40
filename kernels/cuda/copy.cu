// Crops, pads, transposes and joins.

struct CopyAxis {
  // In the output.
  Divisor size;
  // Of the input. The offset may be negative, and wraps.
  u32 offset, limit, stride;
  u32 output_stride;
};

struct CopyParams {
  Output output;
  const First* input;
  u32 packs, depth;
  // Whether a pack of the output is an aligned pack of the input, wholly inside or outside it.
  u32 packs_match;
  // If the output's rows are cut into runs, which the third axis counts, their length: the last run may overhang.
  // Otherwise it is greater than any index.
  u32 row_length;
  // In the order in which the threads go through them. The first is the output's innermost.
  CopyAxis axes[MAX_AXES];
};

template <int N>
DEVICE void copy(const CopyParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 rest = pack * N, row = 0;
  const CopyAxis& inner = p.axes[0];
  u32 to = inner.size.pop(rest);
  const u32 in_run = to, first = to + inner.offset;
  bool is_inside = true;
  for (u32 index = 1; index < p.depth; ++index) {
    const CopyAxis& axis = p.axes[index];
    const u32 place = axis.size.pop(rest), position = place + axis.offset;
    if (index == 2 && place * inner.size.value + in_run >= p.row_length) return;
    to += place * axis.output_stride;
    is_inside &= position < axis.limit;
    row += position * axis.stride;
  }
  Pack<N> values = splat<N>(0.0f);
  if (p.packs_match) {
    if (is_inside && first < inner.limit) values = load<N>(p.input + (row + first));
  } else {
    EACH(i) if (is_inside && first + i < inner.limit) values.at[i] = p.input[row + (first + i) * inner.stride];
  }
  p.output.finish(to, values);
}

PACKED_KERNELS(copy, CopyParams)

constexpr u32 JOINED_INPUTS = 6;

// Neighbouring inputs of a concatenation. Together they give runs of elements, each at the same place in a longer run
// of the output.
struct JoinParams {
  Output output;
  const First* inputs[JOINED_INPUTS];
  // Where each input's share of a run ends. Absent inputs end with the run.
  u32 ends[JOINED_INPUTS];
  u32 packs;
  Divisor run;
  u32 output_run, start;
};

template <int N>
DEVICE void join(const JoinParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 run = pack * N, begin = 0, end = p.ends[0];
  const u32 position = p.run.pop(run);
  const First* input = p.inputs[0];
  UNROLLED(before, JOINED_INPUTS - 1) if (position >= p.ends[before]) {
    input = p.inputs[before + 1], begin = p.ends[before], end = p.ends[before + 1];
  }
  p.output.finish(run * p.output_run + p.start + position, load<N>(input + (run * (end - begin) + position - begin)));
}

PACKED_KERNELS(join, JoinParams)
