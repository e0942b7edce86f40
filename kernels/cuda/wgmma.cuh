// The wgmma instructions of compute capability 9.0, on TF32. A warpgroup multiplies 64 rows from its registers by a
// tile of FILTERS rows in shared memory, asynchronously. The host defines `multiply_async` for that many.

// The depth of a tile, and of one instruction.
constexpr u32 TILE_DEPTH = 32, SLICE = 8, SLICES = TILE_DEPTH / SLICE;

// A tile's rows have 128 bytes, and their packs are swizzled within each eight rows.
constexpr u32 SWIZZLE_BYTES = 1024;

// The block's shared memory, from where a tile may begin.
DEVICE float* shared_tiles() {
  extern __shared__ Pack<4> memory[];
  return memory[0].at + (0u - shared_address(memory)) % SWIZZLE_BYTES / 4;
}

// Stores `bits(0)` to `bits(3)`, rounded to TF32, as one swizzled pack of a row.
template <typename Bits>
DEVICE void store_in_tile(float* tile, u32 row, u32 pack, Bits bits) {
  const auto at = [&](u32 index) { return rounded_to_tf32(bits(index)); };
  const u32 address = shared_address(tile + row * TILE_DEPTH + (pack ^ row % 8) * 4);
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(at(0)), "r"(at(1)), "r"(at(2)),
               "r"(at(3)));
}

// Goes between a thread's stores and the barrier after them. It waits for the thread's loads too, so start none before.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The matrix descriptor of a slice of a tile: its address, the stride between groups of eight rows, and the swizzle.
DEVICE u64 descriptor(const float* tile, u32 slice) {
  return (shared_address(tile + slice * SLICE) & 0x3ffff) >> 4 | 1 << 16 | u64(SWIZZLE_BYTES >> 4) << 32 | 1ull << 62;
}

// Waits until at most PENDING of the warpgroup's committed groups are in flight.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums past this point, since it does not know that wgmma is async.
template <int PIECES>
DEVICE void fence_accumulators(float (&sums)[PIECES][FILTERS / 2]) {
  UNROLLED(piece, PIECES) UNROLLED(i, FILTERS / 2) asm volatile("" : "+f"(sums[piece][i])::"memory");
}

// Rounds a thread's fragments of some rows, which no instruction in flight may be using, and calls `multiply` with the
// index of each. The instructions start as one group, since the fence before a group takes as long as a small wgmma.
template <int COUNT, typename Multiply>
DEVICE void wgmma_issue(u32 (&rows)[COUNT][4], Multiply multiply) {
  UNROLLED(index, COUNT) UNROLLED(i, 4) {
    rows[index][i] = rounded_to_tf32(rows[index][i]);
    asm volatile("" : "+r"(rows[index][i])::"memory");
  }
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLLED(index, COUNT) multiply(index);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
