// A channels-last convolution or its input gradient (dgrad), as a persistent, warp-specialised implicit GEMM.
//
// One producer warp brings the patches of the image, and another the filter, a tap at a time. The rest apply the
// `Prologue` to each patch. Consumers read their rows of it into registers, so a tap is only an address. A block keeps
// its columns, and takes turns with the other rows of the grid.
//
// The host defines whether the prologue's result IS_STORED too, and how many SLICES of a row hold channels.

constexpr bool HAS_PROLOGUE = Prologue::RESULTS > 0;
constexpr u32 PATCH_IMAGES = HAS_PROLOGUE ? Prologue::IMAGES : 1, TRANSFORMERS = PRODUCERS * 4 - 2;

struct ConvParams {
  // The filter is the channels of one group x taps x columns; see pack_filter.cu.
  TensorMap filter, images[2];
  EpilogueParams epilogue;
  FormulaOperands prologue;
  First* stored;
  // Whether the last tile comes first, since the step before has left that in the cache.
  u64 is_reversed;
  Tiling tiling;
  // A slot of the first has a patch of each image, and then the prologue's numbers for those channels.
  Ring patches, filters;
  u32 patch_bytes, stored_pitch;
  // Of the image: of one group, and of all; and the rows that a group's fill.
  u32 group_channels, channels, chunks;
  Divisor column_tiles;
  // In shared memory: 16 rows of a chunk for each consumer warp, and a row of zeros.
  u32 staging, zeros;

  DEVICE TilePlace locate(u32 index) const { return tiling.locate(is_reversed ? tiling.tiles - 1 - index : index); }

  // Calls `visit(tile, first_phase, end_phase)` for each tile of results that the block has.
  template <typename Visit>
  DEVICE void for_each_tile(Visit visit) const {
    const u32 count = IS_POINTWISE ? 1 : tiling.phase_count,
              summed = IS_POINTWISE || tiling.output_step > 1 ? 1 : count;
#pragma unroll 1
    for (u32 index = blockIdx.y; index < tiling.tiles; index += gridDim.y) {
      const TilePlace tile = locate(index);
#pragma unroll 1
      for (u32 phase = 0; phase < count; phase += summed) visit(tile, phase, phase + summed);
    }
  }

  // Calls `visit(phase, chunk)` for each patch that goes into one tile of results.
  template <typename Visit>
  DEVICE void for_each_patch(u32 phase, u32 end_phase, Visit visit) const {
#pragma unroll 1
    for (; phase < end_phase; ++phase) {
#pragma unroll 1
      for (u32 chunk = 0; chunk < chunks; ++chunk) visit(phase, chunk);
    }
  }

  template <typename Visit>
  DEVICE void for_each_tap(u32 phase, Visit visit) const {
    if constexpr (IS_POINTWISE) return visit(Tap{});
#pragma unroll 1
    for (u32 tap = tiling.phases[phase].first_tap; tap < tiling.phases[phase].end_tap; ++tap) visit(tiling.taps[tap]);
  }

  // Where a phase starts in the input.
  DEVICE Phase input_phase(u32 phase) const { return tiling.input_step > 1 ? tiling.phases[phase] : Phase{}; }

  // How many of a chunk's channels exist.
  DEVICE u32 chunk_width(u32 group, u32 chunk) const {
    return min(min(group_channels, channels - group * group_channels) - chunk * ROW_ELEMENTS, ROW_ELEMENTS);
  }

  DEVICE u32 numbers(u32 slot, u32 input) const { return slot + PATCH_IMAGES * patch_bytes + input * ROW_ELEMENTS * 4; }
};

// Where a patch starts in the tall image.
struct Corner {
  u32 channel, x, y;

  DEVICE Corner(const ConvParams& p, const TilePlace& tile, u32 group, u32 phase, u32 chunk) {
    const Tiling& tiling = p.tiling;
    channel = group * p.group_channels + chunk * ROW_ELEMENTS;
    x = IS_POINTWISE ? tile.pixel : (tile.column + tiling.patch_left) * tiling.input_step + p.input_phase(phase).column;
    y = IS_POINTWISE ? 0 : (tile.row + tiling.top) * tiling.input_step + p.input_phase(phase).row;
  }
};

DEVICE void load_patches(const ConvParams& p, u32 group) {
  RingCursor cursor{p.patches};
  p.for_each_tile([&](const TilePlace& tile, u32 first_phase, u32 end_phase) {
    p.for_each_patch(first_phase, end_phase, [&](u32 phase, u32 chunk) {
      const Corner corner(p, tile, group, phase, chunk);
      const u32 channel = corner.channel, number_bytes = p.chunk_width(group, chunk) * 4;
      const u32 numbers = Prologue::CHANNEL_INPUTS - __popc(Prologue::SCALARS);
      cursor.await_empty();
      cursor.loaded().expect(PATCH_IMAGES * p.tiling.patch_rows * ROW_BYTES + numbers * number_bytes);
      UNROLLED(image, PATCH_IMAGES)
        p.images[image].copy(cursor.offset() + image * p.patch_bytes, cursor.loaded(), channel, corner.x, corner.y, 0);
      UNROLLED(input, Prologue::CHANNEL_INPUTS) if (!(Prologue::SCALARS >> input & 1)) {
        copy_bytes(p.numbers(cursor.offset(), input), cursor.loaded(), p.prologue.channel_inputs[input] + channel,
                   number_bytes);
      }
      cursor.advance();
    });
  });
}

DEVICE void load_filters(const ConvParams& p, u32 column) {
  RingCursor cursor{p.filters};
  p.for_each_tile([&](const TilePlace&, u32 first_phase, u32 end_phase) {
    p.for_each_patch(first_phase, end_phase, [&](u32 phase, u32 chunk) {
      p.for_each_tap(phase, [&](const Tap& tap) {
        cursor.await_empty();
        cursor.loaded().expect(COLUMNS * ROW_BYTES);
        p.filter.copy(cursor.offset(), cursor.loaded(), chunk * ROW_ELEMENTS, tap.index, column, 0);
        cursor.advance();
      });
    });
  });
}

DEVICE void start_shared_if(bool is_due, Loading<4>& loading, const First* address) {
  u32(&words)[4] = loading.words;
  if constexpr (IS_TF32) {
    asm volatile("{.reg .pred due; setp.ne.u32 due, %4, 0; @due ld.shared.v4.u32 {%0, %1, %2, %3}, [%5];}"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(u32(is_due)), "r"(shared_address(address)));
  } else {
    asm volatile("{.reg .pred due; setp.ne.u32 due, %2, 0; @due ld.shared.v2.u32 {%0, %1}, [%3];}"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(u32(is_due)), "r"(shared_address(address)));
  }
}

// Replaces each patch of the first image by the prologue's result. A thread keeps its pack, and takes every few rows.
DEVICE void transform(const ConvParams& p, u32 warp, u32 group, u32 column_tile) {
  constexpr u32 N = 4, LANES = ROW_ELEMENTS / N, STEP = TRANSFORMERS * WARP / LANES,
                BATCH = IS_TF32 ? 4 / PATCH_IMAGES : 4;
  static_assert(STEP % 8 == 0 || STEP % 8 == 4, "a thread's rows have one swizzle, or two in turn");
  const u32 column = lane_index() % LANES * N, first_row = (warp * WARP + lane_index()) / LANES;
  const u32 rows = IS_POINTWISE ? TILE_PIXELS : p.tiling.patch_rows;
  const u32 start = first_row * ROW_BYTES + (column * sizeof(First) ^ first_row % 8 * 16);
  OnChannels<Prologue> formula;
  if (Prologue::SCALARS) formula.read(p.prologue, 0);
  RingCursor cursor{p.patches};
  p.for_each_tile([&](const TilePlace& tile, u32 first_phase, u32 end_phase) {
    p.for_each_patch(first_phase, end_phase, [&](u32 phase, u32 chunk) {
      // The blocks that read one patch take turns to store it, and the phases of the output all read the same.
      u32 turns = chunk;
      const bool stores = IS_STORED && p.column_tiles.pop(turns) == column_tile && first_phase == 0;
      First* const stored = p.stored + (group * p.group_channels + chunk * ROW_ELEMENTS + column);
      const Phase input_phase = p.input_phase(phase);
      cursor.await_full<false>();
      UNROLLED(input, Prologue::CHANNEL_INPUTS) if (!(Prologue::SCALARS >> input & 1)) {
        formula.inputs[input] = load<N>(shared_at<float>(p.numbers(cursor.offset(), input)) + column);
      }
      const u32 end = column < p.chunk_width(group, chunk) ? rows : 0;
      bool fits = true;
#pragma unroll 1
      for (u32 row = first_row, offset = cursor.offset() + start; row < end;
           row += BATCH * STEP, offset += BATCH * STEP * ROW_BYTES) {
        const auto at = [&](u32 turn, u32 image) {
          return shared_at<First>((offset ^ turn * STEP % 8 * 16) + image * p.patch_bytes + turn * STEP * ROW_BYTES);
        };
        Loading<N> images[BATCH][PATCH_IMAGES];
        UNROLLED(turn, BATCH) UNROLLED(image, PATCH_IMAGES)
          start_shared_if(row + turn * STEP < end, images[turn][image], at(turn, image));
        UNROLLED(turn, BATCH) {
          Pack<N> result;
          formula.evaluate(p.prologue, {}, images[turn], &result);
          const bool exists = row + turn * STEP < end;
          const int pixel = p.tiling.own_input(tile, row + turn * STEP, input_phase);
          fits &= !exists | pixel == NO_PIXEL | RangeCheck::admits<First>(result);
          if (IS_STORED) store_if(stores & exists & pixel != NO_PIXEL, stored + pixel * p.stored_pitch, result);
          if (IS_TF32) EACH(i) result.at[i] = __uint_as_float(rounded_to_tf32(__float_as_uint(result.at[i])));
          store_if<true>(exists, at(turn, 0), result);
        }
      }
      p.epilogue.output.check.require(fits);
      cursor.transformed().arrive();
      cursor.advance();
    });
  });
}

// The padding spreads a warp's writes over all banks.
constexpr u32 STAGING_PITCH = CHUNK + 8;

// Turns one chunk of a piece from the tensor cores' fragments into packs, through the warp's own shared memory.
DEVICE void unpack(const float (&sums)[COLUMNS / 2], u32 chunk, u32 staging, Pack<4> (&results)[TURNS]) {
  const u32 lane = lane_index();
  const auto at = [&](u32 row, u32 column) { return shared_at<float>(staging) + row * STAGING_PITCH + column; };
  const u32 own = shared_address(at(lane / 4, lane % 4 * 2));
  __syncwarp();
  // Registers have no index but a constant.
  UNROLLED(each, CHUNKS) if (each == chunk) UNROLLED(eight, CHUNK / 8) UNROLLED(half, 2) {
    const float* pair = sums + each * CHUNK / 2 + eight * 4 + half * 2;
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(own + (half * 8 * STAGING_PITCH + eight * 8) * 4),
                 "f"(pair[0]), "f"(pair[1])
                 : "memory");
  }
  __syncwarp();
  UNROLLED(turn, TURNS)
    results[turn] = load<4>(at(lane / CHUNK_LANES, lane % CHUNK_LANES * 4) + turn * ROW_STEP * STAGING_PITCH);
}

DEVICE void consume(const ConvParams& p, u32 warp, u32 group, u32 first_column) {
  TileEpilogue epilogue(p.epilogue, warp, group, first_column);
  RingCursor patch{p.patches}, filter{p.filters};
  p.for_each_tile([&](const TilePlace& tile, u32 first_phase, u32 end_phase) {
    epilogue.prepare(p.tiling, tile, p.tiling.phases[first_phase]);
    Place places[PIECES];
    UNROLLED(piece, PIECES) places[piece] = p.tiling.place(tile, pixel_of_lane(warp, piece));
    float sums[PIECES][COLUMNS / 2] = {};
    // One group of instructions is prepared while the other runs.
    u32 rows[2][SLICES / 2][PIECES][4];
    bool holds_filter = false;
    fence_accumulators(sums);
    p.for_each_patch(first_phase, end_phase, [&](u32 phase, u32) {
      patch.await_full<HAS_PROLOGUE>();
      p.for_each_tap(phase, [&](const Tap& tap) {
        u32 offsets[PIECES];
        UNROLLED(piece, PIECES) {
          const u32 row = places[piece].row + tap.distance;
          const u32 start = places[piece].outside & tap.bits ? p.zeros : patch.offset() + row * (ROW_BYTES / 16);
          offsets[piece] = start | ((row & 0x70) ^ lane_index() / 16 * 16);
        }
        filter.await_full<false>();
        const u64 columns = descriptor(filter.offset(), 16, 8 * ROW_BYTES, true);
        UNROLLED(half, 2) {
          await_products<1>();
          UNROLLED(slice, SLICES / 2) UNROLLED(piece, PIECES)
              ldmatrix<false>(shared_at<First>(offsets[piece] ^ (half * SLICES / 2 + slice) * 32),
                              rows[half][slice][piece]);
          multiply(sums, rows[half], columns + half * SLICES, 32);
        }
        if (holds_filter) filter.release_previous();
        filter.advance(), holds_filter = true;
      });
      patch.advance();
      patch.release_previous();
    });
    epilogue.begin();
    await_products<0>();
    fence_accumulators(sums);
    filter.release_previous();
    const u32 staging = p.staging + warp * 16 * STAGING_PITCH * 4;
    epilogue.run([&](u32 chunk, u32 piece, auto& results) { unpack(sums[piece], chunk, staging, results); });
  });
  epilogue.write_sums();
}

EAGER_KERNEL(pipelined_conv, ConvParams, THREADS, BLOCKS) {
  p.patches.initialise(TRANSFORMERS), p.filters.initialise(TRANSFORMERS);
  if (threadIdx.x < WARP) shared_at<u32>(p.zeros)[threadIdx.x] = 0;
  if (threadIdx.x == WARP) p.filter.prefetch(), p.images[0].prefetch(), p.images[PATCH_IMAGES - 1].prefetch();
  fence_async_proxy();
  __syncthreads();
  u32 group = blockIdx.x;
  const u32 column_tile = p.column_tiles.pop(group), warp = warp_index();
  await_earlier_kernels();
  if (warp < CONSUMER_WARPS) {
    take_registers<true>();
    consume(p, warp, group, column_tile * COLUMNS);
  } else {
    take_registers<false>();
    const u32 role = warp - CONSUMER_WARPS;
    if (role == 0 && is_elected()) load_patches(p, group);
    if (role == 1 && is_elected()) load_filters(p, group * p.epilogue.group_channels + column_tile * COLUMNS);
    if constexpr (HAS_PROLOGUE) if (role >= 2) transform(p, role - 2, group, column_tile);
  }
}
