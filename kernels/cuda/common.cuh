// What every kernel shares. The host puts this text before each source: NVRTC comes with no headers.
//
// Each kernel takes one struct, which rust/cuda/src/kernels packs field by field. No shape is ever compiled in.
// Use `#pragma unroll` only on loops of a constant length: NVRTC 13.0 can drop the remainder of any other.
// The host defines the element types of a step's operands before this text, each as `float` or `half`: First and
// Second for its inputs, Result, and Bias, Addend and Gate for its epilogue. IS_FP16 says whether `half` is
// fp16 or bf16. WIDE is how many elements of the narrowest type fill 16 bytes.
// Every value has fewer than 2^31 elements and starts at a multiple of 16 bytes.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 BLOCK = 256;
constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr u32 MAX_AXES = 32;
constexpr float LOWEST = -3.402823466e38f;

#define DEVICE __device__ __forceinline__

// Programmatic dependent launch: from compute capability 9.0 on, a kernel starts before those that it depends on have
// finished, which hides the launch. It must call this before it touches global memory, and before it returns.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Begins a kernel that awaits earlier ones by itself. The bounds are those of `__launch_bounds__`.
#define EAGER_KERNEL(name, Params, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Params p)

#define BOUNDED_KERNEL(name, Params, ...)   \
  DEVICE void name##_body(const Params& p); \
  EAGER_KERNEL(name, Params, __VA_ARGS__) { \
    await_earlier_kernels();                \
    name##_body(p);                         \
  }                                         \
  DEVICE void name##_body(const Params& p)

#define KERNEL(name, Params) BOUNDED_KERNEL(name, Params, BLOCK)

// `name_1` and `name_wide`, whose threads take one element and WIDE neighbouring ones.
#define PACKED_KERNELS(name, Params)       \
  KERNEL(name##_1, Params) { name<1>(p); } \
  KERNEL(name##_wide, Params) { name<WIDE>(p); }

DEVICE u32 thread_index() { return blockIdx.x * BLOCK + threadIdx.x; }

DEVICE float minus_infinity() { return __int_as_float(0xff800000); }

// Whether an index that is stored as a float may become an address.
DEVICE bool is_below(float index, u32 limit) { return index > -1.0f && __float2uint_rz(index) < limit; }

// Division by a multiplication and a shift, for numbers below 2^31.
struct Divisor {
  u32 value, multiplier, shift;

  DEVICE u32 divide(u32 number) const { return (__umulhi(number, multiplier) + number) >> shift; }

  // Divides the number in place, and returns the remainder.
  DEVICE u32 pop(u32& number) const {
    const u32 whole = number;
    number = divide(whole);
    return whole - number * value;
  }
};

// The number in the low or the high 16 bits of a word.
DEVICE float from_half_bits(u32 word, bool is_high) {
  if constexpr (!IS_FP16) return __uint_as_float(is_high ? word & 0xffff0000u : word << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(is_high ? word >> 16 : word)));
  return value;
}

// All arithmetic is on floats.
struct half {
  u16 bits;

  DEVICE operator float() const { return from_half_bits(bits, false); }
};

DEVICE u32 to_half_bits(float value) {
  const u32 bits = __float_as_uint(value);
  if constexpr (!IS_FP16) return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  u16 rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  return rounded;
}

// Two roundings to the nearest, in one word.
DEVICE u32 to_half_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (IS_FP16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_half_bits(high) << 16 | to_half_bits(low);
#endif
}

// Neighbouring elements that move in one access.
template <int N, typename T = float>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T at[N];
};

#define UNROLLED(i, count) _Pragma("unroll") for (u32 i = 0; i != (count); ++i)
#define EACH(i) UNROLLED(i, N)

template <int N>
DEVICE Pack<N>& operator+=(Pack<N>& total, const Pack<N>& terms) {
  EACH(i) total.at[i] += terms.at[i];
  return total;
}

template <int N>
DEVICE Pack<N> operator+(Pack<N> a, const Pack<N>& b) {
  return a += b;
}

template <int N, typename T>
DEVICE Pack<N, T> load(const T* address) {
  return *reinterpret_cast<const Pack<N, T>*>(address);
}

template <int N, typename T>
DEVICE void store(T* address, Pack<N, T> values) {
  *reinterpret_cast<Pack<N, T>*>(address) = values;
}

// A load in flight, as raw bits. Converting them would stall, so that waits until all loads have been issued.
template <int N>
struct Loading {
  u32 words[N] = {};

  template <typename T>
  DEVICE void start(const T* address) {
    constexpr u32 WORDS = N * sizeof(T) / 4;
    if constexpr (WORDS == 0) {
      words[0] = address->bits;
    } else {
      const Pack<WORDS, u32> loaded = load<WORDS>(reinterpret_cast<const u32*>(address));
      UNROLLED(word, WORDS) words[word] = loaded.at[word];
    }
  }

  template <typename T>
  DEVICE Pack<N> get() const {
    Pack<N> values;
    EACH(i) values.at[i] = sizeof(T) == 4 ? __uint_as_float(words[i]) : from_half_bits(words[i / 2], i % 2);
    return values;
  }
};

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Keeps the compiler from putting off the loads before it until their values are needed.
DEVICE void all_loads_started() { asm volatile("" ::: "memory"); }

template <int N>
DEVICE Pack<N> load(const half* address) {
  Loading<N> loading;
  loading.start(address);
  return loading.template get<half>();
}

template <int N>
DEVICE void store(half* address, Pack<N> values) {
  if constexpr (N == 1) {
    address->bits = to_half_bits(values.at[0]);
  } else {
    Pack<N / 2, u32> pairs;
    EACH(i) if (i % 2) pairs.at[i / 2] = to_half_pair(values.at[i - 1], values.at[i]);
    store(reinterpret_cast<u32*>(address), pairs);
  }
}

// The values as they read once they are stored as T. Moments and sums must be of these: BatchNorm and its gradient
// subtract them from the stored image, and would leave the rounding's share behind.
template <typename T, int N>
DEVICE Pack<N> as_stored(Pack<N> values) {
  if constexpr (sizeof(T) == 2 && N == 1) {
    values.at[0] = from_half_bits(to_half_bits(values.at[0]), false);
  } else if constexpr (sizeof(T) == 2) {
    EACH(i) if (i % 2) {
      const u32 pair = to_half_pair(values.at[i - 1], values.at[i]);
      values.at[i - 1] = from_half_bits(pair, false), values.at[i] = from_half_bits(pair, true);
    }
  }
  return values;
}

template <int N>
DEVICE Pack<N> splat(float value) {
  Pack<N> values;
  EACH(i) values.at[i] = value;
  return values;
}

// NaN stays NaN.
DEVICE float relu(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#else
  return x < 0.0f ? 0.0f : x;
#endif
}

DEVICE float warp_sum(float value) {
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

DEVICE float warp_max(float value) {
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Every value is checked as it becomes fp16. Later would be too late, since ReLU and pooling can hide an infinity.
struct RangeCheck {
  // In host memory. Null while a kernel is only timed.
  volatile u64* fault;
  // What it gets, unless an earlier step has overflowed.
  u64 report;

  template <typename T, int N>
  static DEVICE bool admits(const Pack<N>& values) {
    bool fits = true;
    if constexpr (IS_FP16 && sizeof(T) == 2) EACH(i) fits &= fabsf(values.at[i]) < 65520.0f;
    return fits;
  }

  DEVICE void require(bool fits) const {
    if (!fits && fault && *fault == 0) *fault = report;
  }

  template <typename T, int N>
  DEVICE void of(const Pack<N>& values) const {
    require(admits<T>(values));
  }
};

// What an epilogue reads beside each result.
template <int N>
struct SideInputs {
  Loading<N> addend, gate;
};

// A result and its epilogue. Absent operands are null. With a bias, a pack must be neighbouring channels.
struct Output {
  Result* values;
  const Bias* bias;
  const Addend* addend;
  const Gate* gate;
  RangeCheck check;
  Divisor channel_stride, channels;
  u32 has_relu;
  // In a view, the elements between one pixel's channels and the next's: of the values, the addend and the gate.
  u32 gap, addend_gap, gate_gap;

  // Where an element lies, by its index in a dense image.
  DEVICE u32 spread(u32 index, u32 gap) const { return gap ? index + channels.divide(index) * gap : index; }

  template <int N>
  DEVICE SideInputs<N> fetch(u32 index) const {
    SideInputs<N> side_inputs;
    if (addend) side_inputs.addend.start(addend + spread(index, addend_gap));
    if (gate) side_inputs.gate.start(gate + spread(index, gate_gap));
    return side_inputs;
  }

  // Applies the addend, ReLU and the gate to a result that has its bias, and stores it. Returns it as stored.
  template <int N>
  DEVICE Pack<N> complete(u32 index, Pack<N> result, const SideInputs<N>& side_inputs) const {
    if (addend) result += side_inputs.addend.template get<Addend>();
    check.of<Result>(result);
    if (has_relu) EACH(i) result.at[i] = relu(result.at[i]);
    const Pack<N> gates = side_inputs.gate.template get<Gate>();
    if (gate) EACH(i) result.at[i] = gates.at[i] > 0.0f ? result.at[i] : 0.0f;
    store(values + spread(index, gap), result);
    return as_stored<Result>(result);
  }

  template <int N>
  DEVICE void finish(u32 index, Pack<N> result) const {
    const SideInputs<N> side_inputs = fetch<N>(index);
    if (bias) {
      u32 rest = channel_stride.divide(index);
      result += load<N>(bias + channels.pop(rest));
    }
    complete(index, result, side_inputs);
  }
};

// How a window moves along one spatial axis.
struct Axis {
  Divisor input, output, kernel, stride;
  u32 pad, dilation;
};
