// The variables that steer the stand-ins; build.sh lists them.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CUBIN "stand-in cubin for sm_%d, whole"

static inline int plays(const char* fault) { return getenv("STAND_IN") && !strcmp(getenv("STAND_IN"), fault); }

static inline int number(const char* variable, int usual) { return getenv(variable) ? atoi(getenv(variable)) : usual; }

static inline void note(const char* event, int value) {
  FILE* log = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : NULL;
  if (!log) return;
  fprintf(log, "%s %d\n", event, value);
  fclose(log);
}
