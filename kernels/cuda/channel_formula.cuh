// A formula that is fused into another step, on channels-last images and numbers for each channel.
//
// The host defines it as a struct with its counts of RESULTS, IMAGES and CHANNEL_INPUTS, a bit in SCALARS for each of
// the last that is a single number, and `evaluate`. One that is absent has no results.

struct FormulaOperands {
  const First* images[2];
  const float* channel_inputs[12];
  // From one pixel of an image to the next.
  u32 pitches[2];
  float constants[8];
};

// The formula on N channels.
template <typename Formula, int N = 4>
struct OnChannels {
  // The arrays have a spare element, because C++ has no empty ones.
  Pack<N> inputs[Formula::CHANNEL_INPUTS + 1];

  // Makes this the channel with index `i`.
  DEVICE void read_one(const FormulaOperands& operands, u32 i, u32 channel) {
    UNROLLED(index, Formula::CHANNEL_INPUTS)
      inputs[index].at[i] = operands.channel_inputs[index][Formula::SCALARS >> index & 1 ? 0 : channel];
  }

  DEVICE void read(const FormulaOperands& operands, u32 channel) {
    UNROLLED(index, Formula::CHANNEL_INPUTS) {
      const float* input = operands.channel_inputs[index];
      inputs[index] = Formula::SCALARS >> index & 1 ? splat<N>(*input) : load<N>(input + channel);
    }
  }

  // For the channel with index `i`.
  DEVICE void evaluate(const FormulaOperands& operands, u32 i, float own, const float* images, float* results) const {
    float of_channel[Formula::CHANNEL_INPUTS + 1];
    UNROLLED(index, Formula::CHANNEL_INPUTS) of_channel[index] = inputs[index].at[i];
    Formula::evaluate(own, images, of_channel, operands.constants, results);
  }

  // `own` is the result of the step that the formula follows, if any.
  DEVICE void evaluate(const FormulaOperands& operands, const Pack<N>& own, const Loading<N>* images,
                       Pack<N>* results) const {
    Pack<N> pixels[Formula::IMAGES + 1];
    UNROLLED(index, Formula::IMAGES) pixels[index] = images[index].template get<First>();
    EACH(i) {
      float of_images[Formula::IMAGES + 1], y[Formula::RESULTS + 1];
      UNROLLED(index, Formula::IMAGES) of_images[index] = pixels[index].at[i];
      evaluate(operands, i, own.at[i], of_images, y);
      UNROLLED(result, Formula::RESULTS) results[result].at[i] = y[result];
    }
  }
};

// A load without a branch, which leaves L1 to the numbers for each channel.
template <typename T>
DEVICE void stream_if(bool condition, Loading<4>& loading, const T* address) {
  u32(&words)[4] = loading.words;
  if constexpr (sizeof(T) == 4) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(address), "r"(u32(condition)));
  } else {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];}"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(address), "r"(u32(condition)));
  }
}

// A store without a branch, which would keep a thread's packs from overlapping.
template <bool IS_SHARED = false, typename T>
DEVICE void store_if(bool is_due, T* address, const Pack<4>& values) {
  const float(&at)[4] = values.at;
#define STORE(instruction, operands, ...)                                                                    \
  if constexpr (IS_SHARED)                                                                                   \
    asm volatile("{.reg .pred due; setp.ne.u32 due, %0, 0; @due st.shared" instruction " [%1], " operands ";}" \
                 ::"r"(u32(is_due)), "r"(u32(__cvta_generic_to_shared(address))), __VA_ARGS__ : "memory");    \
  else                                                                                                       \
    asm volatile("{.reg .pred due; setp.ne.u32 due, %0, 0; @due st.global" instruction " [%1], " operands ";}" \
                 ::"r"(u32(is_due)), "l"(address), __VA_ARGS__)
  if constexpr (sizeof(T) == 4) {
    STORE(".v4.f32", "{%2, %3, %4, %5}", "f"(at[0]), "f"(at[1]), "f"(at[2]), "f"(at[3]));
  } else {
    STORE(".v2.u32", "{%2, %3}", "r"(to_half_pair(at[0], at[1])), "r"(to_half_pair(at[2], at[3])));
  }
#undef STORE
}

// Where there is no pixel, a load leaves what its registers held, and sums leave out what comes of that.
constexpr int NO_PIXEL = -1;

DEVICE void accumulate(Pack<4>& total, const Pack<4>& terms, bool condition) {
  UNROLLED(i, 4)
    asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p add.f32 %0, %0, %1;}"
        : "+f"(total.at[i])
        : "f"(terms.at[i]), "r"(u32(condition)));
}

// Adds to the sums of deviations, and of their squares.
DEVICE void accumulate_moments(Pack<4>* totals, const Pack<4>& values, const Pack<4>& origin, float weight) {
  UNROLLED(i, 4) {
    const float deviation = (values.at[i] - origin.at[i]) * weight;
    totals[0].at[i] += deviation, totals[1].at[i] += deviation * deviation;
  }
}
