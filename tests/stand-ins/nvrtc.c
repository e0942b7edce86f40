// A compiler whose cubins say only what they were compiled for.

#include "stand_in.h"

enum { INVALID_OPTION = 5 };

static const int ARCHITECTURES[] = {MAJOR == 12 ? 70 : 75, 80, 86, 90, 100, 101};

int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = 4, 0; }

int nvrtcGetNumSupportedArchs(int* count) { return *count = sizeof ARCHITECTURES / sizeof(int), 0; }

int nvrtcGetSupportedArchs(int* list) { return memcpy(list, ARCHITECTURES, sizeof ARCHITECTURES), 0; }

int nvrtcCreateProgram(char** program) { return *program = calloc(1, 64), 0; }

int nvrtcCompileProgram(char* program, int count, const char** options) {
  int target = 0, uses_cache = 1;
  for (int i = 0; i < count; ++i) {
    sscanf(options[i], "--gpu-architecture=sm_%d", &target);
    if (!strcmp(options[i], "--no-cache")) uses_cache = 0;
  }
  // 12.4 does not know the option. Without it 13.4 reads the driver's cache, which is damaged.
  if (MAJOR == 12 && !uses_cache) return INVALID_OPTION;
  if (MAJOR == 13 && uses_cache) abort();
  note("compiled", target);
  return sprintf(program, CUBIN, target), 0;
}

int nvrtcGetCUBINSize(char* program, size_t* size) { return *size = strlen(program) + 1, 0; }

int nvrtcGetCUBIN(char* program, char* cubin) { return strcpy(cubin, program), 0; }

int nvrtcGetPTXSize(char* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }

int nvrtcGetPTX(char* program, char* ptx) { return nvrtcGetCUBIN(program, ptx); }

int nvrtcDestroyProgram(char** program) { return free(*program), 0; }
