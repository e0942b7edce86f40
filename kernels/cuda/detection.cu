// Matching, mining and suppression of boxes. A block takes one image, or one class of an image.
//
// Whatever competes has a key: its value in the upper half, and the complement of its position in the lower one. So
// the greatest key is the best and earliest, no two are equal, and 0 stands for what does not compete.

constexpr u32 MAX_ROWS = 1024;
constexpr u32 NONE = 0xffffffffu;
constexpr float LEAST_OVERLAP = 1e-6f;

DEVICE u64 key_of(float value, u32 position) {
  const u32 bits = __float_as_uint(value);
  return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~position;
}

DEVICE u32 position_of(u64 key) { return ~u32(key); }

DEVICE u64 warp_greatest(u64 key) {
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) key = max(key, __shfl_xor_sync(ALL_LANES, key, distance));
  return key;
}

DEVICE u64 block_greatest(u64 key) {
  __shared__ u64 of_warps[BLOCK / WARP];
  key = warp_greatest(key);
  __syncthreads();
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = key;
  __syncthreads();
  return warp_greatest(of_warps[threadIdx.x % (BLOCK / WARP)]);
}

struct Box {
  float left, top, right, bottom;
};

DEVICE Box box_at(const float* planes, u32 plane, u32 index) {
  return {planes[index], planes[plane + index], planes[2 * plane + index], planes[3 * plane + index]};
}

// As on the host. The intrinsics keep the compiler from fusing roundings away.
DEVICE float area(const Box& box, float border) {
  if (box.right < box.left || box.bottom < box.top) return 0.0f;
  return __fmul_rn(box.right - box.left + border, box.bottom - box.top + border);
}

DEVICE float overlap(const Box& a, const Box& b, float border) {
  const Box common = {fmaxf(a.left, b.left), fmaxf(a.top, b.top), fminf(a.right, b.right), fminf(a.bottom, b.bottom)};
  const float shared = area(common, border);
  return shared > 0.0f ? __fdiv_rn(shared, area(a, border) + area(b, border) - shared) : 0.0f;
}

// Visits a thread's share of the keys, and perhaps some zeros, with a batch of loads in flight.
template <typename KeyAt, typename Visit>
DEVICE void for_each_key(u32 length, KeyAt key_at, Visit visit) {
  constexpr u32 BATCH = 8;
  for (u32 first = threadIdx.x; first < length; first += BATCH * BLOCK) {
    u64 keys[BATCH];
    UNROLLED(i, BATCH) keys[i] = key_at(min(first + i * BLOCK, length - 1));
    all_loads_started();
    UNROLLED(i, BATCH) visit(first + i * BLOCK < length ? keys[i] : 0);
  }
}

// A bound that exactly `wanted` of the keys reach, or all of them if there are fewer. `wanted` is at least 1.
// It is a radix select, a byte at a time, which mostly ends before the bytes of the positions.
template <typename KeyAt>
DEVICE u64 bound_of_best(u32 length, u32 wanted, KeyAt key_at) {
  __shared__ u32 histogram[BLOCK];
  __shared__ u32 digit, above;
  u64 prefix = 0;
  for (int shift = 56; shift >= 0; shift -= 8) {
    __syncthreads();
    histogram[threadIdx.x] = 0;
    if (threadIdx.x == 0) digit = NONE;
    __syncthreads();
    for_each_key(length, key_at, [&](u64 key) {
      if (key != 0 && (key ^ prefix) >> shift < 256) atomicAdd(histogram + (key >> shift & 255), 1);
    });
    __syncthreads();
    u32 greater = 0;
    for (u32 other = threadIdx.x + 1; other < BLOCK; ++other) greater += histogram[other];
    if (greater < wanted && wanted <= greater + histogram[threadIdx.x]) digit = threadIdx.x, above = greater;
    __syncthreads();
    if (digit == NONE) return 1;
    prefix |= u64(digit) << shift;
    wanted -= above;
    if (wanted == histogram[digit]) break;
  }
  return max(prefix, 1ull);
}

// Puts the `wanted` greatest keys, at most MAX_ROWS, into `sorted`, the greatest first. Returns how many there are.
template <typename KeyAt>
DEVICE u32 sort_best(u32 length, u32 wanted, u64* sorted, KeyAt key_at) {
  __shared__ u32 count;
  const auto collect = [&](u64 bound) {
    __syncthreads();
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for_each_key(length, key_at, [&](u64 key) {
      if (key < bound) return;
      const u32 place = atomicAdd(&count, 1);
      if (place < MAX_ROWS) sorted[place] = key;
    });
    __syncthreads();
    return count;
  };
  // Mostly few compete, and one look at them is enough.
  u32 found = collect(1);
  if (found > MAX_ROWS) found = min(collect(bound_of_best(length, wanted, key_at)), MAX_ROWS);

  constexpr u32 OWN = MAX_ROWS / BLOCK;
  u64 keys[OWN];
  u32 ranks[OWN] = {};
  UNROLLED(i, OWN) keys[i] = threadIdx.x + i * BLOCK < found ? sorted[threadIdx.x + i * BLOCK] : 0;
  for (u32 other = 0; other < found; ++other) {
    const u64 key = sorted[other];
    UNROLLED(i, OWN) ranks[i] += key > keys[i];
  }
  __syncthreads();
  UNROLLED(i, OWN) if (keys[i] != 0) sorted[ranks[i]] = keys[i];
  __syncthreads();
  return min(found, wanted);
}

struct MatchParams {
  float* matches;
  float* overlaps;
  const float* boxes;
  const float* owners;
  const float* objects;
  // For each object that has no box yet, the key of the best one that is free.
  u64* bests;
  u32 count, sets, object_count;
  float threshold;
};

KERNEL(match_boxes, MatchParams) {
  const u32 image = blockIdx.x, plane = p.sets * p.count;
  const float* boxes = p.boxes + image % p.sets * p.count;
  float* matches = p.matches + image * p.count;
  const auto is_own = [&](u32 object) { return truncf(p.owners[object]) == float(image); };

  // An image's objects mostly lie together.
  u64 to_first = 0, to_end = 0;
  for (u32 object = threadIdx.x; object < p.object_count; object += BLOCK) {
    if (is_own(object)) to_first = max(to_first, u64(~object)), to_end = object + 1;
  }
  for (u32 i = threadIdx.x; i < p.count; i += BLOCK) matches[i] = -1.0f;
  const u32 end = block_greatest(to_end), first = min(position_of(block_greatest(to_first)), end);

  for (u32 taken = NONE;;) {
    // Those who wanted the box that was just taken look again, and at first all do.
    for (u32 object = first + threadIdx.x / WARP; object < end; object += BLOCK / WARP) {
      if (!is_own(object) || (taken != NONE && position_of(p.bests[object]) != taken)) continue;
      const Box own = box_at(p.objects, p.object_count, object);
      u64 best = 0;
      for (u32 i = threadIdx.x % WARP; i < p.count; i += WARP) {
        const float shared = overlap(own, box_at(boxes, plane, i), 0.0f);
        if (shared > LEAST_OVERLAP && matches[i] < 0.0f) best = max(best, key_of(shared, i));
      }
      best = warp_greatest(best);
      if (threadIdx.x % WARP == 0) p.bests[object] = best;
    }
    __syncthreads();
    u64 best = 0;
    u32 suitor = NONE;
    for (u32 object = first + threadIdx.x; object < end; object += BLOCK) {
      if (is_own(object) && p.bests[object] > best) best = p.bests[object], suitor = object;
    }
    const u64 greatest = block_greatest(best);
    if (greatest == 0) break;
    suitor = position_of(block_greatest(best == greatest ? ~suitor : 0));
    taken = position_of(greatest);
    if (threadIdx.x == 0) matches[taken] = float(suitor), p.bests[suitor] = 0;
    __syncthreads();
  }

  for (u32 i = threadIdx.x; i < p.count; i += BLOCK) {
    const Box own = box_at(boxes, plane, i);
    float greatest = 0.0f, closest = -1.0f;
    for (u32 object = first; object < end; ++object) {
      const float shared = is_own(object) ? overlap(own, box_at(p.objects, p.object_count, object), 0.0f) : 0.0f;
      if (shared > LEAST_OVERLAP && shared > greatest) greatest = shared, closest = float(object);
    }
    p.overlaps[image * p.count + i] = greatest;
    if (matches[i] < 0.0f && greatest >= p.threshold) matches[i] = closest;
  }
}

struct MarkParams {
  float* marks;
  const float* values;
  const float* counts;
  u32 length;
};

KERNEL(mark_greatest, MarkParams) {
  const float* values = p.values + blockIdx.x * p.length;
  const auto key_at = [&](u32 i) { return values[i] >= 0.0f ? key_of(fabsf(values[i]), i) : 0; };
  const u32 wanted = __float2uint_rz(fmaxf(p.counts[blockIdx.x], 0.0f));
  const u64 bound = wanted > 0 ? bound_of_best(p.length, wanted, key_at) : ~0ull;
  for (u32 i = threadIdx.x; i < p.length; i += BLOCK) p.marks[blockIdx.x * p.length + i] = key_at(i) >= bound;
}

struct SuppressParams {
  float* output;
  const float* boxes;
  const float* scores;
  // For each image and class, the keys of the `staying` best boxes that stay, and then zeros.
  u64* kept;
  u32 images, count, classes, sets, rows, entering, staying, background;
  float least_score, threshold, border;

  DEVICE Box box(u32 image, u32 index, u32 label) const {
    return box_at(boxes, images * count * sets, (image * count + index) * sets + label % sets);
  }

  DEVICE float score(u32 image, u32 index, u32 label) const {
    return scores[(image * count + index) * classes + label];
  }
};

// Of a warp's worth of candidates, best first, a bit for each that stays. The `stayed` boxes of `better` come before them.
DEVICE u32 survivors(const SuppressParams& p, const Box* candidates, u32 count, const Box* better, u32 stayed) {
  constexpr u32 WARPS = BLOCK / WARP;
  // The candidates that each candidate would suppress, and those that each warp's share of the better boxes does.
  __shared__ u32 victims[WARP], gone[WARPS];
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const Box own = candidates[min(lane, count - 1)];
  const auto suppresses = [&](const Box& other) { return !(overlap(other, own, p.border) <= p.threshold); };
  bool goes = lane >= count;
  for (u32 other = warp; other < stayed; other += WARPS) goes |= suppresses(better[other]);
  const u32 going = __ballot_sync(ALL_LANES, goes);
  if (lane == 0) gone[warp] = going;
  for (u32 other = warp; other < count; other += WARPS) {
    const u32 later = __ballot_sync(ALL_LANES, lane > other && suppresses(candidates[other]));
    if (lane == 0) victims[other] = later;
  }
  __syncthreads();
  u32 staying = ALL_LANES;
  UNROLLED(each, WARPS) staying &= ~gone[each];
  UNROLLED(each, WARP) if (staying >> each & 1) staying &= ~victims[each];
  return staying;
}

KERNEL(suppress_class, SuppressParams) {
  __shared__ u64 keys[MAX_ROWS];
  __shared__ Box candidates[MAX_ROWS], better[MAX_ROWS];
  const u32 image = blockIdx.x / p.classes, label = blockIdx.x % p.classes;
  u64* kept = p.kept + u64(blockIdx.x) * p.staying;
  u32 stayed = 0, left = label == p.background ? 0 : p.entering;
  // The candidates come in turns of as many as shared memory holds.
  for (u64 previous = ~0ull; left > 0 && stayed < p.staying;) {
    const u32 wanted = min(left, MAX_ROWS);
    const u32 found = sort_best(p.count, wanted, keys, [&](u32 i) {
      const float score = p.score(image, i, label);
      return score > p.least_score && key_of(score, i) < previous ? key_of(score, i) : 0;
    });
    for (u32 i = threadIdx.x; i < found; i += BLOCK) candidates[i] = p.box(image, position_of(keys[i]), label);
    __syncthreads();
    for (u32 first = 0; first < found && stayed < p.staying; first += WARP) {
      const u32 staying = survivors(p, candidates + first, min(found - first, WARP), better, stayed);
      if (const u32 lane = threadIdx.x; lane < WARP && staying >> lane & 1) {
        const u32 place = stayed + __popc(staying & ((1u << lane) - 1));
        if (place < p.staying) better[place] = candidates[first + lane], kept[place] = keys[first + lane];
      }
      stayed = min(stayed + __popc(staying), p.staying);
      __syncthreads();
    }
    if (found < wanted) break;
    left -= found;
    previous = keys[found - 1];
  }
  for (u32 i = stayed + threadIdx.x; i < p.staying; i += BLOCK) kept[i] = 0;
}

KERNEL(best_of_image, SuppressParams) {
  __shared__ u64 keys[MAX_ROWS];
  const u32 image = blockIdx.x, length = p.classes * p.staying;
  const u64* kept = p.kept + u64(image) * length;
  const u32 found =
      sort_best(length, p.rows, keys, [&](u32 i) { return kept[i] != 0 ? kept[i] >> 32 << 32 | ~i : 0; });
  for (u32 rank = threadIdx.x; rank < p.rows; rank += BLOCK) {
    float* row = p.output + (image * p.rows + rank) * 6;
    UNROLLED(i, 6) row[i] = 0.0f;
    if (rank >= found) continue;
    const u32 place = position_of(keys[rank]), label = place / p.staying, index = position_of(kept[place]);
    const Box box = p.box(image, index, label);
    row[0] = float(label + 1), row[1] = p.score(image, index, label);
    row[2] = box.left, row[3] = box.top, row[4] = box.right, row[5] = box.bottom;
  }
}
