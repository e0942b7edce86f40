// Implicit im2col: finds the element of a channels-last image that lies under a tap of the window at a pixel.

// The host keeps every size far below this, so that no sum of two positions brings it back inside.
constexpr u32 OUTSIDE = 1 << 30;

// What a pixel, or a tap, contributes to an element's offset and to its position in the image. The two are added.
struct Coord {
  u32 offset, y, x;
};

// Along one axis the image is read at `pixel * stride + start + tap * reach`, in wrapping arithmetic.
struct WindowAxis {
  Divisor pixels, taps;
  u32 size, stride, start, reach;
};

struct Image {
  // Of one group, and of all.
  Divisor channels;
  u32 pitch;
  WindowAxis rows, columns;

  DEVICE Coord pixel(u32 index, u32 end) const {
    const bool exists = index < end;
    const u32 x = columns.pixels.pop(index) * columns.stride + columns.start;
    const u32 y = rows.pixels.pop(index) * rows.stride + rows.start;
    return {((index * rows.size + y) * columns.size + x) * pitch, exists ? y : OUTSIDE, x};
  }

  DEVICE Coord tap(u32 index, u32 end) const {
    const bool exists = index < end;
    const u32 channel = channels.pop(index), x = columns.taps.pop(index) * columns.reach, y = index * rows.reach;
    return {(y * columns.size + x) * pitch + channel, exists ? y : OUTSIDE, x};
  }
};
