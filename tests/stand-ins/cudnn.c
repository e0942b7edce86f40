// A cuDNN with no engines, which finds the rest of its family as the real one does.

#include <dlfcn.h>

#include "stand_in.h"

enum { SUBLIBRARY_VERSION_MISMATCH = 1002 };

size_t cudnnGetVersion(void) { return number("STAND_IN_CUDNN", 91900); }

size_t cudnnGetCudartVersion(void) { return MAJOR * 1000; }

const char* cudnnGetErrorString(int status) { return "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH"; }

// The driver's compiler, which the first handle may start, needs a deep stack.
static void compile(void) {
  volatile char frames[12 << 20];
  for (size_t i = sizeof frames; i > 0; i -= 4096) frames[i - 1] = 1;
  if (plays("cudnn_crash")) abort();
}

// The real one takes less, but does not always survive a full card either.
static void take_memory(void) {
  int (*allocate)(char**, size_t, void*, void*) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemAllocFromPoolAsync");
  char* address;
  if (allocate(&address, (size_t)number("STAND_IN_HANDLE_MIB", 100) << 20, NULL, NULL)) abort();
}

int cudnnCreate(void** handle) {
  static int handles;
  if (!handles++) compile();
  if (plays("greedy_cudnn")) take_memory();
  dlopen("libcudnn_heuristic.so.9.19.0", RTLD_LAZY);
  const char* build = dlsym(dlopen("libcudnn_engines_precompiled.so.9", RTLD_LAZY), "build");
  return *build == MAJOR ? 0 : SUBLIBRARY_VERSION_MISMATCH;
}
