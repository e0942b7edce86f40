// Evaluates a formula over strided operands.
//
// The host defines INPUTS, COORDINATES, CONSTANTS, RESULTS, LOOPS and `evaluate` before this text, and HALF_INPUTS and
// HALF_RESULTS with one bit for each. CHANNEL_INPUTS marks those that may be the same for all pixels. A thread
// of a column kernel has COLUMN_BATCH packs in flight. Constants are arguments, so that a new batch size or
// momentum compiles nothing.

// The inputs, then the coordinates, whose offset is their value, then the output.
constexpr int OPERANDS = INPUTS + COORDINATES + 1;

struct Offsets {
  u32 of[OPERANDS];
};

// Nested loops, innermost first. They count packs, not elements.
struct Loops {
  u32 turns, depth;
  Divisor sizes[LOOPS];
  u32 strides[LOOPS][OPERANDS];

  DEVICE Offsets advance(Offsets offsets, u32 turn) const {
#pragma unroll
    for (int loop = 0; loop < LOOPS; ++loop) {
      if (loop >= depth) break;
      const u32 position = loop + 1 == depth ? turn : sizes[loop].pop(turn);
#pragma unroll
      for (int operand = 0; operand < OPERANDS; ++operand) offsets.of[operand] += position * strides[loop][operand];
    }
    return offsets;
  }
};

template <int N>
struct Results {
  Pack<N> of[RESULTS];
};

// The arrays have a spare element, because C++ has no empty ones.
struct Formula {
  const void* inputs[INPUTS + 1];
  float constants[CONSTANTS + 1];
  // The distance between the elements of a pack.
  u32 steps[OPERANDS];

  template <int N, typename T>
  DEVICE Pack<N> input(int index, u32 offset) const {
    const T* first = static_cast<const T*>(inputs[index]) + offset;
    const u32 step = steps[index];
    if (N == 1 || step == 1) return load<N>(first);
    if (step == 0) return splat<N>(*first);
    Pack<N> values;
    EACH(i) values.at[i] = first[i * step];
    return values;
  }

  template <int N>
  DEVICE Pack<N> operand(int index, u32 offset) const {
    if (index < INPUTS)
      return HALF_INPUTS >> index & 1 ? input<N, half>(index, offset) : input<N, float>(index, offset);
    Pack<N> coordinates;
    EACH(i) coordinates.at[i] = offset + i * steps[index];
    return coordinates;
  }

  template <int N>
  DEVICE Results<N> at(const Offsets& offsets) const {
    Pack<N> operands[OPERANDS];
    UNROLLED(index, OPERANDS - 1) operands[index] = operand<N>(index, offsets.of[index]);
    return of(operands);
  }

  template <int N>
  DEVICE Results<N> of(const Pack<N> (&operands)[OPERANDS]) const {
    Results<N> results;
    EACH(i) {
      float x[OPERANDS], y[RESULTS];
      UNROLLED(index, OPERANDS - 1) x[index] = operands[index].at[i];
      evaluate(x, constants, y);
      UNROLLED(result, RESULTS) results.of[result].at[i] = y[result];
    }
    return results;
  }
};

// For column kernels: a formula down one pack of channels of channels-last images. Per-channel
// inputs are read and combined only once.
struct Column {
  static constexpr int N = 4;

  static DEVICE bool is_fixed(u32 index) { return CHANNEL_INPUTS >> index & 1; }

  static DEVICE bool is_half(u32 index) { return HALF_INPUTS >> index & 1; }

  // The packs of one pixel.
  struct Pixel {
    Loading<N> of[OPERANDS];
  };

  // The pitches are each operand's, from one row to the next.
  DEVICE Column(const Formula& formula, const u32* pitches, u32 column)
      : formula(formula), pitches(pitches), column(column), fixed(start(0, true)) {}

  DEVICE u32 offset(u32 operand, u32 row) const { return row * pitches[operand] + column * N; }

  DEVICE Pixel start(u32 row, bool of_fixed = false) const {
    Pixel pixel;
    UNROLLED(index, INPUTS) if (is_fixed(index) == of_fixed) {
      if (is_half(index)) pixel.of[index].start(static_cast<const half*>(formula.inputs[index]) + offset(index, row));
      else pixel.of[index].start(static_cast<const float*>(formula.inputs[index]) + offset(index, row));
    }
    return pixel;
  }

  DEVICE Results<N> results(const Pixel& pixel) const {
    Pack<N> operands[OPERANDS] = {};
    UNROLLED(index, INPUTS) {
      const Loading<N>& operand = (is_fixed(index) ? fixed : pixel).of[index];
      operands[index] = is_half(index) ? operand.get<half>() : operand.get<float>();
    }
    return formula.of(operands);
  }

  const Formula& formula;
  const u32* const pitches;
  const u32 column;
  const Pixel fixed;
};
