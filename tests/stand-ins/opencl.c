// An OpenCL library that hands every call to the real one in STAND_IN_OPENCL, but for the fault that it plays:
//
//   gpu           its devices are GPUs with memory of their own
//   cpu           they are CPUs
//   other_device  they have another name
//   crash         it crashes on every binary
//   reject        it rejects every binary
//   clFinish, or the name of another function that returns a status: that fails
//
// FUNCTIONS lists each as FORWARD(name). All their parameters are integers or pointers, so one type serves.

#include <dlfcn.h>
#include <signal.h>

#include "stand_in.h"

enum { INVALID_BINARY = -42, OUT_OF_RESOURCES = -5, DEVICE_TYPE = 0x1000, DEVICE_NAME = 0x102B, UNIFIED = 0x1035 };

#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j

static long call(const char* name, WORDS) {
  if (!strcmp(name, "clGetPlatformIDs")) note("started", 1);
  if (!strcmp(name, "clCreateProgramWithSource")) note("compiled", 1);
  if (plays(name)) return OUT_OF_RESOURCES;
  if (!strcmp(name, "clCreateProgramWithBinary")) {
    if (plays("crash")) signal(SIGSEGV, SIG_DFL), raise(SIGSEGV);
    if (plays("reject")) return *(int*)g = INVALID_BINARY, 0;
    note("loaded", 1);
  }
  long (*real)(WORDS) = dlsym(dlopen(getenv("STAND_IN_OPENCL"), RTLD_LAZY | RTLD_DEEPBIND), name);
  const long result = real(a, b, c, d, e, f, g, h, i, j);
  if (!strcmp(name, "clGetDeviceInfo") && d) {
    if (plays("gpu") && (int)b == DEVICE_TYPE) *(long*)d = 4;
    if (plays("cpu") && (int)b == DEVICE_TYPE) *(long*)d = 2;
    if (plays("gpu") && (int)b == UNIFIED) *(int*)d = 0;
    if (plays("other_device") && (int)b == DEVICE_NAME) *(char*)d = '?';
  }
  return result;
}

#define FORWARD(name) \
  long name(WORDS) { return call(#name, a, b, c, d, e, f, g, h, i, j); }

FUNCTIONS
