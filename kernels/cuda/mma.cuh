// wgmma: a warpgroup multiplies 64 rows in its registers by a tile of COLUMNS columns in shared memory, asynchronously.
// The host defines `multiply_async` for so many columns, and the PIECES of rows that each warpgroup has.

// The depth of one instruction.
constexpr u32 SLICE = 2 * PACK;

// Waits until at most PENDING of the warpgroup's groups of instructions are in flight.
template <int PENDING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums past this point, since it does not know that wgmma is async.
DEVICE void fence_accumulators(float (&sums)[PIECES][COLUMNS / 2]) {
  UNROLLED(piece, PIECES) UNROLLED(i, COLUMNS / 2) asm volatile("" : "+f"(sums[piece][i])::"memory");
}

// The matrix descriptor of a tile in shared memory. `leading` and `stride` are its two byte offsets.
DEVICE u64 descriptor(u32 offset, u32 leading, u32 stride, bool is_swizzled) {
  const u32 low = (shared_address(shared_memory) + offset & 0x3ffff) >> 4 | leading >> 4 << 16;
  return low | u64(stride >> 4) << 32 | u64(is_swizzled) << 62;
}

// One group of instructions: each piece's rows times so many slices, which are `step` bytes apart in the tile. No
// instruction in flight may be using those registers. The fence before a group takes as long as a small wgmma.
// Put no branch between loading the rows and this, or ptxas serialises all wgmma instructions (its warning C7513).
template <int SLICES>
DEVICE void multiply(float (&sums)[PIECES][COLUMNS / 2], u32 (&rows)[SLICES][PIECES][4], u64 tile, u32 step) {
  UNROLLED(slice, SLICES)
    UNROLLED(piece, PIECES)
      UNROLLED(i, 4) asm volatile("" : "+r"(rows[slice][piece][i])::"memory");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLLED(slice, SLICES)
    UNROLLED(piece, PIECES) multiply_async(sums[piece], rows[slice][piece], tile + slice * step / 16);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
