// Channels-last convolution, its gradients and matrix products, as a tiled product whose operands are gathered.
//
//   PASS         rows           columns         depth
//   FORWARD      output pixels  filters         taps x channels
//   DGRAD        input pixels   channels        taps x filters
//   WGRAD        filters        taps x channels output pixels
//   TRANSPOSED   a matrix product whose operands are both transposed
//
// A work-group takes a tile of TILE_ROWS x TILE_COLUMNS through the depth, TILE_DEPTH at a time. While it multiplies one
// buffer of local memory, the loads for the other are in flight. A work-item keeps ITEM_ROWS x ITEM_COLUMNS sums in
// registers. With several SLICES, so many work-items share those sums, each for a part of the tile's depth.
//
// A strided dgrad takes the pixels of each phase of the stride apart, and so visits only the taps that reach them.

#define FORWARD 0
#define DGRAD 1
#define WGRAD 2
#define TRANSPOSED 3

// One spatial axis.
typedef struct {
  // The pixels of the product, in one phase, and of the image that is gathered.
  Divisor pixels;
  uint source;
  // In that image, from pixel to pixel and from tap to tap. The latter may be negative, and wraps.
  uint stride, tap_stride, pad;
  // The most taps of a phase. Some phases have one fewer, or none.
  Divisor taps, fewer_taps;
  // For dgrad: the convolution's stride, its window and dilation, the taps between those of a phase, and its input.
  Divisor phases;
  uint window, dilation, tap_step, target;
} Side;

typedef struct {
  uint rows, columns, depth;
  // Of the gathered image: the channels of a group, and all of them.
  Divisor channels;
  uint pixel_stride;
  // From row to row and from group to group, in a left matrix that is not gathered, and in the result.
  uint left_stride, result_stride, result_group_stride;
  Divisor column_tiles, row_tiles;
  // Split-K: the depth of a part, and the distance between the parts' results.
  Divisor parts;
  uint part_depth, part_stride;
  Side vertical, horizontal;
} GemmParams;

// A side as one phase sees it.
typedef struct {
  uint phase, origin, first_tap, count;
  Divisor taps;
} Taps;

DEVICE Taps taps_of(Side side, uint *phases) {
  Taps taps = {0, -side.pad, 0, side.taps.value, side.taps};
#if PASS == DGRAD
  taps.phase = pop(phases, side.phases);
  taps.count = 0;
  uint pixel = taps.phase + side.pad;
  const uint remainder = pop(&pixel, side.phases);
  for (uint tap = 0; tap < min(side.tap_step, side.window); ++tap) {
    uint reach = tap * side.dilation;
    if (pop(&reach, side.phases) == remainder) {
      const bool has_all = tap + (side.taps.value - 1) * side.tap_step < side.window;
      taps.origin = pixel - reach;
      taps.first_tap = tap;
      taps.count = side.taps.value - !has_all;
      if (!has_all) taps.taps = side.fewer_taps;
    }
  }
#endif
  return taps;
}

// A position in the gathered image, or a tap's distance from it. Coordinates outside the image wrap.
typedef struct {
  uint y, x, offset;
} Place;

// Far outside any image, whatever is added to it.
#define NOWHERE 0x80000000u

DEVICE Place pixel_at(const GemmParams *p, Taps down, Taps across, uint pixel, uint end, uint group) {
  const bool exists = pixel < end;
  const uint x = pop(&pixel, p->horizontal.pixels) * p->horizontal.stride + across.origin;
  const uint y = pop(&pixel, p->vertical.pixels) * p->vertical.stride + down.origin;
  const uint offset = ((pixel * p->vertical.source + y) * p->horizontal.source + x) * p->pixel_stride;
  const Place place = {exists ? y : NOWHERE, x, offset + group * p->channels.value};
  return place;
}

DEVICE Place tap_at(const GemmParams *p, Taps across, uint tap, uint end) {
  const bool exists = tap < end;
  const uint channel = pop(&tap, p->channels), x = pop(&tap, across.taps) * p->horizontal.tap_stride;
  const uint y = tap * p->vertical.tap_stride;
  const Place place = {y, exists ? x : NOWHERE, (y * p->horizontal.source + x) * p->pixel_stride + channel};
  return place;
}

// The operands' elements. Halves are widened only on their way to local memory, since that waits for their loads.
#if HALVES
typedef ushort Element;
typedef ushort4 Quad;
DEVICE float4 widened(Quad quad) { return vloada_half4(0, (const half *)&quad); }
#else
typedef float Element;
typedef float4 Quad;
DEVICE float4 widened(Quad quad) { return quad; }
#endif

#if WIDTH == 4
typedef Quad Loaded;
#else
typedef Element Loaded;
#endif

DEVICE Loaded load_if(bool exists, global const Element *values, uint offset) {
  Loaded loaded = (Loaded)(0);
  if (exists) loaded = *(global const Loaded *)(values + offset);
  return loaded;
}

DEVICE Loaded gather(const GemmParams *p, global const Element *image, Place pixel, Place tap) {
  const bool is_inside = (pixel.y + tap.y < p->vertical.source) & (pixel.x + tap.x < p->horizontal.source);
  return load_if(is_inside, image, pixel.offset + tap.offset);
}

// Where the channels of one filter and tap start, for a place in dgrad's depth.
DEVICE uint filter_row(const GemmParams *p, Taps down, Taps across, uint depth, uint group) {
  const uint filter = pop(&depth, p->channels) + group * p->channels.value;
  const uint x = pop(&depth, across.taps) * p->horizontal.tap_step + across.first_tap;
  const uint y = depth * p->vertical.tap_step + down.first_tap;
  return ((filter * p->vertical.window + y) * p->horizontal.window + x) * p->columns;
}

// Four neighbours in memory, which are one pack or four.
#if WIDTH == 4
#define QUAD(Type, AT) AT(0)
#define EACH_PACK(DO) DO(0, )
#else
#define QUAD(Type, AT) (Type)(AT(0), AT(1), AT(2), AT(3))
#define EACH_PACK(DO) DO(0, .x) DO(1, .y) DO(2, .z) DO(3, .w)
#endif

#define SLICE_DEPTH 16
#define TILE_DEPTH (SLICES * SLICE_DEPTH)

// Both tiles lie in local memory depth by depth, with a quad of padding that spreads transposing stores over the banks.
#define LEFT_QUADS (TILE_ROWS / 4 + 1)
#define RIGHT_QUADS (TILE_COLUMNS / 4 + 1)
#define BUFFER_QUADS (TILE_DEPTH * (LEFT_QUADS + RIGHT_QUADS))
#define LEFT_LOADS (TILE_ROWS * TILE_DEPTH / 4 / GROUP)
#define RIGHT_LOADS (TILE_COLUMNS * TILE_DEPTH / 4 / GROUP)

// An operand whose depth is contiguous: a work-item loads one quad of the depth, in lines that lie LINE_STEP apart.
#define NEAR_QUADS (SLICE_DEPTH / 4)
#define LINE_STEP (GROUP * 4 / TILE_DEPTH)

DEVICE void store_transposed(local float4 *tile, uint quads, uint depth, uint line, float4 values) {
  local float *first = (local float *)(tile + depth * quads) + line;
  first[0] = values.x, first[4 * quads] = values.y, first[8 * quads] = values.z, first[12 * quads] = values.w;
}

// Any other: it loads one quad of the tile's breadth, at depths that lie so far apart.
#define DEPTH_STEP(breadth) (GROUP * 4 / (breadth))

#define ITEMS_DOWN (TILE_ROWS / ITEM_ROWS)
#define ITEMS_ACROSS (TILE_COLUMNS / ITEM_COLUMNS)
#define ITEMS (ITEMS_DOWN * ITEMS_ACROSS)
#define ITEM_QUADS (ITEM_COLUMNS / 4)
#define EACH_SUM UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS)

KERNEL implicit_gemm(OUTPUT_PARAMETERS, IN(left), IN(right), const GemmParams p) {
  local float4 tiles[2 * BUFFER_QUADS];
  global const Element *left = (global const Element *)START(left), *right = (global const Element *)START(right);
  const uint item = local_index();
  uint group = group_index();
  const uint first_column = pop(&group, p.column_tiles) * TILE_COLUMNS;
  const Taps across = taps_of(p.horizontal, &group), down = taps_of(p.vertical, &group);
  const uint first_row = pop(&group, p.row_tiles) * TILE_ROWS, part = pop(&group, p.parts);
  const uint depth = PASS == DGRAD ? down.count * across.count * p.channels.value : p.depth;
  const uint begin = part * p.part_depth, end = min(depth, begin + p.part_depth);

  const uint own_depth = (item % NEAR_QUADS + item / (NEAR_QUADS * LINE_STEP) * NEAR_QUADS) * 4;
  const uint own_line = item / NEAR_QUADS % LINE_STEP;
  Quad left_loads[LEFT_LOADS], right_loads[RIGHT_LOADS];

#if PASS == FORWARD || PASS == DGRAD
  Place pixels[LEFT_LOADS];
  UNROLLED(i, LEFT_LOADS) pixels[i] = pixel_at(&p, down, across, first_row + own_line + i * LINE_STEP, p.rows, group);
#define LEFT(lane) gather(&p, left, pixels[i], tap_at(&p, across, next + own_depth + lane, end))
#define STORE_LEFT(tile) store_transposed(tile, LEFT_QUADS, own_depth, own_line + i * LINE_STEP, widened(left_loads[i]))
#else
  const uint left_quad = item % (TILE_ROWS / 4), left_row = first_row + left_quad * 4;
#define LEFT_DEPTH (item / (TILE_ROWS / 4) + i * DEPTH_STEP(TILE_ROWS))
#define LEFT(lane)                                                    \
  load_if((next + LEFT_DEPTH < end) & (left_row + lane < p.rows), left, \
          (next + LEFT_DEPTH) * p.left_stride + group * p.rows + left_row + lane)
#define STORE_LEFT(tile) (tile)[LEFT_DEPTH * LEFT_QUADS + left_quad] = widened(left_loads[i])
#endif

#if PASS == FORWARD || PASS == TRANSPOSED
#define RIGHT_COLUMN (first_column + own_line + i * LINE_STEP)
#define RIGHT(lane)                                                          \
  load_if((next + own_depth + lane < end) & (RIGHT_COLUMN < p.columns), right, \
          (group * p.columns + RIGHT_COLUMN) * p.depth + next + own_depth + lane)
#define STORE_RIGHT(tile) store_transposed(tile, RIGHT_QUADS, own_depth, own_line + i * LINE_STEP, widened(right_loads[i]))
#else
  const uint right_quad = item % (TILE_COLUMNS / 4), right_column = first_column + right_quad * 4;
#define RIGHT_DEPTH (item / (TILE_COLUMNS / 4) + i * DEPTH_STEP(TILE_COLUMNS))
#define STORE_RIGHT(tile) (tile)[RIGHT_DEPTH * RIGHT_QUADS + right_quad] = widened(right_loads[i])
#if PASS == DGRAD
#define RIGHT(lane)                                                              \
  load_if((next + RIGHT_DEPTH < end) & (right_column + lane < p.columns), right, \
          filter_row(&p, down, across, next + RIGHT_DEPTH, group) + right_column + lane)
#else
  Place taps[4 / WIDTH];
  UNROLLED(lane, 4 / WIDTH) taps[lane] = tap_at(&p, across, right_column + lane, p.columns);
#define RIGHT(lane) gather(&p, right, pixel_at(&p, down, across, next + RIGHT_DEPTH, end, group), taps[lane])
#endif
#endif

#define LOAD_TILES(at)                                       \
  {                                                          \
    const uint next = at;                                    \
    UNROLLED(i, LEFT_LOADS) left_loads[i] = QUAD(Quad, LEFT);   \
    UNROLLED(i, RIGHT_LOADS) right_loads[i] = QUAD(Quad, RIGHT);\
  }
#define STORE_TILES(buffer)                                                          \
  UNROLLED(i, LEFT_LOADS) STORE_LEFT(tiles + (buffer));                              \
  UNROLLED(i, RIGHT_LOADS) STORE_RIGHT(tiles + (buffer) + TILE_DEPTH * LEFT_QUADS);

  // Neighbours differ in row or in column by turns, which lets GPUs serve two quads of local memory at once.
  const uint slice = item / ITEMS, member = item % ITEMS;
  const uint own_row = member / (2 * ITEMS_ACROSS) * 2 + member % 2, own_column = member / 2 % ITEMS_ACROSS;
  const uint own_left = slice * SLICE_DEPTH * LEFT_QUADS + own_row;
  const uint own_right = TILE_DEPTH * LEFT_QUADS + slice * SLICE_DEPTH * RIGHT_QUADS + own_column;
  float4 sums[ITEM_ROWS][ITEM_QUADS];
  EACH_SUM sums[i][j] = (float4)(0.0f);

  // Loads start before the barrier, a turn early. After it, compilers would put them off until they are needed.
  uint buffer = 0;
  LOAD_TILES(begin)
  STORE_TILES(0)
  LOAD_TILES(begin + TILE_DEPTH)
  SYNCHRONISE();
#pragma unroll 1
  for (uint at = begin; at < end; at += TILE_DEPTH) {
    local const float4 *left_tile = tiles + buffer + own_left, *right_tile = tiles + buffer + own_right;
#if UNROLLS_DEPTH
#pragma unroll
#else
#pragma unroll 1
#endif
    for (uint k = 0; k < SLICE_DEPTH; ++k) {
      float4 a[ITEM_ROWS / 4], b[ITEM_QUADS];
      UNROLLED(i, ITEM_ROWS / 4) a[i] = left_tile[k * LEFT_QUADS + i * ITEMS_DOWN];
      UNROLLED(j, ITEM_QUADS) b[j] = right_tile[k * RIGHT_QUADS + j * ITEMS_ACROSS];
      UNROLLED(i, ITEM_ROWS / 4) UNROLLED(j, ITEM_QUADS) {
        sums[4 * i][j] += a[i].x * b[j];
        sums[4 * i + 1][j] += a[i].y * b[j];
        sums[4 * i + 2][j] += a[i].z * b[j];
        sums[4 * i + 3][j] += a[i].w * b[j];
      }
    }
    buffer = BUFFER_QUADS - buffer;
    STORE_TILES(buffer)
    LOAD_TILES(at + 2 * TILE_DEPTH)
    SYNCHRONISE();
  }

#if SLICES > 1
#define SHARED_SUM(of_slice) tiles[(((of_slice) - 1) * ITEM_ROWS * ITEM_QUADS + i * ITEM_QUADS + j) * ITEMS + member]
  if (slice > 0) EACH_SUM SHARED_SUM(slice) = sums[i][j];
  SYNCHRONISE();
  if (slice > 0) return;
  UNROLLED(other, SLICES - 1) EACH_SUM sums[i][j] += SHARED_SUM(other + 1);
#endif

  uint starts[ITEM_ROWS];
  UNROLLED(i, ITEM_ROWS) {
    uint row = first_row + (i / 4 * ITEMS_DOWN + own_row) * 4 + i % 4;
    bool exists = row < p.rows;
#if PASS == DGRAD
    const uint x = pop(&row, p.horizontal.pixels) * p.horizontal.phases.value + across.phase;
    const uint y = pop(&row, p.vertical.pixels) * p.vertical.phases.value + down.phase;
    exists &= (y < p.vertical.target) & (x < p.horizontal.target);
    row = (row * p.vertical.target + y) * p.horizontal.target + x;
#endif
    starts[i] = exists ? row * p.result_stride + group * p.result_group_stride + part * p.part_stride : NOWHERE;
  }

  // Each stage of the epilogue has all its loads in flight at once.
#define COLUMN(lane) (first_column + (j * ITEMS_ACROSS + own_column) * 4 + lane)
#define EXISTS(lane) ((starts[i] != NOWHERE) & (COLUMN(lane) < p.columns))
#define BESIDE(values, lane) (EXISTS(lane) ? load(values, starts[i] + COLUMN(lane)) : ZEROS)
#define BIAS(lane) (COLUMN(lane) < p.columns ? load(output.bias, group * p.columns + COLUMN(lane)) : ZEROS)
#define ADDEND(lane) BESIDE(output.addend, lane)
#define GATE(lane) BESIDE(output.gate, lane)
#define WRITE(lane, of) if (EXISTS(lane)) put(&output, starts[i] + COLUMN(lane), sums[i][j] of);
  const Output output = OUTPUT;
  if (epilogue.has_bias) UNROLLED(j, ITEM_QUADS) {
    const float4 bias = QUAD(float4, BIAS);
    UNROLLED(i, ITEM_ROWS) sums[i][j] += bias;
  }
  if (epilogue.has_addend) EACH_SUM sums[i][j] += QUAD(float4, ADDEND);
  if (epilogue.has_relu) EACH_SUM sums[i][j] = RELU(float4, sums[i][j]);
  if (epilogue.has_gate) EACH_SUM sums[i][j] = GATED(float4, sums[i][j], QUAD(float4, GATE));
  EACH_SUM { EACH_PACK(WRITE) }
}
