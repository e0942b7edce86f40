// Folds a formula over some loops, always in the same order. The host defines the same as for map.cl, and TAKES_MAXIMUM.
//
// A work-group is a grid of kept packs by folding lanes. Whichever walks the innermost loop varies fastest, so that
// accesses coalesce. Where the outputs are too few to fill the device, each of several parts gives its own, and a
// second launch folds those.

typedef struct {
  uint kept, reduced;
  // A power of two.
  uint lanes;
  uint innermost_is_kept;
  // Between the results of a pack.
  uint result_step;
  // The work-groups of one part.
  Divisor columns;
  uint parts, part_stride;
} ReduceParams;

#if TAKES_MAXIMUM
#define FOLD fmax
#define NEUTRAL (-INFINITY)
#else
#define FOLD SUM
#define NEUTRAL 0.0f
#endif

DEFINE_FOLD(fold_lanes, Pack, FOLD)

KERNEL reduce(OUTPUT_PARAMETERS FURTHER_PARAMETERS, FORMULA_PARAMETERS, const ReduceParams p) {
  local Pack scratch[GROUP];
  const uint breadth = GROUP / p.lanes, spacing = p.innermost_is_kept ? breadth : 1;
  const uint lane = local_index() / spacing & (p.lanes - 1);
  uint part = group_index();
  const uint within = p.innermost_is_kept ? local_index() & (breadth - 1) : local_index() / p.lanes;
  const uint kept = pop(&part, p.columns) * breadth + within;
  const uint step = p.parts * p.lanes, end = kept < p.kept ? p.reduced : 0;

  Pack totals[RESULTS], terms[BATCH][RESULTS];
  EACH_RESULT(r) totals[r] = (Pack)(NEUTRAL);
  uint turn = part * p.lanes + lane;
#if BATCH > 1
  // All loads of a batch are in flight at once.
  for (; turn + (BATCH - 1) * step < end; turn += BATCH * step) {
    UNROLLED(member, BATCH) evaluate(FORMULA_ARGUMENTS, kept, turn + member * step, terms[member]);
    UNROLLED(member, BATCH) EACH_RESULT(r) totals[r] = FOLD(totals[r], terms[member][r]);
  }
#endif
#pragma unroll 1
  for (; turn < end; turn += step) {
    evaluate(FORMULA_ARGUMENTS, kept, turn, terms[0]);
    EACH_RESULT(r) totals[r] = FOLD(totals[r], terms[0][r]);
  }
  EACH_RESULT(r) totals[r] = fold_lanes(totals[r], p.lanes, spacing, scratch);

  if (kept < p.kept && lane == 0) {
    // Only a lone result has an epilogue.
    Output output = OUTPUT;
    const Value outputs[] = {VALUE(result) FURTHER_RESULTS};
    const uint index = result_index(FORMULA_ARGUMENTS, kept) + part * p.part_stride;
    EACH_RESULT(r) {
      output.values = outputs[r];
#if WIDTH == 4
      if (!p.innermost_is_kept) {
        finish_one(&output, index, FOLD(FOLD(totals[r].x, totals[r].y), FOLD(totals[r].z, totals[r].w)));
      } else if (p.result_step != 1) {
#define WRITE(member, of) finish_one(&output, index + member * p.result_step, totals[r] of);
        EACH_LANE(WRITE)
      } else
#endif
        finish(&output, index, totals[r]);
    }
  }
}
