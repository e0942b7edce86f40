// The tensor cores of compute capability 8.0 and later, on TF32 or halves, and the shared tiles that feed them.

// The elements in 16 bytes, which is what one thread copies, and half the depth of one instruction.
constexpr u32 PACK = 16 / sizeof(First);
constexpr bool IS_TF32 = sizeof(First) == 4;

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy a pack, or to fill it with zeros.
template <bool THROUGH_L1>
DEVICE void cp_async(First* to, const First* from, bool exists) {
  const u32 address = shared_address(to), bytes = exists ? 16 : 0;
  if (THROUGH_L1) asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes));
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes));
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of each thread's committed groups of copies are in flight.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncthreads();
}

// Tensor cores cut off the low 13 bits, which would shrink every product.
DEVICE u32 rounded_to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
#else
  // Half of the last bit that stays. Unlike an integer addition, this keeps NaN.
  return __float_as_uint(fmaf(__uint_as_float(bits & 0xff800000), 1.0f / 2048, __uint_as_float(bits)));
#endif
}

// Reads a thread's fragments of four matrices of eight packs. Each lane gives the address of one pack.
template <bool TRANSPOSED>
DEVICE void ldmatrix(const First* pack, u32 (&shares)[4]) {
#define READ(suffix)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(shares[0]), "=r"(shares[1]), "=r"(shares[2]), "=r"(shares[3])     \
               : "r"(shared_address(pack)))
  if constexpr (TRANSPOSED) READ(".trans");
  else READ("");
#undef READ
}

// A warp's share of 32 lines of an operand, two packs deep: by half of that depth, then by group of eight lines.
struct Fragments {
  u32 at[2][4];
};

// LINES rows or columns of an operand, DEPTH deep. With ALONG_DEPTH a line's elements are neighbours in memory.
template <u32 LINES, u32 DEPTH, bool ALONG_DEPTH>
struct Tile {
  static constexpr u32 OUTER = ALONG_DEPTH ? LINES : DEPTH, INNER = ALONG_DEPTH ? DEPTH : LINES;
  // The padding spreads a warp's reads over all banks.
  static constexpr u32 PITCH = INNER + (ALONG_DEPTH ? PACK : 8), SIZE = OUTER * PITCH;
  // No instruction transposes 32-bit elements, so there a thread reads four neighbouring lines instead.
  static constexpr bool IS_INTERLEAVED = IS_TF32 && !ALONG_DEPTH;

  // Which of the warp's lines is this member of a group of eight.
  static DEVICE u32 line(u32 group, u32 member) {
    return IS_INTERLEAVED ? group / 4 * 32 + member * 4 + group % 4 : group * 8 + member;
  }

  template <bool IS_LEFT>
  static DEVICE Fragments read(const First* tile, u32 first_line, u32 depth) {
    const u32 lane = threadIdx.x % WARP;
    Fragments result;
    UNROLLED(round, 2) {
      if constexpr (IS_INTERLEAVED) {
        const First* from = tile + (depth + round * PACK + lane % 4) * PITCH + first_line + lane / 4 * 4;
        const Pack<4, u32> lines = load<4>(reinterpret_cast<const u32*>(from));
        UNROLLED(group, 4) result.at[round][group] = lines.at[group];
      } else {
        // The four matrices arrive in the order in which the instruction wants its registers.
        const auto half_of = [](u32 matrix) { return IS_LEFT ? matrix / 2 : matrix % 2; };
        const auto group_of = [&](u32 matrix) { return 2 * round + (IS_LEFT ? matrix % 2 : matrix / 2); };
        const u32 line = first_line + group_of(lane / 8) * 8, deep = depth + half_of(lane / 8) * PACK;
        u32 m[4];
        ldmatrix<!ALONG_DEPTH>(
            tile + (ALONG_DEPTH ? (line + lane % 8) * PITCH + deep : (deep + lane % 8) * PITCH + line), m);
        UNROLLED(matrix, 4) result.at[half_of(matrix)][group_of(matrix)] = m[matrix];
      }
    }
    if (IS_TF32) UNROLLED(half, 2) UNROLLED(group, 4) result.at[half][group] = rounded_to_tf32(result.at[half][group]);
    return result;
  }
};

// A warp's share of 32 x 32 sums: by group of rows and group of columns, two neighbouring members of the latter.
// A thread has member `lane / 4` of the rows, and the columns from member `lane % 4 * 2`.
struct Accumulators {
  float at[4][4][2] = {};

  DEVICE void add_product(const Fragments& left, const Fragments& right) {
    UNROLLED(pair, 2) UNROLLED(column, 4) {
      float(&upper)[2] = at[2 * pair][column], (&lower)[2] = at[2 * pair + 1][column];
#define MULTIPLY(shape_and_types)                                                                                \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                                           \
      : "r"(left.at[0][2 * pair]), "r"(left.at[0][2 * pair + 1]), "r"(left.at[1][2 * pair]),                     \
        "r"(left.at[1][2 * pair + 1]), "r"(right.at[0][column]), "r"(right.at[1][column]))
      if constexpr (IS_TF32) MULTIPLY("m16n8k8.row.col.f32.tf32.tf32");
      else if constexpr (IS_FP16) MULTIPLY("m16n8k16.row.col.f32.f16.f16");
      else MULTIPLY("m16n8k16.row.col.f32.bf16.bf16");
#undef MULTIPLY
    }
  }
};
