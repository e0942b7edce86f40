// Makes a net's input of images' bytes: resizes and crops decoded files, orders the channels, subtracts the mean,
// scales and mirrors.

struct Taps {
  u32 positions[2];
  u16 weights[2];
};

struct Item {
  // One channel after another. Null for an item of zeros.
  const u8* planes;
  // For the rows and then the columns. Null if the planes have the result's size.
  const Taps* taps;
  u32 plane_size, pitch, first_mean, mirror;
};

struct ImagesParams {
  float* output;
  const Item* items;
  const float *means, *scales;
  u32 count;
  Divisor channels, height, width;
  u32 mean_strides[3];
  u32 reverses_channels;
};

// OpenCV's fixed point, as on the host.
DEVICE u32 bilinear(const u8* plane, u32 pitch, const Taps& rows, const Taps& columns) {
  u32 total = 2;
  UNROLLED(side, 2) {
    const u8* row = plane + rows.positions[side] * pitch;
    const u32 sum = row[columns.positions[0]] * columns.weights[0] + row[columns.positions[1]] * columns.weights[1];
    total += rows.weights[side] * (sum >> 4) >> 16;
  }
  return total >> 2;
}

KERNEL(write_images, ImagesParams) {
  u32 index = thread_index();
  if (index >= p.count) return;
  const u32 place = p.width.pop(index), row = p.height.pop(index), channel = p.channels.pop(index);
  const Item item = p.items[index];
  float value = 0.0f;
  if (item.planes) {
    const u32 column = item.mirror ? p.width.value - 1 - place : place;
    const u8* plane = item.planes + (p.reverses_channels ? p.channels.value - 1 - channel : channel) * item.plane_size;
    const u32 byte = item.taps ? bilinear(plane, item.pitch, item.taps[row], item.taps[p.height.value + column])
                               : plane[row * item.pitch + column];
    const u32 mean = channel * p.mean_strides[0] + row * p.mean_strides[1] + column * p.mean_strides[2];
    value = (float(byte) - p.means[item.first_mean + mean]) * p.scales[channel];
  }
  p.output[thread_index()] = value;
}
