// An NCCL for two ranks in one process. Its kernel runs within the call, and only waits for the other rank's.

#include <dlfcn.h>
#include <stdatomic.h>
#include <unistd.h>

#include "stand_in.h"

enum { RANKS = 2, SYSTEM_ERROR = 2 };

typedef struct { char bytes[128]; } Id;

static atomic_int launches[RANKS], aborted;

int ncclGetVersion(int* version) { return *version = number("STAND_IN_NCCL", 21901), 0; }

const char* ncclGetErrorString(int status) { return "unhandled system error"; }

const char* ncclGetLastError(void* communicator) { return "the link is down"; }

int ncclCommInitRankConfig(atomic_int** communicator, int ranks, Id id, int rank, void* config) {
  return *communicator = &launches[rank], 0;
}

int ncclCommAbort(void* communicator) { return atomic_store(&aborted, 1), 0; }

int ncclAllReduce(void* from, void* to, size_t count, int type, int operation, atomic_int* own, void* stream) {
  atomic_int* waiting = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "waiting_kernels");
  const int rank = own - launches;
  // The second rank is always late.
  if (rank == 1) usleep(10000);
  if (rank == 1 && *own == 3 && plays("broken_link")) return SYSTEM_ERROR;
  ++*waiting;
  ++*own;
  while (launches[1 - rank] < *own && !aborted) usleep(100);
  --*waiting;
  return note("averaged", rank), 0;
}
