// A formula for each pack of elements. An output may be one of the inputs.
//
// The host defines `evaluate`, its FORMULA_PARAMETERS, and the parameters and values of the results after the first.

typedef struct {
  uint packs;
} MapParams;

KERNEL map(OUTPUT_PARAMETERS FURTHER_PARAMETERS, FORMULA_PARAMETERS, const MapParams p) {
  const uint pack = item_index();
  if (pack >= p.packs) return;
  Output output = OUTPUT;
  const Value outputs[] = {VALUE(result) FURTHER_RESULTS};
  Pack results[RESULTS];
  evaluate(FORMULA_ARGUMENTS, pack, 0, results);
  EACH_RESULT(r) {
    output.values = outputs[r];
    put(&output, pack * WIDTH, results[r]);
  }
}
