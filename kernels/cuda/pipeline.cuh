// Warp specialisation on Hopper. The tensor memory accelerator (TMA) fills a ring of slots in shared memory, producer
// warps may work on a slot in place, and consumer warps empty it. They meet at mbarriers.
//
// The host defines the warpgroups of CONSUMERS and PRODUCERS, the registers that each gets, and the BLOCKS that share a
// multiprocessor.

constexpr u32 WARPGROUP = 128, CONSUMER_WARPS = CONSUMERS * 4, THREADS = (CONSUMERS + PRODUCERS) * WARPGROUP;

// A row of any tile in shared memory, and its elements. Swizzling repeats after eight rows.
constexpr u32 ROW_BYTES = 128, ROW_ELEMENTS = ROW_BYTES / sizeof(First);

extern __shared__ __align__(1024) u8 shared_memory[];

template <typename T>
DEVICE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(shared_memory + offset);
}

DEVICE u32 lane_index() { return threadIdx.x % WARP; }

// The shuffle tells the compiler that all lanes agree.
DEVICE u32 warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }

// True in one lane of the warp.
DEVICE bool is_elected() {
  u32 is_chosen;
  asm volatile("{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.u32 %0, 1, 0, chosen;}" : "=r"(is_chosen));
  return is_chosen;
}

DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS * WARPGROUP) : "memory"); }

template <bool IS_CONSUMER>
DEVICE void take_registers() {
  if constexpr (IS_CONSUMER) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
}

struct Barrier {
  u32 address;

  DEVICE void initialise(u32 arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  DEVICE void arrive_as_warp() const {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }

  // Arrives, and makes the barrier wait for copies of so many bytes.
  DEVICE void expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  DEVICE void wait(u32 parity) const {
    asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN;}"
                 ::"r"(address), "r"(parity) : "memory");
  }
};

// Goes between a thread's stores to shared memory, and the barrier after which TMA or wgmma use them.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Describes an array of four axes, and the box that one copy takes from it. What lies outside is zeros.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // The coordinates of the box's corner, the innermost first, may wrap below zero.
  DEVICE void copy(u32 offset, Barrier barrier, u32 a, u32 b, u32 c, u32 d) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared_memory) + offset),
                 "l"(this), "r"(a), "r"(b), "r"(c), "r"(d), "r"(barrier.address)
                 : "memory");
  }
};

DEVICE void copy_bytes(u32 offset, Barrier barrier, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(shared_memory) + offset),
               "l"(from), "r"(bytes), "r"(barrier.address)
               : "memory");
}

// Where a ring lies in shared memory.
struct Ring {
  u32 slots, slot_bytes, start, barriers;

  DEVICE Barrier loaded(u32 slot) const { return {shared_address(shared_memory) + barriers + 24 * slot}; }

  DEVICE Barrier transformed(u32 slot) const { return {loaded(slot).address + 8}; }

  DEVICE Barrier empty(u32 slot) const { return {loaded(slot).address + 16}; }

  // For so many producer warps. A fence and a `__syncthreads` must follow.
  DEVICE void initialise(u32 transformers) const {
    const u32 slot = threadIdx.x;
    if (slot >= slots) return;
    loaded(slot).initialise(1), transformed(slot).initialise(transformers * WARP),
        empty(slot).initialise(CONSUMER_WARPS);
  }
};

// A thread's place in a ring.
struct RingCursor {
  const Ring& ring;
  u32 slot = 0, parity = 0;

  DEVICE u32 offset() const { return ring.start + slot * ring.slot_bytes; }

  DEVICE Barrier loaded() const { return ring.loaded(slot); }

  DEVICE Barrier transformed() const { return ring.transformed(slot); }

  template <bool IS_TRANSFORMED>
  DEVICE void await_full() const {
    (IS_TRANSFORMED ? transformed() : loaded()).wait(parity);
  }

  DEVICE void await_empty() const { ring.empty(slot).wait(parity ^ 1); }

  DEVICE void release_previous() const { ring.empty((slot == 0 ? ring.slots : slot) - 1).arrive_as_warp(); }

  DEVICE void advance() {
    if (++slot == ring.slots) slot = 0, parity ^= 1;
  }
};
