// A channels-last convolution, or one of its gradients, as an implicit GEMM: im2col happens as the tiles are loaded.
//
//           rows (M)  columns (N)        depth (K)
//   FPROP   pixels    filters            taps x channels
//   DGRAD   pixels    channels           taps x filters
//   WGRAD   filters   taps x channels    pixels
//
// The libraries' kernels are faster at sheer arithmetic. This one does the whole epilogue, takes moments, and keeps
// small problems short. The host defines PASS; the ROWS, COLUMNS and DEPTH of a block's tile; how its eight warps
// divide those, as WARP_ROWS x WARP_COLUMNS x layers along the depth; and the STAGES of its cp.async pipeline.

constexpr u32 FPROP = 0, DGRAD = 1, WGRAD = 2;

struct GemmParams {
  Output output;
  const First *left, *right;
  // With split-K outside a cluster, the partial sums go here, for `split_k_reduce`.
  float* partial_sums;
  // Null unless BatchNorm's moments are wanted.
  PartialMoments moments;
  Image image;
  // The GEMM of one group.
  u32 rows, columns, depth;
  u32 split_depth, output_count;
  Divisor column_tiles, splits;
  // No kernel that may still be running writes the right operand.
  u32 right_is_stable;
  // From one group to the next.
  u32 left_step, right_step, output_step;
  // Of the operand that is not an image, and of the result.
  u32 matrix_pitch, output_pitch;
};

typedef Tile<ROWS, DEPTH, PASS != WGRAD> LeftTile;
typedef Tile<COLUMNS, DEPTH, PASS == FPROP> RightTile;

// Copies one operand's tiles to shared memory. A thread takes one pack from every few outer positions.
template <bool IS_LEFT, typename Shape>
struct Loader {
  static constexpr bool IS_IMAGE = IS_LEFT == (PASS != WGRAD);
  static constexpr bool ALONG_DEPTH = IS_LEFT ? PASS != WGRAD : PASS == FPROP;
  static constexpr u32 BREADTH = Shape::INNER / PACK, STEP = BLOCK / BREADTH;
  static constexpr u32 TURNS = (Shape::OUTER + STEP - 1) / STEP;

  const GemmParams& p;
  const First* values;
  const u32 outer = threadIdx.x / BREADTH, inner = threadIdx.x % BREADTH * PACK;
  Coord lines[ALONG_DEPTH ? TURNS : 1];

  DEVICE Loader(const GemmParams& p, u32 group, u32 first_line)
      : p(p), values(IS_LEFT ? p.left + group * p.left_step : p.right + group * p.right_step) {
    const u32 end = IS_LEFT ? p.rows : p.columns;
    if constexpr (ALONG_DEPTH) UNROLLED(turn, TURNS) lines[turn] = outer_coord(first_line + outer + turn * STEP, end);
    else lines[0] = inner_coord(first_line + inner, end);
  }

  DEVICE Coord outer_coord(u32 index, u32 end) const {
    if (IS_IMAGE) return p.image.pixel(index, end);
    const u32 y = index < end ? 0 : OUTSIDE;
    if (PASS != DGRAD) return {index * p.matrix_pitch, y, 0};
    const u32 filter = p.image.channels.pop(index);
    return {filter * p.matrix_pitch + index * p.columns, y, 0};
  }

  DEVICE Coord inner_coord(u32 index, u32 end) const {
    return IS_IMAGE ? p.image.tap(index, end) : Coord{index, index < end ? 0 : OUTSIDE, 0};
  }

  DEVICE void start(First* tile, u32 depth, u32 end) const {
    const Coord across = ALONG_DEPTH ? inner_coord(depth + inner, end) : lines[0];
    UNROLLED(turn, TURNS) {
      const u32 position = outer + turn * STEP;
      if (Shape::OUTER % STEP != 0 && position >= Shape::OUTER) break;
      const Coord down = ALONG_DEPTH ? lines[ALONG_DEPTH ? turn : 0] : outer_coord(depth + position, end);
      const u32 y = down.y + across.y, x = down.x + across.x;
      const bool exists = IS_IMAGE ? y < p.image.rows.size && x < p.image.columns.size : y == 0;
      // A narrow tile does little with each element, so it counts on finding those of neighbouring taps in the cache.
      cp_async<IS_IMAGE && (IS_LEFT ? COLUMNS : ROWS) <= 32>(
          tile + position * Shape::PITCH + inner, values + (exists ? down.offset + across.offset : 0), exists);
    }
  }
};

constexpr u32 WARP_LAYERS = BLOCK / WARP / WARP_ROWS / WARP_COLUMNS;
constexpr u32 CHUNKS_DOWN = ROWS / WARP_ROWS / 32, CHUNKS_ACROSS = COLUMNS / WARP_COLUMNS / 32;

// The sums pass through shared memory, one copy for each layer of warps, so that the stores coalesce.
constexpr u32 STAGED_PITCH = COLUMNS + (RightTile::IS_INTERLEAVED ? 4 : 8);

// The host sizes shared memory by these.
static_assert(STAGE_BYTES == (LeftTile::SIZE + RightTile::SIZE) * sizeof(First), "a stage");
static_assert(STAGED_BYTES >= WARP_LAYERS * ROWS * STAGED_PITCH * 4 && STAGED_BYTES >= 2 * BLOCK * PACK * 4,
              "the sums");

// A block's first row and column, its group, and its index among the splits.
struct BlockCoord {
  u32 row, column, group, split;
};

// A warp's place in its block.
struct Warp {
  const u32 index = threadIdx.x / WARP;
  const u32 row = index / WARP_COLUMNS % WARP_ROWS * (ROWS / WARP_ROWS);
  const u32 column = index % WARP_COLUMNS * (COLUMNS / WARP_COLUMNS);
  const u32 layer = index / (WARP_ROWS * WARP_COLUMNS);
};

typedef Accumulators WarpAccumulators[CHUNKS_DOWN][CHUNKS_ACROSS];

DEVICE void multiply(const First* left, const First* right, WarpAccumulators& sums) {
  const Warp warp;
  UNROLLED(slice, DEPTH / (2 * PACK) / WARP_LAYERS) {
    const u32 depth = (slice * WARP_LAYERS + warp.layer) * 2 * PACK;
    Fragments columns[CHUNKS_ACROSS];
    UNROLLED(across, CHUNKS_ACROSS) columns[across] = RightTile::read<false>(right, warp.column + across * 32, depth);
    UNROLLED(down, CHUNKS_DOWN) {
      const Fragments rows = LeftTile::read<true>(left, warp.row + down * 32, depth);
      UNROLLED(across, CHUNKS_ACROSS) sums[down][across].add_product(rows, columns[across]);
    }
  }
}

DEVICE void stage(const WarpAccumulators& sums, float* staged) {
  const Warp warp;
  const u32 lane = threadIdx.x % WARP;
  UNROLLED(down, CHUNKS_DOWN) UNROLLED(across, CHUNKS_ACROSS) UNROLLED(row_group, 4) {
    const auto& own = sums[down][across].at[row_group];
    const u32 row = warp.layer * ROWS + warp.row + down * 32 + LeftTile::line(row_group, lane / 4);
    float* line = staged + row * STAGED_PITCH + warp.column + across * 32;
    if constexpr (RightTile::IS_INTERLEAVED) {
      UNROLLED(i, 2)
        store(line + RightTile::line(0, lane % 4 * 2 + i), Pack<4>{{own[0][i], own[1][i], own[2][i], own[3][i]}});
    } else {
      UNROLLED(group, 4) store(line + RightTile::line(group, lane % 4 * 2), Pack<2>{{own[group][0], own[group][1]}});
    }
  }
}

template <int N>
DEVICE Pack<N> unstage(const float* staged, u32 row, u32 column) {
  Pack<N> total = load<N>(staged + row * STAGED_PITCH + column);
  UNROLLED(layer, WARP_LAYERS - 1) total += load<N>(staged + ((layer + 1) * ROWS + row) * STAGED_PITCH + column);
  return total;
}

// A thread keeps its pack of columns, and takes every few rows.
DEVICE void write_results(const GemmParams& p, const BlockCoord& place, float* staged) {
  constexpr u32 N = 4, BREADTH = COLUMNS / N, STEP = BLOCK / BREADTH, TURNS = ROWS / STEP,
                BATCH = TURNS < 8 ? TURNS : 8;
  const u32 first_row = threadIdx.x / BREADTH, column = threadIdx.x % BREADTH * N, rows = min(p.rows - place.row, ROWS);
  const u32 first_channel = place.group * p.output_step + place.column;
  const auto index_of = [&](u32 row) { return (place.row + row) * p.output_pitch + first_channel + column; };
  const bool exists = place.column + column < p.columns;

  if (p.partial_sums) {
    UNROLLED(turn, TURNS) {
      const u32 row = first_row + turn * STEP;
      if (exists && row < rows)
        store(p.partial_sums + place.split * p.output_count + index_of(row), unstage<N>(staged, row, column));
    }
    return;
  }

  const bool takes_moments = PASS == FPROP && p.moments.moments;
  Deviations<N> deviations;
  if (exists) {
    const Pack<N> bias = p.output.bias ? load<N>(p.output.bias + first_channel + column) : splat<N>(0.0f);
    const Pack<N> origin = as_stored<Result>(unstage<N>(staged, 0, column) + bias);
    UNROLLED(round, TURNS / BATCH) {
      const auto row_of = [&](u32 turn) { return first_row + (round * BATCH + turn) * STEP; };
      SideInputs<N> side_inputs[BATCH];
      UNROLLED(turn, BATCH) side_inputs[turn] = p.output.fetch<N>(index_of(min(row_of(turn), rows - 1)));
      UNROLLED(turn, BATCH) if (row_of(turn) < rows) {
        const Pack<N> values = unstage<N>(staged, row_of(turn), column) + bias;
        const Pack<N> stored = p.output.complete(index_of(row_of(turn)), values, side_inputs[turn]);
        if (takes_moments) deviations.add(stored, origin);
      }
    }
  }
  if (!takes_moments) return;
  const bool has_channel = threadIdx.x < COLUMNS && place.column + threadIdx.x < p.columns;
  Pack<1> own_origin = has_channel ? unstage<1>(staged, 0, threadIdx.x) : splat<1>(0.0f);
  __syncthreads();
  const Pack<2> sums = deviations.over_block(BREADTH, staged);
  if (!has_channel) return;
  if (p.output.bias) own_origin += load<1>(p.output.bias + first_channel + threadIdx.x);
  p.moments.record(place.row / ROWS, first_channel + threadIdx.x, rows, as_stored<Result>(own_origin).at[0], sums);
}

// Split-K within a cluster, through distributed shared memory. Each of its blocks adds up every few rows.
DEVICE void write_cluster_results(const GemmParams& p, const BlockCoord& place, float* staged) {
#if __CUDA_ARCH__ >= 900
  constexpr u32 N = 4, BREADTH = COLUMNS / N, STEP = BLOCK / BREADTH, BATCH = 8;
  const u32 own_row = threadIdx.x / BREADTH, column = threadIdx.x % BREADTH * N, splits = p.splits.value;
  const u32 channel = place.group * p.output_step + place.column + column;
  const u32 rows = place.column + column < p.columns ? min(p.rows - place.row, ROWS) : 0;
  const auto index_of = [&](u32 row) { return (place.row + row) * p.output_pitch + channel; };
  u32 row = own_row * splits + place.split;
  Loading<N> bias;
  SideInputs<N> side_inputs;
  if (row < rows) side_inputs = p.output.fetch<N>(index_of(row));
  if (row < rows && p.output.bias) bias.start(p.output.bias + channel);
  if (WARP_LAYERS > 1) UNROLLED(turn, ROWS / STEP) {
    const u32 line = own_row + turn * STEP;
    store(staged + line * STAGED_PITCH + column, unstage<N>(staged, line, column));
  }
  sync_cluster();
  while (row < rows) {
    Pack<N> total = bias.get<Bias>();
    for (u32 first = 0; first < splits; first += BATCH) {
      Pack<N> sums[BATCH] = {};
      UNROLLED(turn, BATCH)
        if (first + turn < splits) sums[turn] = load_from_block(staged + row * STAGED_PITCH + column, first + turn);
      UNROLLED(turn, BATCH) total += sums[turn];
    }
    p.output.complete(index_of(row), total, side_inputs);
    row += STEP * splits;
    if (row < rows) side_inputs = p.output.fetch<N>(index_of(row));
  }
  leave_cluster();
#endif
}

// Prefetches a block of a matrix into L2.
DEVICE void prefetch_block(const First* corner, u32 pitch, u32 rows, u32 length) {
  constexpr u32 LINE = 128 / sizeof(First), BREADTH = 4;
#pragma unroll 1
  for (u32 row = threadIdx.x / BREADTH; row < rows; row += BLOCK / BREADTH) {
#pragma unroll 1
    for (u32 at = threadIdx.x % BREADTH * LINE; at < length; at += BREADTH * LINE) prefetch(corner + row * pitch + at);
  }
}

EAGER_KERNEL(implicit_gemm, GemmParams, BLOCK, 2) {
  extern __shared__ Pack<4> memory[];
  u32 row_tile = blockIdx.x, group = blockIdx.y;
  const u32 column_tile = p.column_tiles.pop(row_tile), split = p.splits.pop(group);
  const BlockCoord place = {row_tile * ROWS, column_tile * COLUMNS, group, split};
  const u32 begin = split * p.split_depth, end = min(begin + p.split_depth, p.depth),
            steps = (end - begin + DEPTH - 1) / DEPTH;
  const Loader<true, LeftTile> left(p, group, place.row);
  const Loader<false, RightTile> right(p, group, place.column);
  const auto tile_of = [&](u32 slot) {
    return reinterpret_cast<First*>(memory) + slot * (LeftTile::SIZE + RightTile::SIZE);
  };
  const auto request_right = [&](u32 step, u32 slot) {
    right.start(tile_of(slot) + LeftTile::SIZE, begin + step * DEPTH, end);
  };
  const auto request = [&](u32 step, u32 slot, bool has_right) {
    if (step < steps) {
      left.start(tile_of(slot), begin + step * DEPTH, end);
      if (!has_right) request_right(step, slot);
    }
    cp_async_commit();
  };

  // Stable filters load while the previous kernel still runs: the first stages into shared memory, the rest into L2.
  const bool is_early = PASS == FPROP && p.right_is_stable;
  if (is_early) {
#pragma unroll 1
    for (u32 step = 0; step < min(steps, STAGES - 1); ++step) request_right(step, step);
  }
  if (PASS == FPROP && row_tile == 0) {
    const u32 columns = min(p.columns - place.column, COLUMNS);
    prefetch_block(right.values + place.column * p.matrix_pitch + begin, p.matrix_pitch, columns, end - begin);
  }
  await_earlier_kernels();
#pragma unroll 1
  for (u32 step = 0; step < STAGES - 1; ++step) request(step, step, is_early);

  WarpAccumulators sums;
#pragma unroll 1
  for (u32 step = 0, slot = 0; step < steps; ++step, slot = slot + 1 == STAGES ? 0 : slot + 1) {
    cp_async_wait<STAGES - 2>();
    request(step + STAGES - 1, slot == 0 ? STAGES - 1 : slot - 1, false);
    multiply(tile_of(slot), tile_of(slot) + LeftTile::SIZE, sums);
  }
  cp_async_wait<0>();
  stage(sums, memory[0].at);
  __syncthreads();
  if (p.splits.value > 1 && !p.partial_sums) write_cluster_results(p, place, memory[0].at);
  else write_results(p, place, memory[0].at);
}
