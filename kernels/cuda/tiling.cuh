// Which pixels a tile has, and the patch of the image under it that serves all taps.
//
// The images of a batch are stacked into a tall one, which is cut into strips. A tile is a run of a strip's pixels, and
// its patch is a box of whole rows of that strip, with their halo. A tap is then a constant distance. Padding is not in
// the patch: a tap that leaves its image reads a row of zeros instead. A stride of 2 makes four such convolutions with
// a stride of 1, called phases: of the input in fprop, and of the output in dgrad.
//
// The host defines whether the convolution IS_POINTWISE, in which case a patch is just the tile's pixels.

constexpr u32 TILE_PIXELS = CONSUMER_WARPS * PIECES * 16, MAX_PHASES = 4, MAX_TAPS = 25;

struct Tap {
  // In rows of the patch, times 16.
  u32 distance;
  // A bit for its row of the window, and above 16 bits one for its column.
  u32 bits;
  // In the filter.
  u32 index;
};

struct Phase {
  u32 first_tap, end_tap;
  // Where it starts in the image that has phases.
  u32 row, column;
};

// The strip's first column, the run's first pixel there, and that pixel's row.
struct TilePlace {
  u32 column, pixel, row;
};

// Where a consumer's lane finds its pixel in the patch, times 16, and the bits of the taps that leave the image.
struct Place {
  u32 row, outside;
};

struct Tiling {
  // If it is pointwise, all pixels are rows.
  u32 tall_rows, tiles, phase_count;
  Divisor strips, strip_width;
  // Of one phase of the input.
  Divisor height;
  u32 width;
  // The window's first row and column, from its pixel. They wrap below zero, and so does the patch's first column.
  u32 top, left, patch_left;
  Divisor patch_width;
  u32 patch_rows;
  u32 input_step, output_step, output_height, output_width;
  Phase phases[MAX_PHASES];
  Tap taps[MAX_TAPS];

  DEVICE TilePlace locate(u32 tile) const {
    if (IS_POINTWISE) return {0, tile * TILE_PIXELS, 0};
    const u32 column = strips.pop(tile) * strip_width.value;
    return {column, tile * TILE_PIXELS, strip_width.divide(tile * TILE_PIXELS)};
  }

  DEVICE Place place(const TilePlace& tile, u32 index) const {
    if (IS_POINTWISE) return {index * 16, 0};
    u32 row = tile.pixel + index;
    const u32 across = strip_width.pop(row), position = (row - tile.row) * patch_width.value + across;
    const auto outside = [](int first, int size) {
      return ~(~0u << min(max(-first, 0), 16)) | (~0u << min(max(size - first, 0), 16) & 0xffff);
    };
    return {position * 16, outside(height.pop(row) + top, height.value) | outside(tile.column + across + left, width)
                                                                              << 16};
  }

  // A pixel's index in the output, or NO_PIXEL.
  DEVICE int output(const TilePlace& tile, u32 index, const Phase& phase) const {
    u32 row = tile.pixel + index;
    if (IS_POINTWISE) return row < tall_rows ? row : NO_PIXEL;
    const bool has_phases = output_step > 1;
    const u32 x = (tile.column + strip_width.pop(row)) * output_step + (has_phases ? phase.column : 0);
    const bool exists = row < tall_rows;
    const u32 y = height.pop(row) * output_step + (has_phases ? phase.row : 0);
    return exists && y < output_height && x < output_width ? (row * output_height + y) * output_width + x : NO_PIXEL;
  }

  // The index in the input of a row of the patch, if this tile is the one to store it. Otherwise NO_PIXEL.
  DEVICE int own_input(const TilePlace& tile, u32 row, const Phase& phase) const {
    if (IS_POINTWISE) return tile.pixel + row < tall_rows ? tile.pixel + row : NO_PIXEL;
    const u32 across = patch_width.pop(row) + patch_left, y = tile.row + top + row, x = tile.column + across;
    const bool is_own = across < strip_width.value & y * strip_width.value + across - tile.pixel < TILE_PIXELS;
    const u32 pixel = ((y * input_step + phase.row) * width + x) * input_step + phase.column;
    return is_own & x < width & y < tall_rows ? pixel : NO_PIXEL;
  }
};
