// A formula for each pack of elements. An output may be one of the inputs.
//
// The host defines `evaluate`, its FORMULA_PARAMETERS, and the parameters and starts of the results after the first.

typedef struct {
  uint packs;
} MapParams;

KERNEL map(OUT(result) FURTHER_PARAMETERS, FORMULA_PARAMETERS, const MapParams p) {
  const uint pack = item_index();
  if (pack >= p.packs) return;
  global float *outputs[] = {START(result) FURTHER_RESULTS};
  Pack results[RESULTS];
  evaluate(FORMULA_ARGUMENTS, pack, 0, results);
  EACH_RESULT(r) store(outputs[r] + pack * WIDTH, results[r]);
}
