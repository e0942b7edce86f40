// What `statements` in rust/gpu calls. Roundings stay apart, so that a compiled formula gives the interpreter's bits.

#pragma OPENCL FP_CONTRACT OFF

#define fabsf fabs
#define expf(x) exp_over(x, 1.0f)
#define logf logarithm
#define sqrtf sqrt
#define tanhf tanh
#define truncf trunc
#define powf pow

DEVICE float relu(float x) { return RELU(float, x); }

// The coordinates of a pack's elements.
DEVICE Pack coordinates(uint first, uint step) {
  Pack values;
#define COUNT(lane, of) values of = (float)(first + lane * step);
  EACH_LANE(COUNT)
#undef COUNT
  return values;
}
