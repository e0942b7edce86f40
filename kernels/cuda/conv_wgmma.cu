// A channels-last convolution in TF32, or with IS_GRADIENT its input gradient (dgrad), as an implicit GEMM on wgmma.
//
// As in wgrad_wgmma.cu, rows of pixels are laid end to end with their padding between them, so that one copy of the
// image serves all TAPS of a kernel row. That spares the traffic which holds the libraries back on few filters, and the
// whole epilogue is done here. A block takes FILTERS filters and PIECES pieces of 128 pixels. A stage takes 32 lines,
// which are pairs of a kernel row and a channel. The host defines these, and the STAGES in flight.

constexpr u32 PIECE_PIXELS = BLOCK / 2, PIXELS = PIECES * PIECE_PIXELS;

// The padding spreads a warp's reads over all banks.
constexpr u32 PATCH_ROWS = PIXELS + TAPS - 1, PATCH_PITCH = TILE_DEPTH + 4, PATCH_SIZE = PATCH_ROWS * PATCH_PITCH;
constexpr u32 TAP_SIZE = FILTERS * TILE_DEPTH, FILTER_SIZE = TAPS * TAP_SIZE;

static_assert(SHARED_BYTES >= SWIZZLE_BYTES + 4 * (2 * FILTER_SIZE + STAGES * PATCH_SIZE), "shared memory");

// For the gradient, "filters" are the convolution's channels, and the image's channels are its filters.
struct ConvParams {
  Output output;
  const float *image_values, *filter;
  // Its columns are the padded ones, and have one tap.
  Image image;
  // Of one group.
  u32 lines, filters, group_weights;
  // From one of the convolution's filters to the next.
  u32 filter_pitch;
  u32 padded_pixels, output_columns, output_pitch;
  Divisor filter_tiles;
};

// Copies a stage's lines of the image under the block's pixels. A thread keeps its pixels.
struct PatchLoader {
  static constexpr u32 BREADTH = TILE_DEPTH / 4, STEP = BLOCK / BREADTH, TURNS = (PATCH_ROWS + STEP - 1) / STEP;

  const ConvParams& p;
  const float* values;
  Coord pixels[TURNS];

  DEVICE PatchLoader(const ConvParams& p, u32 first_pixel)
      : p(p), values(p.image_values + blockIdx.y * p.image.channels.value) {
    UNROLLED(turn, TURNS) {
      Coord& pixel = pixels[turn] = p.image.pixel(first_pixel + threadIdx.x / BREADTH + turn * STEP, p.padded_pixels);
      if (pixel.x >= p.image.columns.size) pixel.y = OUTSIDE;
    }
  }

  DEVICE void start(float* patch, u32 first_line, u32 turn) const {
    const u32 row = threadIdx.x / BREADTH + turn * STEP, line = threadIdx.x % BREADTH * 4;
    if ((turn + 1) * STEP > PATCH_ROWS && row >= PATCH_ROWS) return;
    const Coord tap = p.image.tap(first_line + line, p.lines);
    const bool exists = pixels[turn].y + tap.y < p.image.rows.size;
    cp_async<false>(patch + row * PATCH_PITCH + line, values + (exists ? pixels[turn].offset + tap.offset : 0),
                      exists);
  }
};

// Of each 16 filters, a thread's sums are for rows 2 i, 2 i + 1, 2 i + 8 and 2 i + 9.
// This gives it filters 4 i to 4 i + 3.
DEVICE u32 row_of_filter(u32 filter) { return filter / 16 * 16 + filter / 2 % 2 * 8 + filter / 4 % 4 * 2 + filter % 2; }

// Brings a stage's weights through registers, where they are rounded, and for the gradient transposed.
struct FilterLoader {
  // A unit is four lines of one tap: of one filter, or for the gradient of four.
  static constexpr u32 UNIT_FILTERS = IS_GRADIENT ? 4 : 1, TAP_UNITS = 8 * FILTERS / UNIT_FILTERS;
  static constexpr u32 TURNS = (TAPS * TAP_UNITS + BLOCK - 1) / BLOCK;

  const ConvParams& p;
  const u32 first_filter, quad = IS_GRADIENT ? threadIdx.x / 4 % 8 : threadIdx.x % 8;
  Loading<4> packs[TURNS][UNIT_FILTERS];

  DEVICE FilterLoader(const ConvParams& p, u32 first_filter) : p(p), first_filter(first_filter) {}

  // Calls `visit` with the turn, the tap and the first filter of each of the thread's units.
  template <typename Visit>
  DEVICE void for_each_unit(Visit visit) {
    UNROLLED(turn, TURNS) {
      const u32 unit = turn * BLOCK + threadIdx.x, within = unit % TAP_UNITS;
      if ((turn + 1) * BLOCK > TAPS * TAP_UNITS && unit >= TAPS * TAP_UNITS) continue;
      visit(turn, unit / TAP_UNITS, IS_GRADIENT ? within / 32 * 16 + within % 4 * 4 : within / 8);
    }
  }

  DEVICE void start(u32 first_line) {
    u32 kernel_row = first_line + quad * 4;
    const bool has_lines = kernel_row < p.lines;
    const u32 channel = p.image.channels.pop(kernel_row);
    const float* weights = p.filter + blockIdx.y * p.group_weights;
    for_each_unit([&](u32 turn, u32 tap, u32 own) {
      const u32 filter = first_filter + own;
      const u32 offset = IS_GRADIENT
                             ? channel * p.filter_pitch + (kernel_row * TAPS + TAPS - 1 - tap) * p.filters + filter
                             : filter * p.filter_pitch + (kernel_row * TAPS + tap) * p.image.channels.value + channel;
      UNROLLED(member, UNIT_FILTERS) {
        packs[turn][member] = {};
        if (has_lines && filter < p.filters) packs[turn][member].start(weights + (offset + member * p.filter_pitch));
      }
    });
  }

  DEVICE void finish(float* tiles) {
    for_each_unit([&](u32 turn, u32 tap, u32 own) {
      UNROLLED(member, UNIT_FILTERS) {
        const auto weight = [&](u32 line) {
          return IS_GRADIENT ? packs[turn][line % UNIT_FILTERS].words[member] : packs[turn][0].words[line];
        };
        store_in_tile(tiles + tap * TAP_SIZE, row_of_filter(own + member), quad, weight);
      }
    });
    fence_async_proxy();
  }
};

DEVICE void write_results(const ConvParams& p, u32 first_pixel, u32 first_filter,
                          const float (&sums)[PIECES][FILTERS / 2]) {
  constexpr u32 PACKS = FILTERS / 16;
  const u32 lane = threadIdx.x % WARP, filter = first_filter + lane % 4 * 4, channel = blockIdx.y * p.filters + filter;
  const auto exists = [&](u32 pack) { return filter + pack * 16 < p.filters; };
  UNROLLED(piece, PIECES) UNROLLED(half, 2) {
    const u32 pixel = first_pixel + piece * PIECE_PIXELS + threadIdx.x / WARP * 16 + half * 8 + lane / 4;
    u32 row = pixel;
    const u32 column = p.image.columns.pixels.pop(row),
              index = (row * p.output_columns + column) * p.output_pitch + channel;
    if (pixel >= p.padded_pixels || column >= p.output_columns) continue;
    SideInputs<4> side_inputs[PACKS];
    Loading<4> biases[PACKS];
    UNROLLED(pack, PACKS) if (exists(pack)) {
      side_inputs[pack] = p.output.fetch<4>(index + pack * 16);
      if (p.output.bias) biases[pack].start(p.output.bias + channel + pack * 16);
    }
    UNROLLED(pack, PACKS) if (exists(pack)) {
      const float* own = sums[piece] + pack * 8 + half * 2;
      p.output.complete(index + pack * 16, Pack<4>{{own[0], own[1], own[4], own[5]}} + biases[pack].get<float>(),
                        side_inputs[pack]);
    }
  }
}

EAGER_KERNEL(conv_wgmma, ConvParams, BLOCK, 1) {
  float* const tiles = shared_tiles();
  float* const patches = tiles + 2 * FILTER_SIZE;
  u32 pixel_tile = blockIdx.x;
  const u32 first_filter = p.filter_tiles.pop(pixel_tile) * FILTERS, first_pixel = pixel_tile * PIXELS;
  const PatchLoader patch(p, first_pixel);
  FilterLoader filter(p, first_filter);

  await_earlier_kernels();
  filter.start(0);
  UNROLLED(stage, STAGES - 1) {
    UNROLLED(turn, PatchLoader::TURNS) patch.start(patches + stage * PATCH_SIZE, stage * TILE_DEPTH, turn);
    cp_async_commit();
  }
  filter.finish(tiles);
  filter.start(TILE_DEPTH);

  // One group of instructions is prepared while another runs.
  constexpr u32 GROUP = 4, GROUP_SLICES = GROUP / PIECES, ROUNDS = TAPS * SLICES / GROUP_SLICES;
  const u32 lane = threadIdx.x % WARP, own = (threadIdx.x / WARP * 16 + lane % 16) * PATCH_PITCH + lane / 16 * 4;
  float sums[PIECES][FILTERS / 2] = {};
  u32 operands[2][GROUP][4];
  fence_accumulators(sums);
  u32 slot = 0, tile = 0;
#pragma unroll 1
  for (u32 line = 0; line < p.lines; line += TILE_DEPTH) {
    cp_async_wait<STAGES - 2>();
    UNROLLED(round, ROUNDS) {
      const u32 tap = round * GROUP_SLICES / SLICES;
      const auto slice = [&](u32 index) { return round * GROUP_SLICES % SLICES + index / PIECES; };
      const float* from = patches + slot * PATCH_SIZE + own + tap * PATCH_PITCH;
      auto& pixels = operands[round % 2];
      wgmma_wait<1>();
      UNROLLED(index, GROUP)
        ldmatrix<false>(from + index % PIECES * PIECE_PIXELS * PATCH_PITCH + slice(index) * SLICE, pixels[index]);
      wgmma_issue(pixels, [&](u32 index) {
        multiply_async(sums[index % PIECES], pixels[index],
                       descriptor(tiles + tile * FILTER_SIZE + tap * TAP_SIZE, slice(index)));
      });
      // The loads for later stages go between the groups, which run meanwhile.
      if (round == (ROUNDS > 3)) filter.finish(tiles + (tile ^ 1) * FILTER_SIZE);
      if (round == (ROUNDS > 3) + 1) filter.start(line + 2 * TILE_DEPTH);
      UNROLLED(turn, PatchLoader::TURNS) if (min(3 + turn * 2 / PatchLoader::TURNS, ROUNDS - 1) == round) {
        patch.start(patches + (slot == 0 ? STAGES - 1 : slot - 1) * PATCH_SIZE, line + (STAGES - 1) * TILE_DEPTH, turn);
      }
    }
    cp_async_commit();
    slot = slot + 1 == STAGES ? 0 : slot + 1, tile ^= 1;
    wgmma_wait<0>();
  }
  fence_accumulators(sums);
  cp_async_wait<0>();
  write_results(p, first_pixel, first_filter, sums);
}
