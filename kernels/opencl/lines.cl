// Softmax and top-k. A line is the elements along their axis, and `lanes` neighbouring work-items take each.
//
// The host defines USES_SUBGROUPS, only where a line has a whole work-group.

#if USES_SUBGROUPS && defined(cl_khr_subgroups)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif

typedef struct {
  uint lines, length, k;
  // A power of two.
  uint lanes;
  // The distance between a line's elements.
  Divisor inner;
} LineParams;

#define LINE_KERNEL(name) KERNEL name(OUT(result), OUT(positions), IN(input), const LineParams p)

DEVICE uint own_line(LineParams p) { return group_index() * (GROUP / p.lanes) + local_index() / p.lanes; }

// Where a line starts, in a value whose axis has this size.
DEVICE uint start_of(LineParams p, uint line, uint size) {
  const uint within = pop(&line, p.inner);
  return line * size * p.inner.value + within;
}

#define EACH_OWN(i) for (uint i = local_index() & (p.lanes - 1); line < p.lines && i < p.length; i += p.lanes)

#if USES_SUBGROUPS
DEFINE_SUBGROUP_FOLD(sum_lanes, SUM, sub_group_reduce_add)
DEFINE_SUBGROUP_FOLD(greatest_of_lanes, fmax, sub_group_reduce_max)
#else
DEFINE_FOLD(sum_lanes, float, SUM)
DEFINE_FOLD(greatest_of_lanes, float, fmax)
#endif

LINE_KERNEL(softmax) {
  local float scratch[GROUP];
  const uint line = own_line(p), start = start_of(p, line, p.length), step = p.inner.value;
  float greatest = -INFINITY, total = 0.0f;
  EACH_OWN(i) greatest = fmax(greatest, START(input)[start + i * step]);
  greatest = greatest_of_lanes(greatest, p.lanes, 1, scratch);
  EACH_OWN(i) total += exp(START(input)[start + i * step] - greatest);
  total = sum_lanes(total, p.lanes, 1, scratch);
  EACH_OWN(i) START(result)[start + i * step] = exp_over(START(input)[start + i * step] - greatest, total);
}

#if !USES_SUBGROUPS

// A key that orders elements by value and then by position, with NaN as minus infinity. It is never 0.
DEVICE ulong rank_key(float value, uint position) {
  const uint bits = value == 0.0f ? 0 : as_uint(isnan(value) ? -INFINITY : value);
  return upsample(bits >> 31 ? ~bits : bits | 0x80000000u, position);
}

DEFINE_FOLD(best_of_lanes, ulong, max)

// Finds the best key below the previous one, k times.
LINE_KERNEL(top_k) {
  local ulong scratch[GROUP];
  const uint line = own_line(p), start = start_of(p, line, p.length), step = p.inner.value;
  ulong previous = ULONG_MAX;
  for (uint rank = 0; rank < p.k; ++rank) {
    ulong best = 0;
    EACH_OWN(i) {
      const ulong key = rank_key(START(input)[start + i * step], i);
      if (key < previous) best = max(best, key);
    }
    previous = best_of_lanes(best, p.lanes, 1, scratch);
    if (line < p.lines && (local_index() & (p.lanes - 1)) == 0) {
      const uint index = start_of(p, line, p.k) + rank * step;
      START(result)[index] = START(input)[start + (uint)previous * step];
      START(positions)[index] = (float)(uint)previous;
    }
  }
}

#endif
