// A driver with two small cards, whose memory is the host's. Of all kernels it runs only the smoke test.

#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

#include "stand_in.h"

enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_IMAGE = 200, NO_BINARY = 209, DESTROYED = 709, LAUNCH_FAILED = 719 };
enum { DRIVER_MISMATCH = 803, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_BYTES = 97, TEGRA = 101 };
enum { CARDS = 2, ALIGNMENT = 256, SMOKE_TEST = 1, OTHER_KERNEL = 2 };

static size_t card_bytes(void) { return (size_t)number("STAND_IN_MIB", 256) << 20; }

static _Thread_local int card;
static atomic_size_t used[CARDS];
static atomic_int trapped[CARDS];

// NCCL's kernels that are waiting for another rank.
atomic_int waiting_kernels;

// Goes with each call in which the real driver may wait for all kernels, and so for ever.
static void may_stall(void) {
  if (waiting_kernels) note("stalled", card);
}

int cuGetErrorName(int status, const char** name) {
  *name = status == LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED"
        : status == DRIVER_MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
        : NULL;
  return 0;
}

int cuDriverGetVersion(int* version) { return *version = number("STAND_IN_CUDA", 13000), 0; }

int cuInit(unsigned flags) {
  note("process", getpid());
  if (plays("crash")) fputs("last words of the driver\n", stderr), *(volatile int*)NULL = 0;
  while (plays("hang")) pause();
  return plays("no_device") ? NO_DEVICE : plays("mismatch") ? DRIVER_MISMATCH : 0;
}

int cuDeviceGetCount(int* count) { return *count = plays("zero_cards") ? 0 : CARDS, 0; }

int cuDeviceGet(int* device, int ordinal) { return note("card", *device = ordinal), 0; }

int cuDeviceGetName(char* name, int length, int device) { return snprintf(name, length, "Stand-in %d", device), 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int capability = number("STAND_IN_CARD", 90);
  *value = attribute == CAPABILITY_MAJOR ? capability / 10 : attribute == CAPABILITY_MINOR ? capability % 10 : 32;
  if (attribute == SHARED_BYTES) *value = 227 << 10;
  return 0;
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  note("card", device);
  *context = device + 1;
  return plays("full_card") && device == 0 ? OUT_OF_MEMORY : 0;
}

int cuCtxSetCurrent(intptr_t context) { return card = context - 1, 0; }

int cuMemGetInfo_v2(size_t* free, size_t* total) { return *total = card_bytes(), *free = card_bytes() - used[card], 0; }

int cuMemAllocFromPoolAsync(char** address, size_t bytes, void* pool, void* stream) {
  may_stall();
  if (bytes > card_bytes() - used[card]) return OUT_OF_MEMORY;
  used[card] += bytes;
  size_t* block = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 2) * ALIGNMENT);
  *block = bytes;
  return *address = (char*)block + ALIGNMENT, 0;
}

int cuMemPoolGetAttribute(void* pool, int attribute, size_t* reserved) { return *reserved = used[card], 0; }

int cuMemFreeAsync(char* address, void* stream) {
  may_stall();
  used[card] -= *(size_t*)(address - ALIGNMENT);
  return free(address - ALIGNMENT), 0;
}

int cuMemAlloc_v2(char** address, size_t bytes) { return cuMemAllocFromPoolAsync(address, bytes, NULL, NULL); }

int cuMemFree_v2(char* address) { return cuMemFreeAsync(address, NULL); }

int cuMemHostRegister_v2(void* address, size_t bytes, unsigned flags) {
  note("pinned", card);
  for (int milliseconds = plays("slow_pinning") ? 30 : 1; milliseconds > 0; --milliseconds) may_stall(), usleep(1000);
  return 0;
}

int cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
  may_stall();
  *address = malloc(bytes);
  // A session's mailbox is too small to take long.
  return bytes > ALIGNMENT ? cuMemHostRegister_v2(*address, bytes, flags) : 0;
}

int cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned flags) { return *device = host, 0; }

int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, void* stream) { return memset(to, value, bytes), 0; }

int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes, void* stream) { return memcpy(to, from, bytes), 0; }

int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes, void* stream) { return memcpy(to, from, bytes), 0; }

int cuMemcpyHtoDAsync_v2(char* to, void* from, size_t bytes, void* stream) {
  memcpy(to, from, bytes);
  if (plays("bad_memory") && card == 1) to[bytes / 2] ^= 1;
  return 0;
}

// Like the real one, it trusts an image, and dies of a damaged one.
int cuModuleLoadData(void** module, const char* image) {
  int target = 0, length = 0;
  may_stall();
  sscanf(image, CUBIN "%n", &target, &length);
  if (!length) abort();
  *module = calloc(1, sizeof(int));
  const int capability = number("STAND_IN_CARD", 90);
  if (plays("refuse_cubins")) return INVALID_IMAGE;
  const int is_older = target / 10 == capability / 10 && target < capability;
  return target == capability || (is_older && target != TEGRA) ? 0 : NO_BINARY;
}

// The real one later hands out a kernel that found no room, and every launch of it fails.
int cuModuleGetFunction(intptr_t* function, int* is_spoiled, const char* name) {
  static atomic_int asked;
  if (*is_spoiled) abort();
  if (plays("no_room_for_a_kernel") && !strcmp(name, "pipelined_conv") && !asked++)
    return note("spoiled", *is_spoiled = 1), OUT_OF_MEMORY;
  return *function = strcmp(name, "smoke_test") ? OTHER_KERNEL : SMOKE_TEST, 0;
}

int cuLaunchKernel(intptr_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                   unsigned z, unsigned shared_bytes, void* stream, void** arguments, void** extra) {
  struct { float *answer, given; }* params = arguments[0];
  if (function == SMOKE_TEST && !plays("idle_card")) *params->answer = params->given;
  if (function != SMOKE_TEST && plays("trap") && card == 0 && !trapped[card]) trapped[card] = 1;
  return 0;
}

// Only the first report of a trap names it.
int cuStreamSynchronize(void* stream) { return !trapped[card] ? 0 : trapped[card]++ == 1 ? LAUNCH_FAILED : DESTROYED; }
