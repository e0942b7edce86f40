// A channels-last 3x3 convolution with one filter for each channel and a padding of 1, between its formulas. With
// IS_GRADIENT it is the input's gradient, and with HAS_WGRAD the filter's too, so each image crosses memory once.
//
// A thread keeps one pack of channels in one column of the smaller image, and walks down the batch's images, which are
// stacked with a row of zeros between them. Its window stays in registers, and neighbours meet in shared memory.
//
// The host defines the STRIDE; the rows in a STEP; the `Prologue`, and whether its result IS_STORED; the epilogue;
// TAKES_MOMENTS or the `Sums`; and the `Input` of the convolution, for wgrad, with the SIDE that has its image.

constexpr int N = 4;
constexpr u32 TAPS = 9, MAX_BREADTH = 48;

// The pixels along each axis that are read and written for one of the smaller image.
constexpr u32 READ = IS_GRADIENT ? 1 : STRIDE, WRITTEN = IS_GRADIENT ? STRIDE : 1;
// A result is complete once the next row is read, unless its window ends with its own rows.
constexpr u32 LAG = READ == 1;

constexpr u32 IMAGES = Prologue::RESULTS > 0 ? Prologue::IMAGES : 1;
// The images that are read beside the results: those of the sums, the addend, the gate, and perhaps one for wgrad.
constexpr u32 ADDEND = Sums::IMAGES, GATE = ADDEND + HAS_ADDEND, OWN_SIDE = GATE + HAS_GATE;
constexpr u32 SIDES = OWN_SIDE + (HAS_WGRAD && SIDE == OWN_SIDE);
// Those of moments are the deviations, their squares and their count. The filter's gradient follows.
constexpr u32 SUMS = TAKES_MOMENTS ? 3 : Sums::RESULTS, TOTALS = SUMS + (HAS_WGRAD ? TAPS : 0);

struct Size {
  u32 height, width;
};

struct DepthwiseParams {
  Output output;
  FormulaOperands prologue, sums, input;
  const First* filter;
  First* stored;
  // In the workspace, for `merge_moments` or `merge_sums`, and for `split_k_reduce`. A part is a row of the grid.
  PartialMoments parts;
  float* filter_sums;
  u32 channels, batch;
  Size read, written;
  // The rows of the smaller image with its row of zeros, and those that a block takes.
  Divisor period;
  u32 block_rows;
  // A block's threads are `lanes` columns of `breadth` packs. With several strips, the first and the last are a halo.
  Divisor breadth, strips;
  u32 lanes, halo;
};

// Two steps' rows, with room for a neighbour of zeros on each side. In the end it serves the block's sums.
constexpr u32 LINES = 8;
static_assert(2 * STEP * READ <= LINES, "shared memory");
__shared__ Pack<N> lines[LINES][BLOCK + 2 * MAX_BREADTH];

// Goes down a thread's pixels of an image that is SCALE times as large as the smaller one.
template <u32 SCALE>
struct RowCursor {
  // In the tall image, and within one of its images. `start` is the first pixel of that.
  u32 row, y, start;

  DEVICE RowCursor(const DepthwiseParams& p, const Size& size, u32 first) : row(first) {
    // The first may lie above the tall image.
    u32 image = first + 2 * p.period.value;
    y = p.period.pop(image), start = (image - 2) * size.height * size.width;
  }

  // Gives the pixels of the next row, if it lies from `begin` to `end`. `columns` are the thread's, or NO_PIXEL.
  DEVICE void next(const DepthwiseParams& p, const Size& size, u32 begin, u32 end, const int (&columns)[SCALE],
                   int (&pixels)[SCALE][SCALE]) {
    UNROLLED(down, SCALE) UNROLLED(across, SCALE) {
      const bool exists = row - begin < end - begin & y * SCALE + down < size.height & columns[across] != NO_PIXEL;
      pixels[down][across] = exists ? start + (y * SCALE + down) * size.width + columns[across] : NO_PIXEL;
    }
    const bool is_last = ++y == p.period.value;
    ++row, y = is_last ? 0 : y, start += is_last ? size.height * size.width : 0;
  }
};

struct Walker {
  const DepthwiseParams& p;
  u32 lane, channel, begin, end;
  // Whether the thread's column is more than a halo.
  bool owns, fits = true;
  int read_columns[READ], written_columns[WRITTEN];

  OnChannels<Prologue> prologue;
  OnChannels<Sums> sums;
  OnChannels<Input> input;
  Pack<N> weights[TAPS], bias, window[3][3] = {}, totals[TOTALS + 1] = {}, origin = {};
  // The loads in flight, and their pixels.
  Loading<N> images[STEP][READ][READ][IMAGES], sides[STEP][WRITTEN][WRITTEN][SIDES + 1];
  int read[STEP][READ][READ], written[STEP][WRITTEN][WRITTEN];

  DEVICE Walker(const DepthwiseParams& p) : p(p), lane(threadIdx.x) {
    u32 part = blockIdx.y;
    channel = (blockIdx.x * p.breadth.value + p.breadth.pop(lane)) * N;
    const u32 column = p.strips.pop(part) * (p.lanes - 2 * p.halo) + lane - p.halo;
    begin = part * p.block_rows, end = min(begin + p.block_rows, p.batch * p.period.value);
    const bool loads = lane < p.lanes && channel < p.channels && column != ~0u;
    owns = loads && lane - p.halo < p.lanes - 2 * p.halo;
    const auto within = [](bool exists, u32 x, const Size& size) { return exists && x < size.width ? x : NO_PIXEL; };
    UNROLLED(across, READ) read_columns[across] = within(loads, column * READ + across, p.read);
    UNROLLED(across, WRITTEN) written_columns[across] = within(owns, column * WRITTEN + across, p.written);
    const u32 own = own_channel();
    UNROLLED(tap, TAPS) EACH(i) weights[tap].at[i] = p.filter[(own + i) * TAPS + tap];
    if (HAS_BIAS) bias = load<N>(p.output.bias + own);
    prologue.read(p.prologue, own), sums.read(p.sums, own), input.read(p.input, own);
  }

  // Any, if the thread has none.
  DEVICE u32 own_channel() const { return min(channel, p.channels - N); }

  DEVICE void fetch(Loading<N>& loading, const First* image, u32 pitch, int pixel) const {
    const u32 at = pixel * pitch + channel;
    stream_if(pixel != NO_PIXEL, loading, image + at);
    // With one block on a multiprocessor, registers hold too little to hide the memory's latency.
    if (IS_GRADIENT && STRIDE == 1) {
      const u32 later = min(pixel + STEP * p.read.width, p.batch * p.read.height * p.read.width - 1);
      if (pixel != NO_PIXEL) prefetch(image + (later * pitch + own_channel()));
    }
  }

  DEVICE void fetch_images(RowCursor<READ>& cursor, u32 turn) {
    cursor.next(p, p.read, begin == 0 ? 0 : begin - 1, min(end + LAG, p.batch * p.period.value), read_columns,
                read[turn]);
    UNROLLED(down, READ) UNROLLED(across, READ) UNROLLED(index, IMAGES) {
      fetch(images[turn][down][across][index], p.prologue.images[index], p.prologue.pitches[index],
            read[turn][down][across]);
    }
  }

  DEVICE void fetch_sides(RowCursor<WRITTEN>& cursor, u32 turn) {
    cursor.next(p, p.written, begin, end, written_columns, written[turn]);
    UNROLLED(down, WRITTEN) UNROLLED(across, WRITTEN) UNROLLED(index, SIDES) {
      const First* const of_epilogue = index < GATE ? p.output.addend : p.output.gate;
      const First* const image = index < ADDEND     ? p.sums.images[index % 2]
                                 : index < OWN_SIDE ? of_epilogue
                                                    : p.input.images[0];
      const u32 pitch = index < ADDEND ? p.sums.pitches[index % 2] : index < OWN_SIDE ? p.channels : p.input.pitches[0];
      fetch(sides[turn][down][across][index], image, pitch, written[turn][down][across]);
    }
  }

  // Applies the prologue to a row, whose last pixels go to shared memory. With a stride, the others are the `firsts`.
  DEVICE void share(u32 row, u32 turn, u32 line, Pack<N> (&firsts)[READ]) {
    UNROLLED(down, READ) UNROLLED(across, READ) {
      const int pixel = read[turn][down][across];
      Pack<N> value = images[turn][down][across][0].get<First>();
      if constexpr (Prologue::RESULTS > 0) prologue.evaluate(p.prologue, {}, images[turn][down][across], &value);
      EACH(i) value.at[i] = pixel != NO_PIXEL ? value.at[i] : 0.0f;
      fits &= RangeCheck::admits<First>(value);
      if (IS_STORED)
        store_if(owns & pixel != NO_PIXEL & row - begin < end - begin, p.stored + (pixel * p.channels + channel),
                 value);
      if (across + 1 < READ) firsts[down] = value;
      else lines[line + down][threadIdx.x + p.breadth.value] = value;
    }
  }

  DEVICE void slide(u32 line, const Pack<N> (&firsts)[READ]) {
    UNROLLED(down, READ) {
      UNROLLED(row, 2) UNROLLED(across, 3) window[row][across] = window[row + 1][across];
      const Pack<N>* left = lines[line + down] + threadIdx.x;
      window[2][0] = *left;
      window[2][1] = READ == 1 ? left[p.breadth.value] : firsts[down];
      window[2][2] = left[(READ == 1 ? 2 : 1) * p.breadth.value];
    }
  }

  // Calls `visit(tap, value)` for the taps that reach one of the thread's results.
  template <typename Visit>
  DEVICE void for_each_tap(u32 down, u32 across, Visit visit) const {
    const auto place = [](u32 tap) { return !IS_GRADIENT ? tap : STRIDE == 1 ? 2 - tap : tap == 0 ? 2 : 1; };
    UNROLLED(row, 3) UNROLLED(column, 3) if (WRITTEN == 1 || (row % 2 != down && column % 2 != across)) {
      visit(row * 3 + column, window[place(row)][place(column)]);
    }
  }

  DEVICE void write(u32 turn, u32 down, u32 across) {
    const Loading<N>(&own)[SIDES + 1] = sides[turn][down][across];
    const int pixel = written[turn][down][across];
    const bool exists = pixel != NO_PIXEL;
    Pack<N> result = HAS_BIAS ? bias : splat<N>(0.0f), terms[SUMS + 1];
    for_each_tap(down, across, [&](u32 tap, const Pack<N>& value) {
      EACH(i) result.at[i] += value.at[i] * weights[tap].at[i];
    });
    if (HAS_ADDEND) result += own[ADDEND].get<First>();
    fits &= !exists | RangeCheck::admits<Result>(result);
    if (HAS_RELU) EACH(i) result.at[i] = relu(result.at[i]);
    if (HAS_GATE) EACH(i) result.at[i] = own[GATE].get<First>().at[i] > 0.0f ? result.at[i] : 0.0f;
    store_if(exists, p.output.values + (pixel * p.channels + channel), result);
    result = as_stored<Result>(result);
    if constexpr (TAKES_MOMENTS) {
      EACH(i) origin.at[i] = totals[2].at[0] == 0.0f ? result.at[i] : origin.at[i];
      totals[2].at[0] += exists;
      accumulate_moments(totals, result, origin, exists);
    } else {
      sums.evaluate(p.sums, result, own, terms);
      UNROLLED(index, SUMS) accumulate(totals[index], terms[index], exists);
    }
    if constexpr (HAS_WGRAD) {
      Pack<N> x = own[SIDE].get<First>();
      if constexpr (Input::RESULTS > 0) input.evaluate(p.input, {}, own + SIDE, &x);
      EACH(i) x.at[i] = exists ? x.at[i] : 0.0f;
      for_each_tap(down, across, [&](u32 tap, const Pack<N>& value) {
        EACH(i) totals[SUMS + tap].at[i] += value.at[i] * x.at[i];
      });
    }
  }

  DEVICE void walk() {
    RowCursor<READ> reading(p, p.read, begin - 1);
    RowCursor<WRITTEN> writing(p, p.written, begin - 1 - LAG);
    UNROLLED(turn, STEP) fetch_images(reading, turn), fetch_sides(writing, turn);
#pragma unroll 1
    for (u32 row = begin - 1, line = 0; row + 1 < end + LAG + 1; row += STEP, line ^= LINES / 2) {
      Pack<N> firsts[STEP][READ];
      UNROLLED(turn, STEP) share(row + turn, turn, line + turn * READ, firsts[turn]), fetch_images(reading, turn);
      __syncthreads();
      UNROLLED(turn, STEP) {
        slide(line + turn * READ, firsts[turn]);
        UNROLLED(down, WRITTEN) UNROLLED(across, WRITTEN) write(turn, down, across);
        fetch_sides(writing, turn);
      }
    }
    p.output.check.require(fits);
  }

  // Calls `take(total)`, in which `total(index)` is the block's sum of one of up to LINES totals, from FIRST on.
  template <u32 FIRST, u32 COUNT, typename Take>
  DEVICE void add_up(Take take) {
    __syncthreads();
    UNROLLED(index, COUNT) lines[index][threadIdx.x] = totals[FIRST + index];
    __syncthreads();
    const u32 pack = threadIdx.x - lane * p.breadth.value;
    const auto total = [&](u32 index) {
      Pack<N> total = {};
#pragma unroll 4
      for (u32 other = 0; other < p.lanes; ++other) total += lines[index][other * p.breadth.value + pack];
      return total;
    };
    if (lane < p.lanes && channel < p.channels) take(total);
  }

  DEVICE void write_moments() {
    __syncthreads();
    lines[0][threadIdx.x] = origin;
    __syncthreads();
    const Pack<N> common = lines[0][threadIdx.x + (p.halo - lane) * p.breadth.value];
    const float count = totals[2].at[0];
    if (count > 0.0f) EACH(i) {
      const float shift = origin.at[i] - common.at[i];
      totals[1].at[i] += shift * (2.0f * totals[0].at[i] + count * shift), totals[0].at[i] += count * shift;
    }
    add_up<0, SUMS>([&](auto total) {
      if (lane != 0) return;
      const Pack<N> deviations = total(0), squares = total(1), counts = total(2);
      EACH(i) p.parts.record(blockIdx.y, channel + i, counts.at[0], common.at[i], {{deviations.at[i], squares.at[i]}});
    });
  }

  template <u32 FIRST, u32 COUNT>
  DEVICE void write_totals() {
    add_up<FIRST, COUNT>([&](auto total) {
      for (u32 index = FIRST + lane; index < FIRST + COUNT; index += p.lanes) {
        const Pack<N> sums = total(index - FIRST);
        if (index < SUMS) store(p.parts.sums() + ((blockIdx.y * SUMS + index) * p.channels + channel), sums);
        else EACH(i) p.filter_sums[(blockIdx.y * p.channels + channel + i) * TAPS + index - SUMS] = sums.at[i];
      }
    });
  }
};

BOUNDED_KERNEL(fused_depthwise, DepthwiseParams, BLOCK, BLOCKS) {
  for (u32 at = threadIdx.x; at < sizeof(lines) / sizeof(Pack<N>); at += BLOCK) lines[0][at] = {};
  Walker walker(p);
  __syncthreads();
  walker.walk();
  constexpr u32 FIRST = TAKES_MOMENTS ? SUMS : 0, SPLIT = FIRST + LINES < TOTALS ? FIRST + LINES : TOTALS;
  if constexpr (TAKES_MOMENTS) walker.write_moments();
  if constexpr (FIRST < SPLIT) walker.write_totals<FIRST, SPLIT - FIRST>();
  if constexpr (SPLIT < TOTALS) walker.write_totals<SPLIT, TOTALS - SPLIT>();
}
