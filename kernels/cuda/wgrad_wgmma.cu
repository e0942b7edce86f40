// The filter gradient (wgrad) of a channels-last convolution in TF32, as an implicit GEMM on wgmma.
//
// The sum runs over pixels, and wgmma takes TF32 from shared memory only K-major, with the sum's index innermost. So
// the image goes through registers, where any order will do, and the output's gradient is transposed on its way in.
//
// Rows of pixels are laid end to end with their padding between them. A horizontal tap is then just a shift, and one
// copy of the image serves all TAPS of a kernel row. A block takes FILTERS filters, and LINES pairs of a kernel row and
// a channel; each thread has sums for PIECES pieces of those, which are either the taps or further lines. The host
// defines these four, and the STAGES in flight.

// The pixels of one stage.
constexpr u32 PIXELS = TILE_DEPTH;

// The padding spreads a warp's reads over all banks.
constexpr u32 PATCH_ROWS = PIXELS + TAPS - 1, PATCH_PITCH = LINES + 4, PATCH_SIZE = PATCH_ROWS * PATCH_PITCH;

// A gradient's tile is read for one stage after the next has begun.
constexpr u32 GRADIENT_SIZE = FILTERS * PIXELS, GRADIENT_STAGES = 3;

static_assert(SHARED_BYTES >= SWIZZLE_BYTES + 4 * (GRADIENT_STAGES * GRADIENT_SIZE + STAGES * PATCH_SIZE),
              "shared memory");

struct WgradParams {
  // The result, or the partial sums for `split_k_reduce`.
  float* sums;
  const float *image_values, *gradient;
  // Its columns are the padded ones, and have one tap.
  Image image;
  // Of one group.
  u32 lines, filters;
  // Padded pixels: all, and those of one split.
  u32 pixels, split_pixels;
  u32 gradient_columns, gradient_pitch, output_count;
  Divisor line_tiles, groups;
};

// Copies the image under a stage's pixels. A thread keeps its pack of lines.
struct PatchLoader {
  static constexpr u32 BREADTH = LINES / 4, STEP = BLOCK / BREADTH, TURNS = (PATCH_ROWS + STEP - 1) / STEP;

  const WgradParams& p;
  const float* values;
  const Coord tap;

  DEVICE PatchLoader(const WgradParams& p, u32 group, u32 first_line)
      : p(p), values(p.image_values + group * p.image.channels.value),
        tap(p.image.tap(first_line + threadIdx.x % BREADTH * 4, p.lines)) {}

  DEVICE void start(float* patch, u32 first_pixel, u32 end, u32 turn) const {
    const u32 row = threadIdx.x / BREADTH + turn * STEP;
    if ((turn + 1) * STEP > PATCH_ROWS && row >= PATCH_ROWS) return;
    const Coord pixel = p.image.pixel(first_pixel + row, end);
    const bool exists = pixel.y + tap.y < p.image.rows.size && pixel.x < p.image.columns.size;
    cp_async<false>(patch + row * PATCH_PITCH + threadIdx.x % BREADTH * 4,
                      values + (exists ? pixel.offset + tap.offset : 0), exists);
  }
};

// Within each 32 filters, row 8 j + i of the gradient's tile is filter 4 i + j. Its stores then have no bank conflicts.
DEVICE u32 filter_of_row(u32 row) { return row / 32 * 32 + row % 8 * 4 + row / 8 % 4; }

// Transposes the gradient through registers. A thread takes four filters of the even or the odd pixels of a slice.
struct GradientLoader {
  const WgradParams& p;
  const u32 pack = threadIdx.x % 8, quad = threadIdx.x / 8 % 8, first_row = threadIdx.x / 64 * 32;
  const float* values;
  bool has_filters;
  Loading<4> pixels[4];

  DEVICE GradientLoader(const WgradParams& p, u32 group, u32 first_filter) : p(p) {
    const u32 filter = first_filter + first_row + pack * 4;
    values = p.gradient + group * p.filters + filter, has_filters = first_row < FILTERS && filter < p.filters;
  }

  // Calls `visit` with the address of one of the thread's pixels, unless that is padding.
  template <typename Visit>
  DEVICE void locate(u32 first_pixel, u32 member, u32 end, Visit visit) const {
    const u32 pixel = first_pixel + quad / 2 * SLICE + quad % 2 + 2 * member;
    u32 row = pixel;
    const u32 column = p.image.columns.pixels.pop(row);
    if (has_filters && pixel < end && column < p.gradient_columns)
      visit(values + (row * p.gradient_columns + column) * p.gradient_pitch);
  }

  // Registers hold only one stage, too few to hide the memory's latency. So later stages are prefetched into L2.
  DEVICE void start(u32 first_pixel, u32 end) {
    UNROLLED(member, 4) {
      pixels[member] = {};
      locate(first_pixel, member, end, [&](const float* address) { pixels[member].start(address); });
    }
    locate(first_pixel + 2 * PIXELS, pack / 2, end, [](const float* address) { prefetch(address); });
  }

  DEVICE void finish(float* tile) const {
    if (first_row >= FILTERS) return;
    UNROLLED(filter, 4)
      store_in_tile(tile, first_row + filter * 8 + pack, quad,
                    [&](u32 member) { return pixels[member].words[filter]; });
    fence_async_proxy();
  }
};

EAGER_KERNEL(wgrad_wgmma, WgradParams, BLOCK, 1) {
  float* const tiles = shared_tiles();
  float* const patches = tiles + GRADIENT_STAGES * GRADIENT_SIZE;
  u32 filter_tile = blockIdx.x, split = blockIdx.y;
  const u32 first_line = p.line_tiles.pop(filter_tile) * LINES, group = p.groups.pop(split),
            first_filter = filter_tile * FILTERS;
  const u32 begin = split * p.split_pixels, end = min(begin + p.split_pixels, p.pixels),
            patch_end = min(end + TAPS - 1, p.pixels);
  const PatchLoader patch(p, group, first_line);
  GradientLoader gradient(p, group, first_filter);

  await_earlier_kernels();
  gradient.start(begin, end);
  UNROLLED(stage, STAGES - 1) {
    UNROLLED(turn, PatchLoader::TURNS)
      patch.start(patches + stage * PATCH_SIZE, begin + stage * PIXELS, patch_end, turn);
    cp_async_commit();
  }
  gradient.finish(tiles);
  gradient.start(begin + PIXELS, end);

  // A thread has two neighbouring lines of each piece, and two neighbouring pixels of each slice.
  const u32 lane = threadIdx.x % WARP, own_line = threadIdx.x / WARP * 16 + lane / 4 * 2;
  constexpr u32 PIECE_LINES = TAPS > 1 ? 0 : BLOCK / 2, PIECE_STEP = TAPS > 1 ? PATCH_PITCH : PIECE_LINES;
  float sums[PIECES][FILTERS / 2] = {};
  // With registers to spare, one group is prepared while another runs. Otherwise the other warpgroup fills the gap.
  constexpr u32 GROUPS = PIECES * FILTERS / 2 > 160 ? 1 : 2;
  u32 operands[GROUPS][PIECES][4];
  fence_accumulators(sums);
  u32 slot = 0, tile = 0;
#pragma unroll 1
  for (u32 pixel = begin; pixel < end; pixel += PIXELS) {
    cp_async_wait<STAGES - 2>();
    const u32 free_slot = slot == 0 ? STAGES - 1 : slot - 1, next_tile = tile + 1 == GRADIENT_STAGES ? 0 : tile + 1;
    UNROLLED(slice, SLICES) {
      const float* own = patches + slot * PATCH_SIZE + (slice * SLICE + lane % 4 * 2) * PATCH_PITCH + own_line;
      Pack<2, u32> pairs[PIECES][2];
      UNROLLED(piece, PIECES)
        UNROLLED(odd, 2)
          pairs[piece][odd] = load<2>(reinterpret_cast<const u32*>(own + piece * PIECE_STEP + odd * PATCH_PITCH));
      wgmma_wait<GROUPS - 1>();
      auto& lines = operands[slice % GROUPS];
      UNROLLED(piece, PIECES) UNROLLED(i, 4) lines[piece][i] = pairs[piece][i / 2].at[i % 2];
      wgmma_issue(lines, [&](u32 piece) {
        multiply_async(sums[piece], lines[piece], descriptor(tiles + tile * GRADIENT_SIZE, slice));
      });
      // The loads for later stages go between the instructions, which run meanwhile.
      if (slice == 0) {
        gradient.finish(tiles + next_tile * GRADIENT_SIZE);
        gradient.start(pixel + 2 * PIXELS, end);
      }
      UNROLLED(turn, PatchLoader::TURNS) if (1 + turn * 2 / PatchLoader::TURNS == slice) {
        patch.start(patches + free_slot * PATCH_SIZE, pixel + (STAGES - 1) * PIXELS, patch_end, turn);
      }
    }
    cp_async_commit();
    slot = slot + 1 == STAGES ? 0 : slot + 1, tile = next_tile;
  }
  wgmma_wait<0>();
  fence_accumulators(sums);
  cp_async_wait<0>();

  const u32 channels = p.image.channels.value, filter_size = p.lines * TAPS;
  UNROLLED(piece, PIECES) {
    u32 kernel_row = first_line + piece * PIECE_LINES + own_line;
    if (kernel_row >= p.lines) continue;
    const u32 channel = p.image.channels.pop(kernel_row), tap = kernel_row * TAPS + (TAPS > 1 ? piece : 0);
    float* const results =
        p.sums + (split * p.output_count + group * p.filters * filter_size + tap * channels + channel);
    UNROLLED(eight, FILTERS / 8) UNROLLED(odd, 2) {
      const u32 filter = first_filter + filter_of_row(eight * 8) + filter_of_row(lane % 4 * 2 + odd);
      if (filter < p.filters)
        store(results + filter * filter_size,
              Pack<2>{{sums[piece][4 * eight + odd], sums[piece][4 * eight + 2 + odd]}});
    }
  }
}
