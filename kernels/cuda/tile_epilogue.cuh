// The epilogue of a persistent block, with the sums over each channel that follow it.
//
// A consumer warp has PIECES pieces of 16 pixels in the block's COLUMNS channels. It takes them in chunks of channels,
// a thread one pack of every few pixels. The host defines those two; HAS_BIAS, HAS_ADDEND, HAS_RELU and HAS_GATE; and
// either TAKES_MOMENTS or the formula of the `Sums`, if any.

constexpr u32 CHUNK = COLUMNS % ROW_ELEMENTS == 0 ? ROW_ELEMENTS : 32, CHUNKS = COLUMNS / CHUNK;
constexpr u32 CHUNK_LANES = CHUNK / 4, ROW_STEP = WARP / CHUNK_LANES, TURNS = 16 / ROW_STEP;

// For each warp and channel, shared memory holds the sums, and after those of moments their origin.
constexpr u32 SUMS = TAKES_MOMENTS ? 2 : Sums::RESULTS, KEPT = SUMS + TAKES_MOMENTS;

struct EpilogueParams {
  Output output;
  FormulaOperands sums;
  // In the workspace, for `merge_moments` or `merge_sums`. A part is a row of the grid.
  PartialMoments parts;
  // Of one group, and of all.
  u32 group_channels, channels;
  // In shared memory.
  u32 totals, unused;
};

// The pixel of a consumer's lane, within its tile.
DEVICE u32 pixel_of_lane(u32 warp, u32 piece) { return (piece * CONSUMER_WARPS + warp) * 16 + lane_index() % 16; }

class TileEpilogue {
  static constexpr int N = 4;
  // The images that are read beside the results: those of the sums, the addend and the gate.
  static constexpr u32 ADDEND = Sums::IMAGES, GATE = ADDEND + HAS_ADDEND, SIDES = GATE + HAS_GATE;

  const EpilogueParams& p;
  // The block's first channel, and how many it has.
  const u32 warp, first_channel, width;
  // The output's pixel for row `lane % 16` of each piece.
  int pixels[PIECES];
  Loading<N> sides[TURNS][SIDES + 1];
  Pack<N> totals[SUMS + 1] = {};
  u32 pixel_count = 0;
  bool is_first = true;

  DEVICE const First* side(u32 index, u32 pixel, u32 channel) const {
    if (index < ADDEND) return p.sums.images[index] + (pixel * p.sums.pitches[index] + channel);
    if (index < GATE) return p.output.addend + (pixel * (p.channels + p.output.addend_gap) + channel);
    return p.output.gate + (pixel * (p.channels + p.output.gate_gap) + channel);
  }

  static DEVICE u32 column(u32 chunk) { return chunk * CHUNK + lane_index() % CHUNK_LANES * N; }

  // The image's channel for that, or any if there is none.
  DEVICE u32 channel(u32 chunk) const { return column(chunk) < width ? first_channel + column(chunk) : 0; }

  // The pixel of one of the thread's packs, or NO_PIXEL.
  DEVICE int pixel_of(u32 piece, u32 turn) const {
    return __shfl_sync(ALL_LANES, pixels[piece], turn * ROW_STEP + lane_index() / CHUNK_LANES);
  }

  DEVICE void fetch(u32 chunk, int pixel, u32 turn) {
    UNROLLED(index, SIDES) stream_if(pixel != NO_PIXEL, sides[turn][index], side(index, pixel, channel(chunk)));
  }

  DEVICE float* kept(u32 of_warp, u32 index, u32 column) const {
    return shared_at<float>(p.totals) + (of_warp * KEPT + index) * COLUMNS + column;
  }

  // Moves the thread's totals to the warp's. Lanes of the same columns each keep half of them, and swap the rest.
  DEVICE void flush(u32 chunk) {
    const u32 lane = lane_index();
    const auto halve = [&](float low, float high, u32 distance) {
      return (lane & distance ? high : low) + __shfl_xor_sync(ALL_LANES, lane & distance ? low : high, distance);
    };
    UNROLLED(index, SUMS) {
      const float(&own)[N] = totals[index].at;
      const Pack<2> pair = {{halve(own[0], own[2], 16), halve(own[1], own[3], 16)}};
      float* const sums = kept(warp, index, column(chunk) + lane / 16 * 2);
      if constexpr (CHUNK_LANES == 16) store(sums, load<2>(sums) + pair);
      else sums[lane / 8 % 2] += halve(pair.at[0], pair.at[1], 8);
      totals[index] = {};
    }
  }

  // The value from which the warp's deviations are taken: its very first.
  DEVICE Pack<N> origin(u32 chunk, const Pack<N>& first) const {
    float* own = kept(warp, SUMS, column(chunk));
    if (is_first) {
      if (lane_index() < CHUNK_LANES) store(own, first);
      __syncwarp();
    }
    return load<N>(own);
  }

 public:
  DEVICE TileEpilogue(const EpilogueParams& p, u32 warp, u32 group, u32 first_column)
      : p(p), warp(warp), first_channel(group * p.group_channels + first_column),
        width(min(min(p.group_channels - first_column, p.channels - min(first_channel, p.channels)), COLUMNS)) {
    for (u32 at = lane_index(); at < KEPT * COLUMNS; at += WARP) *kept(warp, 0, at) = 0.0f;
    __syncwarp();
  }

  // Goes before the arithmetic, during which the side inputs come to L2.
  DEVICE void prepare(const Tiling& tiling, const TilePlace& tile, const Phase& phase) {
    UNROLLED(piece, PIECES) {
      const int pixel = pixels[piece] = tiling.output(tile, pixel_of_lane(warp, piece), phase);
      if (TAKES_MOMENTS) pixel_count += __popc(__ballot_sync(ALL_LANES, pixel != NO_PIXEL)) / 2;
      if (SIDES == 0 || pixel == NO_PIXEL) continue;
      for (u32 at = lane_index() / 16 * ROW_ELEMENTS; at < width; at += 2 * ROW_ELEMENTS)
        UNROLLED(index, SIDES) prefetch(side(index, pixel, first_channel + at));
    }
  }

  // Starts the first loads.
  DEVICE void begin() { UNROLLED(turn, TURNS) fetch(0, pixel_of(0, turn), turn); }

  // `take(chunk, piece, results)` gives the thread's packs. Each pack's side inputs make room for the next as it ends.
  template <typename Take>
  DEVICE void run(Take take) {
    const u32 pitch = p.channels + p.output.gap;
    bool fits = true;
#pragma unroll 1
    for (u32 chunk = 0; chunk < CHUNKS && chunk * CHUNK < width; ++chunk) {
      const bool has_column = column(chunk) < width;
      Result* const values = p.output.values + channel(chunk);
      const Pack<N> bias = HAS_BIAS ? load<N>(p.output.bias + channel(chunk)) : splat<N>(0.0f);
      OnChannels<Sums> formula;
      formula.read(p.sums, channel(chunk));
      Pack<N> centre;
      UNROLLED(piece, PIECES) {
        int own[TURNS];
        UNROLLED(turn, TURNS) own[turn] = pixel_of(piece, turn);
        Pack<N> results[TURNS];
        take(chunk, piece, results);
        if (HAS_BIAS) UNROLLED(turn, TURNS) results[turn] += bias;
        if (TAKES_MOMENTS && piece == 0) centre = origin(chunk, as_stored<Result>(results[0]));
        UNROLLED(turn, TURNS) {
          const bool exists = has_column & own[turn] != NO_PIXEL;
          Pack<N> result = results[turn], terms[SUMS + 1];
          if (HAS_ADDEND) result += sides[turn][ADDEND].get<First>();
          fits &= !exists | RangeCheck::admits<Result>(result);
          if (HAS_RELU) EACH(i) result.at[i] = relu(result.at[i]);
          const Pack<N> gates = sides[turn][GATE].get<First>();
          if (HAS_GATE) EACH(i) result.at[i] = gates.at[i] > 0.0f ? result.at[i] : 0.0f;
          store_if(exists, values + own[turn] * pitch, result);
          result = as_stored<Result>(result);
          if constexpr (TAKES_MOMENTS) {
            accumulate_moments(totals, result, centre, exists);
          } else {
            formula.evaluate(p.sums, result, sides[turn], terms);
            UNROLLED(index, SUMS) accumulate(totals[index], terms[index], exists);
          }
          if (SIDES > 0 && (piece + 1 < PIECES || CHUNKS > 1)) {
            const int next = PIECES == 1 ? own[turn] : pixel_of((piece + 1) % PIECES, turn);
            fetch(chunk + (piece + 1) / PIECES, piece + 1 < PIECES || (chunk + 1) * CHUNK < width ? next : NO_PIXEL,
                  turn);
          }
        }
      }
      if (CHUNKS > 1) flush(chunk);
    }
    p.output.check.require(fits);
    is_first = false;
  }

  // After the last tile, by all consumers.
  DEVICE void write_sums() {
    if constexpr (SUMS > 0) {
      if (CHUNKS == 1) flush(0);
      float* const counts = kept(CONSUMER_WARPS, 0, 0);
      if (TAKES_MOMENTS && lane_index() == 0) counts[warp] = pixel_count;
      sync_consumers();
      for (u32 column = threadIdx.x; column < width; column += CONSUMER_WARPS * WARP) {
        if constexpr (TAKES_MOMENTS) {
          const auto shift = [&](u32 of_warp) { return *kept(of_warp, 0, column) / fmaxf(counts[of_warp], 1.0f); };
          const float centre = *kept(0, SUMS, column) + shift(0);
          Pack<2> sums = {};
          float count = 0.0f;
          for (u32 other = 0; other < CONSUMER_WARPS; ++other) {
            const float deviation = *kept(other, SUMS, column) - centre + shift(other);
            const float squares = *kept(other, 1, column) - shift(other) * *kept(other, 0, column);
            if (counts[other] > 0.0f)
              sums += {{counts[other] * deviation, squares + counts[other] * deviation * deviation}};
            count += counts[other];
          }
          p.parts.record(blockIdx.y, first_channel + column, count, centre, sums);
        } else {
          UNROLLED(index, SUMS) {
            float total = 0.0f;
            UNROLLED(other, CONSUMER_WARPS) total += *kept(other, index, column);
            p.parts.sums()[(blockIdx.y * SUMS + index) * p.channels + first_channel + column] = total;
          }
        }
      }
    }
  }
};
