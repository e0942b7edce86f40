// Applies an epilogue in place, after a library call that could not.

struct EpilogueParams {
  Output output;
  u32 packs;
};

template <int N>
DEVICE void epilogue(const EpilogueParams& p) {
  const u32 pack = thread_index();
  if (pack < p.packs) p.output.finish(pack * N, load<N>(p.output.values + pack * N));
}

PACKED_KERNELS(epilogue, EpilogueParams)
