// Counter-based uniform numbers, bit for bit those of `uniform_at` in rust/engine/src/random.rs.

struct RandomParams {
  float* output;
  const u64* key;
  u32 count, stream;
};

KERNEL(uniform, RandomParams) {
  const u32 index = thread_index();
  if (index >= p.count) return;
  u64 bits = *p.key + (u64(p.stream) << 32 | index) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  p.output[index] = float(u32((bits ^ bits >> 31) >> 40)) / float(1 << 24);
}
