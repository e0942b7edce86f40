// A 1x1 convolution and the 3x3 depthwise one after it, channels-last. The wide image between them stays in registers.
//
// The items lie side by side, with a column of padding before each. A block walks down a strip of those columns, whose
// rows arrive in a ring. Each warp multiplies a row by its 16 filters. That leaves a thread with four channels of
// LANE_COLUMNS neighbouring pixels, and it gets one more pixel from the lane on each side.
//
// The host defines those columns, the STRIDE, the SLICES of an input pixel, the ring's SLOTS and the most THREADS. It
// also defines what follows each convolution: POINTWISE_RELU and the `Prologue`, DEPTHWISE_RELU and the `PostOp`.
// PointwiseBias is the type of the first one's bias.

constexpr int N = 4;
constexpr u32 WARP_CHANNELS = 16, STRIP = 8 * LANE_COLUMNS, OUTPUTS = LANE_COLUMNS / STRIDE, TAPS = 9;

// A pixel in the ring. The spare pack spreads a warp's reads over all banks.
constexpr u32 PACKS = 2 * SLICES, PITCH = (PACKS + 1) * PACK;

template <typename T>
struct Weights {
  const First* filter;
  const T* bias;

  DEVICE Pack<N> bias_of(u32 channel) const { return bias ? load<N>(bias + channel) : splat<N>(0.0f); }
};

struct PointwiseDepthwiseParams {
  const First* image;
  First* result;
  Weights<PointwiseBias> pointwise;
  Weights<Bias> depthwise;
  FormulaOperands prologue, post_op;
  RangeCheck check;
  // Whether the last strip comes first, since the step before has left that in the cache.
  u64 is_reversed;
  // So many blocks read their weights before they await earlier kernels, none of which then writes those.
  u32 early_blocks;
  u32 batch, image_channels, image_pitch, channels;
  u32 height, width, result_height, result_width, block_rows;
  // The columns from one item to the next.
  Divisor item_columns, channel_blocks, row_blocks;
};
typedef PointwiseDepthwiseParams Params;

// A column of a strip. Neighbouring strips overlap by two.
struct Column {
  u32 item, x;
  bool exists;

  DEVICE Column(const Params& p, u32 strip, u32 column) : item(strip * (STRIP - 2) + column) {
    x = p.item_columns.pop(item) - 1;
    exists = item < p.batch && x < p.width;
  }
};

// The rows on their way to the tensor cores. A row has each lane's first pixel, then each lane's second, and so on.
class RowRing {
  const Params& p;
  First* const slots;
  // Where each of those pixels starts in the image's first row, or NO_PIXEL.
  int* const starts;
  const u32 end;
  u32 next, slot = 0;

  // Gives each of the thread's packs to `read`, and what that returns to `write`. A batch's reads overlap.
  template <typename Read, typename Write>
  DEVICE void for_each_own_pack(u32 of_slot, Read read, Write write) const {
    constexpr u32 COUNT = STRIP * PACKS, BATCH = (COUNT + THREADS - 1) / THREADS;
    const auto pack = [&](u32 at) { return slots + of_slot * STRIP * PITCH + (at + at / PACKS) * PACK; };
#pragma unroll 1
    for (u32 first = threadIdx.x; first < COUNT; first += BATCH * blockDim.x) {
      decltype(read(slots, 0)) values[BATCH];
      const auto at = [&](u32 turn) { return first + turn * blockDim.x; };
      UNROLLED(turn, BATCH) if (at(turn) < COUNT) values[turn] = read(pack(at(turn)), at(turn) / PACKS);
      UNROLLED(turn, BATCH) if (at(turn) < COUNT) write(pack(at(turn)), at(turn) % PACKS * PACK, values[turn]);
    }
  }

  DEVICE void start_row(u32 into) {
    const u32 row_start = next * p.width * p.image_pitch;
    const auto copy = [&](First* pack, u32 channel, int start) {
      const bool exists = start != NO_PIXEL && channel < p.image_channels;
      cp_async<false>(pack, p.image + (exists ? start + row_start + channel : 0), exists);
    };
    if (next++ < end) for_each_own_pack(into, [&](First*, u32 pixel) { return starts[pixel]; }, copy);
    cp_async_commit();
  }

  // Once for all warps.
  DEVICE void round_to_tf32() const {
    const auto round = [](First* pack, u32, Pack<4, u32> words) {
      UNROLLED(i, 4) words.at[i] = rounded_to_tf32(words.at[i]);
      store(reinterpret_cast<u32*>(pack), words);
    };
    for_each_own_pack(slot, [](First* pack, u32) { return load<4>(reinterpret_cast<const u32*>(pack)); }, round);
  }

 public:
  DEVICE RowRing(const Params& p, First* memory, u32 strip, u32 first, u32 end)
      : p(p), slots(memory), starts(reinterpret_cast<int*>(memory + SLOTS * STRIP * PITCH)), end(end), next(first) {
    if (threadIdx.x < STRIP) {
      const Column column(p, strip, threadIdx.x % 8 * LANE_COLUMNS + threadIdx.x / 8);
      starts[threadIdx.x] = column.exists ? (column.item * p.height * p.width + column.x) * p.image_pitch : NO_PIXEL;
    }
    __syncthreads();
  }

  DEVICE void fill() {
#pragma unroll 1
    for (u32 into = 0; into < SLOTS - 1; ++into) start_row(into);
  }

  // The next row, which stays until the next call.
  DEVICE const First* take() {
    asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory");
    if constexpr (IS_TF32) round_to_tf32();
    __syncthreads();
    start_row((slot == 0 ? SLOTS : slot) - 1);
    const First* row = slots + slot * STRIP * PITCH;
    if (++slot == SLOTS) slot = 0;
    return row;
  }
};

// ReLU and the formula after a convolution, where there are any.
template <bool HAS_RELU, typename Formula>
DEVICE Pack<N> activated(Pack<N> values, const OnChannels<Formula>& formula, const FormulaOperands& operands) {
  if (HAS_RELU) EACH(i) values.at[i] = relu(values.at[i]);
  Pack<N> result = values;
  formula.evaluate(operands, values, nullptr, &result);
  return result;
}

// A thread's pixels of a row of the wide image, between those of its neighbours.
struct WideRow {
  Pack<N> at[LANE_COLUMNS + 2];
};

class Pointwise {
  Fragments filters[SLICES];
  OnChannels<Prologue> prologue;
  // Zeros in the padding, which so comes out as zeros.
  Pack<N> biases[LANE_COLUMNS];
  bool exists[LANE_COLUMNS];

 public:
  DEVICE void read(const Params& p, u32 strip, u32 warp_channel, u32 channel) {
    const u32 lane = threadIdx.x % WARP;
    UNROLLED(group, 2) {
      // In this order of the filters, a thread's sums are neighbouring channels.
      const u32 filter = min(warp_channel + lane / 8 * 4 + group * 2 + lane / 4 % 2, p.channels - 1);
      const u32* words = reinterpret_cast<const u32*>(p.pointwise.filter + filter * p.image_channels) + lane % 4;
      UNROLLED(pack, PACKS) {
        const u32 word = pack + 1 < PACKS || pack * PACK < p.image_channels ? words[pack * 4] : 0;
        filters[pack / 2].at[pack % 2][group] = IS_TF32 ? rounded_to_tf32(word) : word;
      }
    }
    prologue.read(p.prologue, channel);
    const Pack<N> bias = p.pointwise.bias_of(channel);
    UNROLLED(pixel, LANE_COLUMNS) {
      exists[pixel] = Column(p, strip, lane / 4 * LANE_COLUMNS + pixel).exists;
      biases[pixel] = exists[pixel] ? bias : splat<N>(0.0f);
    }
  }

  DEVICE WideRow widen(const Params& p, const First* row) const {
    const First* const own = row + (threadIdx.x % 16 * PITCH + threadIdx.x % WARP / 16 * PACK);
    // The compiler drops the products whose sums are not read.
    Accumulators sums;
    UNROLLED(pixel, LANE_COLUMNS) EACH(i) sums.at[pixel][i / 2][i % 2] = biases[pixel].at[i];
    UNROLLED(slice, SLICES) {
      Fragments pixels;
      UNROLLED(pair, LANE_COLUMNS / 2) {
        u32 matrices[4];
        ldmatrix<false>(own + pair * 16 * PITCH + 2 * slice * PACK, matrices);
        UNROLLED(matrix, 4) pixels.at[matrix / 2][2 * pair + matrix % 2] = matrices[matrix];
      }
      sums.add_product(pixels, filters[slice]);
    }
    WideRow wide;
    UNROLLED(pixel, LANE_COLUMNS) {
      Pack<N> values;
      EACH(i) values.at[i] = sums.at[pixel][i / 2][i % 2];
      values = activated<POINTWISE_RELU>(values, prologue, p.prologue);
      wide.at[1 + pixel] = Prologue::RESULTS == 0 || exists[pixel] ? values : splat<N>(0.0f);
    }
    EACH(i) {
      if (STRIDE == 1) wide.at[0].at[i] = __shfl_up_sync(ALL_LANES, wide.at[LANE_COLUMNS].at[i], 4);
      wide.at[LANE_COLUMNS + 1].at[i] = __shfl_down_sync(ALL_LANES, wide.at[1].at[i], 4);
    }
    return wide;
  }
};

// A thread's sums for a row of the result.
struct ResultRow {
  Pack<N> at[OUTPUTS];
};

class Depthwise {
  // As in memory: each channel's taps in turn.
  Pack<N> filter[TAPS];
  OnChannels<PostOp> post_op;
  Pack<N> bias;
  // Where each of the thread's packs lies in the result's first row, or NO_PIXEL.
  int starts[OUTPUTS];

 public:
  bool fits = true;

  DEVICE void read(const Params& p, u32 strip, u32 channel, bool has_channel) {
    UNROLLED(pack, TAPS) filter[pack] = load<N>(p.depthwise.filter + channel * TAPS + pack * N);
    post_op.read(p.post_op, channel);
    bias = p.depthwise.bias_of(channel);
    UNROLLED(pixel, OUTPUTS) {
      const u32 centre = threadIdx.x % WARP / 4 * LANE_COLUMNS + (pixel + 1) * STRIDE - 1;
      const Column column(p, strip, centre);
      const u32 place = column.item * p.result_height * p.result_width + column.x / STRIDE;
      const bool exists = has_channel && column.exists && centre > 0 && centre < STRIP - 1;
      starts[pixel] = exists ? place * p.channels + channel : NO_PIXEL;
    }
  }

  DEVICE ResultRow biases() const {
    ResultRow sums;
    UNROLLED(pixel, OUTPUTS) sums.at[pixel] = bias;
    return sums;
  }

  template <u32 TAP_ROW>
  DEVICE ResultRow add(ResultRow sums, const WideRow& wide) const {
    UNROLLED(across, 3) UNROLLED(pixel, OUTPUTS) EACH(i) {
      const u32 weight = i * TAPS + TAP_ROW * 3 + across;
      sums.at[pixel].at[i] += wide.at[(pixel + 1) * STRIDE - 1 + across].at[i] * filter[weight / N].at[weight % N];
    }
    return sums;
  }

  DEVICE void write(const Params& p, u32 row, const ResultRow& sums) {
    const u32 row_start = row * p.result_width * p.channels;
    UNROLLED(pixel, OUTPUTS) {
      const Pack<N> values = activated<DEPTHWISE_RELU>(sums.at[pixel], post_op, p.post_op);
      const bool exists = starts[pixel] != NO_PIXEL;
      // ReLU or a formula could hide an overflow.
      fits &= !exists | RangeCheck::admits<First>(sums.at[pixel]);
      if (PostOp::RESULTS) fits &= !exists | RangeCheck::admits<First>(values);
      store_if(exists, p.result + (starts[pixel] + row_start), values);
    }
  }
};

EAGER_KERNEL(pointwise_depthwise, Params, THREADS, 1) {
  extern __shared__ Pack<4> memory[];
  u32 strip = p.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const u32 warp_channel = (p.channel_blocks.pop(strip) * blockDim.x + threadIdx.x) / WARP * WARP_CHANNELS;
  const u32 own_channel = warp_channel + threadIdx.x % 4 * N, channel = min(own_channel, p.channels - N);
  // The block's rows of the result, and of the image.
  const u32 top = p.row_blocks.pop(strip) * p.block_rows, bottom = min(top + p.block_rows, p.result_height);
  const u32 first = max(top * STRIDE, 1u) - 1, end = min((bottom - 1) * STRIDE + 2, p.height);

  RowRing ring(p, reinterpret_cast<First*>(memory), strip, first, end);
  Pointwise pointwise;
  Depthwise depthwise;
  // Only the first blocks can start before the step before has ended. Later ones ask for their image first.
  const bool is_early = blockIdx.x < p.early_blocks;
  if (!is_early) await_earlier_kernels(), ring.fill();
  pointwise.read(p, strip, warp_channel, channel);
  depthwise.read(p, strip, channel, own_channel < p.channels);
  if (is_early) await_earlier_kernels(), ring.fill();

  // The rows of the result that lack one row of taps, and two.
  ResultRow upper = depthwise.biases(), lower = upper;
#pragma unroll 1
  for (u32 row = first; row < end; ++row) {
    const WideRow wide = pointwise.widen(p, ring.take());
    if (STRIDE == 1 ? row > top : row % 2 == 1 && row > first)
      depthwise.write(p, (row - 1) / STRIDE, depthwise.add<2>(upper, wide));
    if (STRIDE == 1 || row % 2 == 0) upper = depthwise.add<1>(lower, wide);
    if (STRIDE == 1 || row % 2 == 1) lower = depthwise.add<0>(depthwise.biases(), wide);
  }
  // The last row of taps may lie in the padding.
  if ((bottom - 1) * STRIDE + 1 == p.height) depthwise.write(p, bottom - 1, upper);
  p.check.require(depthwise.fits);
}
