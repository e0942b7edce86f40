// What the kernels for pooling share. The host defines METHOD and ARGMAX_ARE_BYTES.

constexpr u32 MAXIMUM = 0, AVERAGE = 1, STOCHASTIC = 2;

struct PoolParams {
  Output output;
  // The image, or the gradient of the pooled image.
  const First* input;
  const Second* fractions;
  // The argmax indices, or null.
  void* argmax;
  // The image that is pooled may be a view, with this pitch.
  u32 packs, input_pitch;
  Divisor channels;
  Axis rows, columns;
};

// This axis's factor in the divisor of an average: padding counts, what lies beyond it does not.
DEVICE float averaged(const Axis& axis, u32 output) {
  const u32 start = output * axis.stride.value, padded = axis.input.value + 2 * axis.pad;
  return start < padded ? min(padded - start, axis.kernel.value) : 1;
}
