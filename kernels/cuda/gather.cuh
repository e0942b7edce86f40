// Finds the element of a channels-last image that lies under a tap of the window at a pixel.

// The host keeps every size far below this, so that no sum of two positions brings it back inside.
constexpr u32 OUTSIDE = 1 << 30;

// One of the two indices of an operand, as its share of an offset and of a position in the image.
struct Spot {
  u32 offset, y, x;
};

// Along one axis the image is read at `pixel * stride + start + tap * reach`, in wrapping arithmetic.
struct Sweep {
  Divisor pixels, taps;
  u32 size, stride, start, reach;
};

struct Image {
  // Of one group, and of all.
  Divisor channels;
  u32 pitch;
  Sweep rows, columns;

  DEVICE Spot pixel(u32 index, u32 end) const {
    const bool exists = index < end;
    const u32 x = columns.pixels.pop(index) * columns.stride + columns.start;
    const u32 y = rows.pixels.pop(index) * rows.stride + rows.start;
    return {((index * rows.size + y) * columns.size + x) * pitch, exists ? y : OUTSIDE, x};
  }

  DEVICE Spot tap(u32 index, u32 end) const {
    const bool exists = index < end;
    const u32 channel = channels.pop(index), x = columns.taps.pop(index) * columns.reach, y = index * rows.reach;
    return {(y * columns.size + x) * pitch + channel, exists ? y : OUTSIDE, x};
  }
};
