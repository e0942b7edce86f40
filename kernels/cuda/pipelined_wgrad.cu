// The filter gradient (wgrad) of a channels-last convolution, as a warp-specialised implicit GEMM with split-K.
//
// The sum runs over pixels, a box of them at a time. The patch of the image under the box, with its halo, goes through
// registers: each consumer warp has PIECES units, which are 16 channels of one tap. The output's gradient is the tile
// of COLUMNS filters. Tensor cores read TF32 only along the depth, so producer warps transpose that in place.
//
// The host defines the SLICES in a group of instructions, and whether the convolution IS_POINTWISE. Then
// it may have a `Prologue`, which the consumers apply.

constexpr bool HAS_PROLOGUE = Prologue::RESULTS > 0;
constexpr u32 UNITS = CONSUMER_WARPS * PIECES, CHUNK_UNITS = ROW_ELEMENTS / 16, TRANSPOSERS = PRODUCERS * 4 - 1;
constexpr u32 MAX_PHASES = 4, MAX_TAPS = 25, MAX_BOX_PIXELS = 256;

// In TF32 the gradient's tile is one slice after another. Halves come in blocks of filters that fill a row.
constexpr u32 SLICE_BYTES = SLICE * COLUMNS * 4, FILTER_BLOCKS = (COLUMNS + ROW_ELEMENTS - 1) / ROW_ELEMENTS;

struct Tap {
  // With a stride, the taps read different phases of the image: its even or its odd rows and columns.
  u32 phase;
  // In rows of that phase's patch.
  u32 distance;
};

struct WgradParams {
  TensorMap image, gradient;
  // The result, or the partial sums for `split_k_reduce`.
  float* sums;
  FormulaOperands prologue;
  // A slot has the gradient's tile, and from `patches` on those of each chunk of channels and each phase.
  Ring ring;
  u32 patches, patch_bytes, patch_rows, phase_count, stride;
  // Where each phase's patch starts, from the box's corner. These wrap below zero.
  u32 lefts[MAX_PHASES], tops[MAX_PHASES];
  Tap taps_at[MAX_TAPS];
  // For each eight pixels of a box, the row of the first in a patch.
  u32 rows[MAX_BOX_PIXELS / 8];
  u32 box_width, box_height, box_images, box_pixels, boxes, split_boxes;
  Divisor boxes_across, boxes_down;
  u32 output_count;
  // Of one group; and the channels of all.
  u32 units, group_filters, group_channels, channels;
  Divisor taps, unit_tiles, column_tiles;
  // Of one of the convolution's own groups, several of which may be taken as one.
  Divisor true_channels, true_filters;
};

// What a block sums.
struct Share {
  u32 first_unit, first_chunk, end_chunk, first_column, group, begin, end;

  DEVICE Share(const WgradParams& p) : group(blockIdx.x) {
    first_unit = p.unit_tiles.pop(group) * UNITS, first_column = p.column_tiles.pop(group) * COLUMNS;
    first_chunk = p.taps.divide(first_unit) / CHUNK_UNITS;
    end_chunk = p.taps.divide(min(first_unit + UNITS, p.units) - 1) / CHUNK_UNITS + 1;
    begin = blockIdx.y * p.split_boxes, end = min(begin + p.split_boxes, p.boxes);
  }

  DEVICE u32 filter(const WgradParams& p, u32 column) const { return group * p.group_filters + first_column + column; }
};

// In TF32, row 8 j + i of each 32 is filter 4 i + j. The transposition then has no bank conflicts.
DEVICE u32 column_of_row(u32 row) { return IS_TF32 ? row / 32 * 32 + row % 8 * 4 + row / 8 % 4 : row; }

DEVICE void load_boxes(const WgradParams& p, const Share& share) {
  const u32 gradient_bytes = p.box_pixels * (IS_TF32 ? COLUMNS * 4 : FILTER_BLOCKS * ROW_BYTES);
  const u32 bytes = gradient_bytes + (share.end_chunk - share.first_chunk) * p.phase_count * p.patch_rows * ROW_BYTES;
  RingCursor cursor{p.ring};
#pragma unroll 1
  for (u32 box = share.begin; box < share.end; ++box, cursor.advance()) {
    u32 image = box;
    const u32 x = p.boxes_across.pop(image) * p.box_width, y = p.boxes_down.pop(image) * p.box_height;
    image *= p.box_images;
    cursor.await_empty();
    cursor.loaded().expect(bytes);
    UNROLLED(block, IS_TF32 ? 1 : FILTER_BLOCKS) {
      const u32 tile = cursor.offset() + block * p.box_pixels * ROW_BYTES;
      p.gradient.copy(tile, cursor.loaded(), share.filter(p, block * ROW_ELEMENTS), x, y, image);
    }
    u32 patch = cursor.offset() + p.patches;
#pragma unroll 1
    for (u32 chunk = share.first_chunk; chunk < share.end_chunk; ++chunk) {
      const u32 channel = share.group * p.group_channels + chunk * ROW_ELEMENTS;
#pragma unroll 1
      for (u32 phase = 0; phase < (IS_POINTWISE ? 1 : p.phase_count); ++phase, patch += p.patch_bytes)
        p.image.copy(patch, cursor.loaded(), channel, x * p.stride + p.lefts[phase], y * p.stride + p.tops[phase],
                     image);
    }
  }
}

// A warp takes a few slices at a time, and a thread four filters of a slice's even or odd pixels. Those become one pack
// along the depth in each of four core matrices.
DEVICE void transpose(const WgradParams& p, const Share& share, u32 warp) {
  constexpr u32 ITEMS = COLUMNS / 2, AT_ONCE = ITEMS < 2 * WARP ? 2 * WARP / ITEMS : 1;
  constexpr u32 TURNS = (AT_ONCE * ITEMS + WARP - 1) / WARP;
  const u32 count = p.box_pixels / SLICE;
  RingCursor cursor{p.ring};
#pragma unroll 1
  for (u32 box = share.begin; box < share.end; ++box, cursor.advance()) {
    cursor.await_full<false>();
#pragma unroll 1
    for (u32 first = warp * AT_ONCE; first < count; first += TRANSPOSERS * AT_ONCE) {
      const auto for_each_item = [&](auto visit) {
        UNROLLED(turn, TURNS) {
          const u32 item = turn * WARP + lane_index(), slice = first + item / ITEMS;
          if (item < AT_ONCE * ITEMS && slice < count)
            visit(turn, shared_at<u32>(cursor.offset() + slice * SLICE_BYTES), item % ITEMS / (ITEMS / 2),
                  item % (ITEMS / 2));
        }
      };
      Pack<4, u32> pixels[TURNS][4];
      for_each_item([&](u32 turn, const u32* slice, u32 odd, u32 pack) {
        UNROLLED(member, 4) pixels[turn][member] = load<4>(slice + (2 * member + odd) * COLUMNS + pack * 4);
      });
      __syncwarp();
      for_each_item([&](u32 turn, u32* slice, u32 odd, u32 pack) {
        UNROLLED(filter, 4) {
          Pack<4, u32> along_depth;
          UNROLLED(member, 4) along_depth.at[member] = pixels[turn][member].at[filter];
          store(slice + ((pack / 8 * 4 + filter) * 2 + odd) * 32 + pack % 8 * 4, along_depth);
        }
      });
    }
    fence_async_proxy();
    cursor.transformed().arrive();
  }
}

// One of a warp's units. Those beyond the last repeat it.
struct Unit {
  u32 sixteen, tap;
  bool exists;

  DEVICE Unit(const WgradParams& p, const Share& share, u32 warp, u32 piece) {
    const u32 index = share.first_unit + piece * CONSUMER_WARPS + warp;
    exists = index < p.units, sixteen = min(index, p.units - 1), tap = p.taps.pop(sixteen);
  }
};

DEVICE void write_sums(const WgradParams& p, const Share& share, const Unit& unit, const float (&sums)[COLUMNS / 2]) {
  const u32 lane = lane_index(), width = p.true_channels.value, filter_size = p.taps.value * width;
  // In TF32 a thread's two rows are neighbours.
  UNROLLED(half, IS_TF32 ? 1 : 2) {
    const u32 own = unit.sixteen * 16 + (IS_TF32 ? lane / 4 * 2 : lane / 4 + half * 8);
    u32 group = share.group * p.group_channels + own;
    if (!unit.exists || own >= p.group_channels || group >= p.channels) continue;
    const u32 channel = p.true_channels.pop(group);
    float* const results = p.sums + (blockIdx.y * p.output_count + unit.tap * width + channel);
    // The thread's columns within the filters of that group.
    const u32 first = group * p.true_filters.value - share.filter(p, 0) - column_of_row(lane % 4 * 2);
    float* const own_results = results + (share.filter(p, 0) + column_of_row(lane % 4 * 2)) * filter_size;
    UNROLLED(eight, COLUMNS / 8) UNROLLED(odd, 2) {
      const u32 column = column_of_row(eight * 8) + column_of_row(odd);
      if (column - first >= p.true_filters.value) continue;
      const float* pair = sums + eight * 4 + odd;
      if constexpr (IS_TF32) store(own_results + column * filter_size, Pack<2>{{pair[0], pair[2]}});
      else own_results[column * filter_size] = pair[half * 2];
    }
  }
}

// How a thread reads its fragments of one unit. Its two channels are neighbours in TF32, and else eight apart.
struct UnitReader {
  // Of its first pixel in a slice: the row within the patch, times 16, and the offset without the swizzle.
  u32 row, offset;
  OnChannels<Prologue, 2> formula;

  DEVICE void initialise(const WgradParams& p, const Share& share, const Unit& unit) {
    const u32 lane = lane_index();
    const Tap tap = IS_POINTWISE ? Tap{} : p.taps_at[unit.tap];
    const u32 patch = (unit.sixteen / CHUNK_UNITS - share.first_chunk) * p.phase_count + tap.phase;
    const u32 pack = unit.sixteen % CHUNK_UNITS * 16 * sizeof(First) + (IS_TF32 ? lane / 4 * 8 : lane / 8 % 2 * 16);
    row = (tap.distance + (IS_TF32 ? lane % 4 * 2 : lane % 8)) * 16;
    offset = p.patches + patch * p.patch_bytes + row * (ROW_BYTES / 16) + pack;
    UNROLLED(i, 2) {
      const u32 own = unit.sixteen * 16 + (IS_TF32 ? lane / 4 * 2 + i : lane / 4 + i * 8);
      formula.read_one(p.prologue, i, min(share.group * p.group_channels + own, p.channels - 1));
    }
  }

  // `first` is the row of the slice's eight pixels that the lane reads.
  DEVICE void read(const WgradParams& p, u32 slot, u32 first, u32 (&fragments)[4]) const {
    const auto at = [&](u32 odd) {
      const u32 swizzle = row + odd * 16 + (IS_POINTWISE ? 0 : first * 16) & 0x70;
      return slot + (first + odd) * ROW_BYTES + (offset ^ swizzle);
    };
    if constexpr (IS_TF32) {
      UNROLLED(odd, 2) {
        const Pack<2, u32> pair = load<2>(shared_at<u32>(at(odd)));
        fragments[2 * odd] = pair.at[0], fragments[2 * odd + 1] = pair.at[1];
      }
    } else {
      ldmatrix<true>(shared_at<First>(at(0)), fragments);
    }
    if constexpr (HAS_PROLOGUE) UNROLLED(index, 4) {
      const auto result = [&](float value) {
        float results[Prologue::RESULTS + 1];
        formula.evaluate(p.prologue, index % 2, 0.0f, &value, results);
        return results[0];
      };
      u32& word = fragments[index];
      word = IS_TF32 ? rounded_to_tf32(__float_as_uint(result(__uint_as_float(word))))
                     : to_half_pair(result(from_half_bits(word, false)), result(from_half_bits(word, true)));
    }
  }
};

DEVICE void consume(const WgradParams& p, const Share& share, u32 warp) {
  UnitReader readers[PIECES];
  UNROLLED(piece, PIECES) readers[piece].initialise(p, share, Unit(p, share, warp, piece));
  float sums[PIECES][COLUMNS / 2] = {};
  // One group of instructions is prepared while the other runs.
  u32 rows[2][SLICES][PIECES][4];
  fence_accumulators(sums);
  RingCursor cursor{p.ring};
#pragma unroll 1
  for (u32 box = share.begin; box < share.end; ++box, cursor.advance()) {
    cursor.await_full<IS_TF32>();
    const u32 slot = cursor.offset();
    u64 columns =
        IS_TF32 ? descriptor(slot, 128, 256, false) : descriptor(slot, p.box_pixels * ROW_BYTES, 8 * ROW_BYTES, true);
#pragma unroll 1
    for (u32 pixel = 0; pixel < p.box_pixels; pixel += 2 * SLICES * SLICE) {
      UNROLLED(half, 2) {
        u32 firsts[SLICES];
        UNROLLED(slice, SLICES) {
          const u32 own = (half * SLICES + slice) * SLICE;
          const auto row_of = [&](u32 eight) {
            return IS_POINTWISE ? pixel + own + eight * 8 : p.rows[pixel / 8 + own / 8 + eight];
          };
          firsts[slice] = IS_TF32 || lane_index() < 16 ? row_of(0) : row_of(1);
        }
        await_products<1>();
        UNROLLED(slice, SLICES)
          UNROLLED(piece, PIECES) readers[piece].read(p, slot, firsts[slice], rows[half][slice][piece]);
        constexpr u32 STEP = IS_TF32 ? SLICE_BYTES : SLICE * ROW_BYTES;
        multiply(sums, rows[half], columns, STEP);
        columns += SLICES * STEP / 16;
      }
      if (pixel == 0 && box != share.begin) cursor.release_previous();
    }
  }
  await_products<0>();
  fence_accumulators(sums);
  UNROLLED(piece, PIECES) write_sums(p, share, Unit(p, share, warp, piece), sums[piece]);
}

EAGER_KERNEL(pipelined_wgrad, WgradParams, THREADS, BLOCKS) {
  p.ring.initialise(TRANSPOSERS);
  if (threadIdx.x == WARP) p.image.prefetch(), p.gradient.prefetch();
  fence_async_proxy();
  __syncthreads();
  const Share share(p);
  const u32 warp = warp_index();
  await_earlier_kernels();
  if (warp < CONSUMER_WARPS) {
    take_registers<true>();
    consume(p, share, warp);
  } else {
    take_registers<false>();
    if (warp == CONSUMER_WARPS && is_elected()) load_boxes(p, share);
    if constexpr (IS_TF32) if (warp > CONSUMER_WARPS) transpose(p, share, warp - CONSUMER_WARPS - 1);
  }
}
