// A formula for each element. An output may be one of the inputs.

struct MapParams {
  void* outputs[RESULTS];
  RangeCheck check;
  Formula formula;
  Loops loops;

  template <int N>
  DEVICE void write(u32 offset, const Results<N>& results) const {
    UNROLLED(result, RESULTS) {
      if (HALF_RESULTS >> result & 1) check.of<half>(results.of[result]);
      if (HALF_RESULTS >> result & 1) store(static_cast<half*>(outputs[result]) + offset, results.of[result]);
      else store(static_cast<float*>(outputs[result]) + offset, results.of[result]);
    }
  }
};

template <int N>
DEVICE void map(const MapParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.loops.turns) return;
  const Offsets offsets = p.loops.advance(Offsets{}, pack);
  p.write(offsets.of[OPERANDS - 1], p.formula.at<N>(offsets));
}

PACKED_KERNELS(map, MapParams)

// A thread takes one pack from each of a few neighbouring spans. A span is whole rows, and the size of the outer loop.
BOUNDED_KERNEL(map_columns, MapParams, BLOCK, 2) {
  if constexpr (COLUMN_BATCH > 0) {
    const Divisor &breadth = p.loops.sizes[0], &span = p.loops.sizes[1];
    u32 spans = thread_index();
    const u32 within = span.pop(spans), first = spans * COLUMN_BATCH * span.value + within;
    if (first >= p.loops.turns) return;
    u32 row = first;
    const Column column(p.formula, p.loops.strides[1], breadth.pop(row));
    const u32 step = breadth.divide(span.value);
    const auto exists = [&](u32 turn) { return first + turn * span.value < p.loops.turns; };
    Column::Pixel pixels[COLUMN_BATCH + 1];
    UNROLLED(turn, COLUMN_BATCH) pixels[turn] = column.start(exists(turn) ? row + turn * step : row);
    all_loads_started();
    UNROLLED(turn, COLUMN_BATCH)
      if (exists(turn)) p.write(column.offset(OPERANDS - 1, row + turn * step), column.results(pixels[turn]));
  }
}
