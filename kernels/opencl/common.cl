// What every kernel shares. The host puts this text before each source, and before that it defines GROUP, the
// work-items of a work-group; WIDTH, the 1 or 4 neighbouring elements that move in one access, a pack; and HALVES,
// whether any value is stored in fp16. Arithmetic is always in f32.
//
// Everything is OpenCL C 1.2. A kernel takes its buffers, and then one struct of 32-bit fields, which
// rust/opencl/src/kernels packs in order. No shape is ever compiled in. Every value has fewer than 2^31 elements.

#define DEVICE inline static __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define UNROLLED(i, count) _Pragma("unroll") for (uint i = 0; i < (count); ++i)
#define SYNCHRONISE() barrier(CLK_LOCAL_MEM_FENCE)

// A value is a buffer and an offset in units of 256 bytes, whose top bit marks fp16. One that is SHARED may be the
// memory of an output.
#define IN(name) global const float *restrict name##_buffer, uint name##_offset
#define SHARED(name) global const float *name##_buffer, uint name##_offset
#define OUT(name) global float *name##_buffer, uint name##_offset
#define START(name) (name##_buffer + (size_t)(name##_offset & 0x7fffffff) * 64)

// A value that may be in fp16.
typedef struct {
  global float *start;
  bool is_half;
} Value;

DEVICE Value value_at(global const float *start, uint offset) {
  const Value value = {(global float *)start, HALVES && offset >> 31};
  return value;
}

#define VALUE(name) value_at(START(name), name##_offset)

// The host cuts a long kernel into several launches, each with an offset.
DEVICE uint group_index(void) { return (uint)get_group_id(0) + (uint)(get_global_offset(0) / GROUP); }

DEVICE uint local_index(void) { return (uint)get_local_id(0); }

DEVICE uint item_index(void) { return (uint)get_global_id(0); }

// Whether an index that is stored as a float may become an address.
DEVICE bool is_below(float index, uint limit) {
  return index > -1.0f && index < 4294967296.0f && (uint)fabs(index) < limit;
}

// An index for which `is_below` holds.
DEVICE uint truncated(float index) { return (uint)fabs(index); }

// Division by a multiplication and a shift, for numbers below 2^31.
typedef struct {
  uint value, multiplier, shift;
} Divisor;

DEVICE uint divide(uint number, Divisor by) { return (mul_hi(number, by.multiplier) + number) >> by.shift; }

// Divides the number in place, and returns the remainder.
DEVICE uint pop(uint *number, Divisor by) {
  const uint whole = *number;
  *number = divide(whole, by);
  return whole - *number * by.value;
}

// How a window moves along one spatial axis.
typedef struct {
  Divisor input, output, window, stride;
  uint pad, dilation;
} Axis;

#if WIDTH == 4
typedef float4 Pack;
#define EACH_LANE(DO) DO(0, .x) DO(1, .y) DO(2, .z) DO(3, .w)
#define ALL all
#define load_halves vloada_half4
#define store_halves vstorea_half4_rte
#else
typedef float Pack;
#define EACH_LANE(DO) DO(0, )
#define ALL (bool)
#define load_halves vload_half
#define store_halves vstore_half_rte
#endif

#define ZEROS ((Pack)(0.0f))

DEVICE Pack load(Value from, uint index) {
  if (from.is_half) return load_halves(0, (global const half *)from.start + index);
  return *(global const Pack *)(from.start + index);
}

DEVICE float load_one(Value from, uint index) {
  return from.is_half ? vload_half(index, (global const half *)from.start) : from.start[index];
}

DEVICE Pack load_strided(Value from, uint first, uint step) {
  Pack values;
#define LOAD(lane, of) values of = load_one(from, first + lane * step);
  EACH_LANE(LOAD)
#undef LOAD
  return values;
}

// For values that are always f32.
DEVICE void store(global float *address, Pack values) { *(global Pack *)address = values; }

// NaN stays NaN. Both serve floats and vectors.
#define RELU(Type, x) ((x) < (Type)(0.0f) ? (Type)(0.0f) : (x))
#define GATED(Type, x, gate) ((gate) > (Type)(0.0f) ? (x) : (Type)(0.0f))

// A device without denormal numbers still stores their bits, which count units of 2^-149. So the logarithm of a tiny
// probability is Caffe's there too.
DEVICE float exp_over(float x, float divisor) {
  const float quotient = exp(x) / divisor;
#ifdef FLUSHES_DENORMALS
  // The factor is 2^149 / e^64.
  if (quotient == 0.0f) return as_float((uint)rint(exp(x + 64.0f) / divisor * 1.14451773e+17f));
#endif
  return quotient;
}

DEVICE float logarithm(float x) {
#ifdef FLUSHES_DENORMALS
  if (as_uint(x) < as_uint(FLT_MIN)) return log((float)as_uint(x)) - 149.0f * M_LN2_F;
#endif
  return log(x);
}

typedef struct {
  Divisor channel_stride, channels;
  uint has_bias, has_addend, has_relu, has_gate;
  // What to report of a result that fp16 cannot hold.
  uint overflow;
} Epilogue;

// A result and its epilogue. With a bias, a pack must be neighbouring channels.
typedef struct {
  Value values, bias, addend, gate;
  global float *fault;
  Epilogue epilogue;
} Output;

#define OUTPUT_PARAMETERS OUT(result), SHARED(bias), SHARED(addend), SHARED(gate), OUT(fault), const Epilogue epilogue
#define OUTPUT {VALUE(result), VALUE(bias), VALUE(addend), VALUE(gate), START(fault), epilogue}

// Only a run's first fault is kept. Returns whether this is that.
DEVICE bool report(global float *fault, uint code) {
  return atomic_cmpxchg((volatile global uint *)fault, 0, code) == 0;
}

// Defines `put`, which stores a result, and `finish`, which first applies the epilogue.
#define DEFINE_FINISH(put, finish, Type, load, store_halves, ALL)                                  \
  DEVICE void put(const Output *output, uint index, Type result) {                                 \
    if (output->values.is_half) {                                                                  \
      if (!ALL(fabs(result) < (Type)(65520.0f))) report(output->fault, output->epilogue.overflow); \
      store_halves(result, 0, (global half *)output->values.start + index);                        \
    } else {                                                                                       \
      *(global Type *)(output->values.start + index) = result;                                     \
    }                                                                                              \
  }                                                                                                \
  DEVICE void finish(const Output *output, uint index, Type result) {                              \
    if (output->epilogue.has_bias) {                                                               \
      uint rest = divide(index, output->epilogue.channel_stride);                                  \
      result += load(output->bias, pop(&rest, output->epilogue.channels));                         \
    }                                                                                              \
    if (output->epilogue.has_addend) result += load(output->addend, index);                        \
    if (output->epilogue.has_relu) result = RELU(Type, result);                                    \
    if (output->epilogue.has_gate) result = GATED(Type, result, load(output->gate, index));        \
    put(output, index, result);                                                                    \
  }

DEFINE_FINISH(put, finish, Pack, load, store_halves, ALL)
DEFINE_FINISH(put_one, finish_one, float, load_one, vstore_half_rte, (bool))

// Defines a function that all work-items call, and that gives each the fold over its `lanes` of them, which lie
// `spacing` apart. `scratch` has room for GROUP values. The order is fixed.
#define DEFINE_FOLD(name, Type, FOLD)                                                         \
  DEVICE Type name(Type own, uint lanes, uint spacing, local Type *scratch) {                 \
    const uint at = local_index(), lane = at / spacing & (lanes - 1);                         \
    scratch[at] = own;                                                                        \
    SYNCHRONISE();                                                                            \
    for (uint distance = lanes / 2; distance > 0; distance /= 2) {                            \
      if (lane < distance) scratch[at] = FOLD(scratch[at], scratch[at + distance * spacing]); \
      SYNCHRONISE();                                                                          \
    }                                                                                         \
    own = scratch[at - lane * spacing];                                                       \
    SYNCHRONISE();                                                                            \
    return own;                                                                               \
  }

#define SUM(a, b) ((a) + (b))

// The same for floats and a whole work-group, on a device with subgroups. It needs two barriers, not ten.
#define DEFINE_SUBGROUP_FOLD(name, FOLD, over_subgroup)                                          \
  DEVICE float name(float own, uint lanes, uint spacing, local float *scratch) {                 \
    own = over_subgroup(own);                                                                    \
    if (get_sub_group_local_id() == 0) scratch[get_sub_group_id()] = own;                        \
    SYNCHRONISE();                                                                               \
    own = scratch[0];                                                                            \
    for (uint other = 1; other < get_num_sub_groups(); ++other) own = FOLD(own, scratch[other]); \
    SYNCHRONISE();                                                                               \
    return own;                                                                                  \
  }
