// The clusters of compute capability 9.0 and later: blocks that run at once, and read each other's shared memory.

#if __CUDA_ARCH__ >= 900

// As `__syncthreads`, for all the cluster's threads.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// A block's shared memory ends with it, so it stays until all have finished reading. It does not wait for its stores.
DEVICE void leave_cluster() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }

// What another block has at this place of its shared memory.
DEVICE Pack<4> load_from_block(const float* place, u32 block) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(block));
  Pack<4> values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.at[0]), "=f"(values.at[1]), "=f"(values.at[2]), "=f"(values.at[3])
               : "r"(address));
  return values;
}

#endif
