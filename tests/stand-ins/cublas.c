// A cuBLASLt with one algorithm, which does nothing.

#include <stddef.h>

size_t cublasLtGetVersion(void) { return MAJOR * 10000 + 402; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                                   int most, void* results, int* count) {
  return *count = 1, 0;
}
