// Channels-last pooling and its gradient. A work-item takes a pack of channels of one pixel.
//
// The host defines METHOD, IS_GRADIENT, and SPAN: the most positions that a work-item visits along an axis, or 0 if
// they are many. A known bound unrolls the loops, so that all loads are in flight at once.

#define MAXIMUM 0
#define AVERAGE 1
#define STOCHASTIC 2

#define NO_ARGMAX 0
#define BYTES 1

typedef struct {
  uint packs;
  // NO_ARGMAX, BYTES, or else floats.
  uint argmax_kind;
  Divisor channels;
  Axis rows, columns;
} PoolParams;

#if WIDTH == 4
typedef uchar4 Bytes;
#define TO_BYTES convert_uchar4
#define FROM_BYTES convert_float4
#else
typedef uchar Bytes;
#define TO_BYTES convert_uchar
#define FROM_BYTES convert_float
#endif

// Positions along one axis, and the tap at the first.
typedef struct {
  uint begin, length, first_tap;
} Span;

// To spare branches, a position beyond a span may be visited too, as the last one again, with `is_real` false.
#if SPAN > 0
#define EACH_POSITION(BODY)                                                              \
  if (rows.length > 0 && columns.length > 0) UNROLLED(y, SPAN) UNROLLED(x, SPAN) {       \
    const uint down = min(y, rows.length - 1), across = min(x, columns.length - 1);      \
    const bool is_real = (y < rows.length) & (x < columns.length);                       \
    BODY                                                                                 \
  }
#else
#define EACH_POSITION(BODY)                                                                                       \
  for (uint down = 0; down < rows.length; ++down) for (uint across = 0; across < columns.length; ++across) {      \
    const bool is_real = true;                                                                                    \
    BODY                                                                                                          \
  }
#endif

// This axis's factor in the divisor of an average: padding counts, what lies beyond it does not.
DEVICE float averaged(Axis axis, uint output) {
  const uint start = output * axis.stride.value, padded = axis.input.value + 2 * axis.pad;
  return start < padded ? min(padded - start, axis.window.value) : 1;
}

#if !IS_GRADIENT

// The part of the input under one window.
DEVICE Span covered(Axis axis, uint output) {
  const uint start = output * axis.stride.value, begin = max(start, axis.pad);
  const uint end = min(start + axis.window.value, axis.input.value + axis.pad);
  const Span span = {begin - axis.pad, max(end, begin) - begin, begin - start};
  return span;
}

KERNEL pool(OUTPUT_PARAMETERS, OUT(argmax), IN(input), IN(fractions), const PoolParams p) {
  const uint pack = item_index();
  if (pack >= p.packs) return;
  uint item = pack * WIDTH;
  const uint channel = pop(&item, p.channels), column = pop(&item, p.columns.output), row = pop(&item, p.rows.output);
  const Span rows = covered(p.rows, row), columns = covered(p.columns, column);
  const uint width = p.columns.input.value, corner = (item * p.rows.input.value + rows.begin) * width + columns.begin;
#define VALUES load(VALUE(input), (corner + down * width + across) * p.channels.value + channel)
#define TAP ((Pack)((float)((rows.first_tap + down) * p.columns.window.value + columns.first_tap + across)))

  const Pack none = (Pack)((float)p.rows.window.value * (float)p.columns.window.value);
  Pack argmax = none, result = (Pack)(METHOD == MAXIMUM ? -FLT_MAX : 0.0f);
#if METHOD == MAXIMUM
  // A repeated element is never greater.
  EACH_POSITION(const Pack values = VALUES; argmax = values > result ? TAP : argmax;
                result = values > result ? values : result;)
#else
  EACH_POSITION(const Pack values = VALUES; result += is_real ? values : ZEROS;)
#endif
#if METHOD == AVERAGE
  result /= averaged(p.rows, row) * averaged(p.columns, column);
#elif METHOD == STOCHASTIC
  const Pack thresholds = load(VALUE(fractions), pack * WIDTH) * result;
  Pack running = ZEROS;
  result = ZEROS;
  EACH_POSITION(const Pack values = VALUES; running += values;
                result = argmax == none && running >= thresholds ? values : result;
                argmax = argmax == none && running >= thresholds ? TAP : argmax;)
#endif

  const Output output = OUTPUT;
  finish(&output, pack * WIDTH, result);
  if (p.argmax_kind == BYTES) ((global Bytes *)START(argmax))[pack] = TO_BYTES(argmax);
  else if (p.argmax_kind != NO_ARGMAX) store(START(argmax) + pack * WIDTH, argmax);
}

#else

// The windows that cover one input position. Its tap falls by the stride from each to the next.
DEVICE Span covering(Axis axis, uint input) {
  const uint padded = input + axis.pad;
  const uint begin = padded < axis.window.value ? 0 : divide(padded - axis.window.value, axis.stride) + 1;
  const uint end = min(divide(padded, axis.stride) + 1, axis.output.value);
  const Span span = {begin, max(end, begin) - begin, padded - begin * axis.stride.value};
  return span;
}

KERNEL pool_gradient(OUTPUT_PARAMETERS, IN(argmax), IN(gradient), const PoolParams p) {
  if (item_index() >= p.packs) return;
  uint item = item_index() * WIDTH;
  const uint channel = pop(&item, p.channels), column = pop(&item, p.columns.input), row = pop(&item, p.rows.input);
  const Span rows = covering(p.rows, row), columns = covering(p.columns, column);
  const uint width = p.columns.output.value, corner = (item * p.rows.output.value + rows.begin) * width + columns.begin;
#define INDEX ((corner + down * width + across) * p.channels.value + channel)
#define TAP                                                                            \
  (float)((rows.first_tap - down * p.rows.stride.value) * p.columns.window.value + \
          columns.first_tap - across * p.columns.stride.value)
#define ADD_WHERE(argmax) \
  const Pack values = load(VALUE(gradient), INDEX); sum += argmax == (Pack)(is_real ? TAP : NAN) ? values : ZEROS;

  Pack sum = ZEROS;
#if METHOD == AVERAGE
  EACH_POSITION(const float size = averaged(p.rows, rows.begin + down) * averaged(p.columns, columns.begin + across);
                const Pack values = load(VALUE(gradient), INDEX); sum += is_real ? values * (1.0f / size) : ZEROS;)
#else
  if (p.argmax_kind == BYTES) {
    EACH_POSITION(ADD_WHERE(FROM_BYTES(*(global const Bytes *)((global const uchar *)START(argmax) + INDEX))))
  } else {
    EACH_POSITION(ADD_WHERE(load(VALUE(argmax), INDEX)))
  }
#endif
  const Output output = OUTPUT;
  finish(&output, item_index() * WIDTH, sum);
}

#endif
