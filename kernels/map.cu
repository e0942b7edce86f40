// A formula for each element. An output may be one of the inputs.

struct MapParams {
  void* outputs[RESULTS];
  Formula formula;
  Loops loops;
};

template <int N>
DEVICE void map(const MapParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.loops.turns) return;
  const Results<N> results = p.formula.at<N>(p.loops.advance(Offsets{}, pack));
#pragma unroll
  for (int result = 0; result < RESULTS; ++result) {
    if (BF16_RESULTS >> result & 1) store(static_cast<bf16*>(p.outputs[result]) + pack * N, results.of[result]);
    else store(static_cast<float*>(p.outputs[result]) + pack * N, results.of[result]);
  }
}

PACKED_KERNELS(map, MapParams)
