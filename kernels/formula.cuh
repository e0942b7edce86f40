// Evaluates a formula over strided operands.
//
// The host defines INPUTS, COORDINATES, CONSTANTS, RESULTS, LOOPS and `evaluate` before this text, and BF16_INPUTS and
// BF16_RESULTS with one bit for each. Constants are arguments, so that a new batch size or momentum compiles nothing.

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
    if (index < INPUTS) return BF16_INPUTS >> index & 1 ? input<N, bf16>(index, offset) : input<N, float>(index, offset);
    Pack<N> coordinates;
    EACH(i) coordinates.at[i] = offset + i * steps[index];
    return coordinates;
  }

  template <int N>
  DEVICE Results<N> at(const Offsets& offsets) const {
    Pack<N> operands[OPERANDS];
#pragma unroll
    for (int index = 0; index < OPERANDS - 1; ++index) operands[index] = operand<N>(index, offsets.of[index]);
    Results<N> results;
    EACH(i) {
      float x[OPERANDS], y[RESULTS];
#pragma unroll
      for (int index = 0; index < OPERANDS - 1; ++index) x[index] = operands[index].at[i];
      evaluate(x, constants, y);
#pragma unroll
      for (int result = 0; result < RESULTS; ++result) results.of[result].at[i] = y[result];
    }
    return results;
  }
};
