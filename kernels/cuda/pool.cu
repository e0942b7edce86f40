// Pooling and its gradient, channels-last. A thread takes one pixel of a pack of channels.
//
// The host defines HEIGHT and WIDTH: the most positions that a thread visits along each axis, or 0 if they are many.
// Known bounds unroll the loops, so that all loads are in flight at once.

// Positions along one axis.
struct Span {
  u32 begin, length;
  // The tap at `begin`.
  u32 first_tap;
};

// The part of the input under one window.
DEVICE Span covered(const Axis& axis, u32 output) {
  const u32 start = output * axis.stride.value, padded_begin = max(start, axis.pad);
  const u32 padded_end = min(start + axis.kernel.value, axis.input.value + axis.pad);
  return {padded_begin - axis.pad, max(padded_end, padded_begin) - padded_begin, padded_begin - start};
}

// The windows that cover one input position. Its tap falls by the stride from each to the next.
DEVICE Span covering(const Axis& axis, u32 input) {
  const u32 padded = input + axis.pad;
  const u32 begin = padded < axis.kernel.value ? 0 : axis.stride.divide(padded - axis.kernel.value) + 1;
  const u32 end = min(axis.stride.divide(padded) + 1, axis.output.value);
  return {begin, max(end, begin) - begin, padded - begin * axis.stride.value};
}

// Calls `visit(down, across, is_real)` in row-major order. To spare branches, a position beyond a span may be visited
// too, as the last one again, with `is_real` false.
template <typename Visit>
DEVICE void for_each_position(Span rows, Span columns, Visit visit) {
  if (rows.length == 0 || columns.length == 0) return;
  if constexpr (HEIGHT > 0) {
#pragma unroll
    for (u32 position = 0; position < HEIGHT * WIDTH; ++position) {
      const u32 down = position / WIDTH, across = position % WIDTH;
      visit(min(down, rows.length - 1), min(across, columns.length - 1), down < rows.length && across < columns.length);
    }
  } else {
    for (u32 down = 0; down < rows.length; ++down) {
      for (u32 across = 0; across < columns.length; ++across) visit(down, across, true);
    }
  }
}

DEVICE u32 tap_at(const PoolParams& p, Span rows, Span columns, u32 down, u32 across) {
  return (rows.first_tap + down) * p.columns.kernel.value + columns.first_tap + across;
}

// The argmax of a window in which nothing was chosen.
DEVICE u32 no_tap(const PoolParams& p) { return p.rows.kernel.value * p.columns.kernel.value; }

template <int N>
DEVICE void store_argmax(const PoolParams& p, u32 index, const Pack<N, u32>& taps) {
  if constexpr (ARGMAX_ARE_BYTES) {
    Pack<N, u8> bytes;
    EACH(i) bytes.at[i] = taps.at[i];
    store(static_cast<u8*>(p.argmax) + index, bytes);
  } else if (p.argmax) {
    Pack<N> numbers;
    EACH(i) numbers.at[i] = taps.at[i];
    store(static_cast<float*>(p.argmax) + index, numbers);
  }
}

template <int N>
DEVICE void pool(const PoolParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 item = pack * N;
  const u32 channel = p.channels.pop(item), column = p.columns.output.pop(item), row = p.rows.output.pop(item);
  const Span rows = covered(p.rows, row), columns = covered(p.columns, column);
  const u32 width = p.columns.input.value, corner = (item * p.rows.input.value + rows.begin) * width + columns.begin;
  const auto address = [&](u32 down, u32 across) {
    return p.input + ((corner + down * width + across) * p.input_pitch + channel);
  };
  const auto for_each_tap = [&](auto visit) {
    if constexpr (HEIGHT > 0) {
      for_each_position(rows, columns, [&](u32 down, u32 across, bool is_real) {
        visit(tap_at(p, rows, columns, down, across), load<N>(address(down, across)), is_real);
      });
    } else {
      // A large window has few threads, so each keeps a batch of loads in flight.
      constexpr u32 BATCH = 16;
      const u32 length = rows.length * columns.length;
      for (u32 first = 0, down = 0, across = 0; first < length; first += BATCH) {
        Loading<N> packs[BATCH];
        u32 taps[BATCH];
        UNROLLED(turn, BATCH) {
          taps[turn] = tap_at(p, rows, columns, down, across);
          packs[turn].start(address(down, across));
          if (first + turn + 1 < length && ++across == columns.length) across = 0, ++down;
        }
        all_loads_started();
        UNROLLED(turn, BATCH) visit(taps[turn], packs[turn].template get<First>(), first + turn < length);
      }
    }
  };

  const u32 none = no_tap(p);
  Pack<N, u32> argmax;
  EACH(i) argmax.at[i] = none;
  Pack<N> result = splat<N>(METHOD == MAXIMUM ? LOWEST : 0.0f);
  if constexpr (METHOD == MAXIMUM) {
    // A repeated element is never greater.
    for_each_tap([&](u32 tap, Pack<N> values, bool) {
      EACH(i) if (values.at[i] > result.at[i]) result.at[i] = values.at[i], argmax.at[i] = tap;
    });
  } else {
    for_each_tap([&](u32, Pack<N> values, bool is_real) { EACH(i) result.at[i] += is_real ? values.at[i] : 0.0f; });
  }
  if constexpr (METHOD == AVERAGE) {
    const float share = __frcp_rn(averaged(p.rows, row) * averaged(p.columns, column));
    EACH(i) result.at[i] *= share;
  } else if constexpr (METHOD == STOCHASTIC) {
    Pack<N> thresholds = load<N>(p.fractions + pack * N), running = splat<N>(0.0f);
    EACH(i) thresholds.at[i] *= result.at[i], result.at[i] = 0.0f;
    for_each_tap([&](u32 tap, Pack<N> values, bool is_real) {
      if (is_real) EACH(i) {
        running.at[i] += values.at[i];
        if (argmax.at[i] == none && running.at[i] >= thresholds.at[i]) result.at[i] = values.at[i], argmax.at[i] = tap;
      }
    });
  }

  p.output.finish(pack * N, result);
  store_argmax(p, pack * N, argmax);
}

struct SharedWindowParams {
  PoolParams pool;
  // A power of two.
  u32 lanes;
};

// Pools a large window, for which one thread would wait for memory many times. Some threads of a block share it.
template <int N>
DEVICE void pool_by_lanes(const PoolParams& p, u32 lanes) {
  constexpr u32 BATCH = 8;
  const u32 breadth = BLOCK / lanes, lane = threadIdx.x / breadth, pack = blockIdx.x * breadth + threadIdx.x % breadth;
  u32 item = min(pack, p.packs - 1) * N;
  const u32 channel = p.channels.pop(item), column = p.columns.output.pop(item), row = p.rows.output.pop(item);
  const Span rows = covered(p.rows, row), columns = covered(p.columns, column);
  const u32 width = p.columns.input.value, corner = (item * p.rows.input.value + rows.begin) * width + columns.begin;
  const u32 length = rows.length * columns.length;

  // Until the end, an argmax counts the window's real positions, and `length` stands for none.
  Pack<N> result = splat<N>(METHOD == MAXIMUM ? LOWEST : 0.0f);
  Pack<N, u32> argmax;
  EACH(i) argmax.at[i] = length;
  for (u32 first = lane; first < length; first += BATCH * lanes) {
    Loading<N> packs[BATCH];
    UNROLLED(turn, BATCH) {
      const u32 at = first + turn * lanes, pixel = corner + at + at / columns.length * (width - columns.length);
      if (at < length) packs[turn].start(p.input + (pixel * p.input_pitch + channel));
    }
    all_loads_started();
    UNROLLED(turn, BATCH) {
      const Pack<N> values = packs[turn].template get<First>();
      const u32 at = first + turn * lanes;
      if constexpr (METHOD == AVERAGE) result += values;
      else EACH(i) if (at < length && values.at[i] > result.at[i]) result.at[i] = values.at[i], argmax.at[i] = at;
    }
  }

  __shared__ Pack<N> results[BLOCK];
  __shared__ Pack<N, u32> argmaxes[METHOD == MAXIMUM ? BLOCK : 1];
  for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
    if (lane >= distance && lane < 2 * distance) {
      results[threadIdx.x] = result;
      if constexpr (METHOD == MAXIMUM) argmaxes[threadIdx.x] = argmax;
    }
    __syncthreads();
    if (lane >= distance) continue;
    const u32 other = threadIdx.x + distance * breadth;
    if constexpr (METHOD == AVERAGE) result += results[other];
    else EACH(i) {
      const float value = results[other].at[i];
      const u32 at = argmaxes[other].at[i];
      if (value > result.at[i] || (value == result.at[i] && at < argmax.at[i])) result.at[i] = value, argmax.at[i] = at;
    }
  }
  if (lane != 0 || pack >= p.packs) return;

  if constexpr (METHOD == AVERAGE) {
    const float share = __frcp_rn(averaged(p.rows, row) * averaged(p.columns, column));
    EACH(i) result.at[i] *= share;
  } else if (p.argmax) {
    EACH(i) {
      const u32 at = argmax.at[i];
      argmax.at[i] = at < length ? tap_at(p, rows, columns, at / columns.length, at % columns.length) : no_tap(p);
    }
    store_argmax(p, pack * N, argmax);
  }
  p.output.finish(pack * N, result);
}

// Each input gathers from the windows that cover it, so no two threads write one element.
template <int N>
DEVICE void pool_gradient(const PoolParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 item = pack * N;
  const u32 channel = p.channels.pop(item), x = p.columns.input.pop(item), y = p.rows.input.pop(item);
  const Span rows = covering(p.rows, y), columns = covering(p.columns, x);
  const u32 width = p.columns.output.value, corner = (item * p.rows.output.value + rows.begin) * width + columns.begin;
  Pack<N> total = splat<N>(0.0f);
  for_each_position(rows, columns, [&](u32 down, u32 across, bool is_real) {
    const u32 index = (corner + down * width + across) * p.channels.value + channel;
    const Pack<N> gradient = load<N>(p.input + index);
    const u32 tap_row = rows.first_tap - down * p.rows.stride.value;
    const u32 tap = tap_row * p.columns.kernel.value + columns.first_tap - across * p.columns.stride.value;
    if constexpr (METHOD == AVERAGE) {
      const float share = __frcp_rn(averaged(p.rows, rows.begin + down) * averaged(p.columns, columns.begin + across));
      EACH(i) if (is_real) total.at[i] += gradient.at[i] * share;
    } else if constexpr (ARGMAX_ARE_BYTES) {
      const Pack<N, u8> argmax = load<N>(static_cast<const u8*>(p.argmax) + index);
      const u32 wanted = is_real ? tap : ~0u;
      EACH(i) if (argmax.at[i] == wanted) total.at[i] += gradient.at[i];
    } else {
      const Pack<N> argmax = load<N>(static_cast<const float*>(p.argmax) + index);
      EACH(i) if (is_real && argmax.at[i] == float(tap)) total.at[i] += gradient.at[i];
    }
  });
  p.output.finish(pack * N, total);
}

// The second bound lets a batch have its registers; 0 leaves the choice to the compiler.
BOUNDED_KERNEL(pool_1, PoolParams, BLOCK, HEIGHT > 0 ? 0 : 2) { pool<1>(p); }

BOUNDED_KERNEL(pool_wide, PoolParams, BLOCK, HEIGHT > 0 ? 0 : 2) { pool<WIDE>(p); }

constexpr bool SHARES_WINDOWS = METHOD != STOCHASTIC && HEIGHT == 0;

KERNEL(pool_by_lanes_1, SharedWindowParams) { if constexpr (SHARES_WINDOWS) pool_by_lanes<1>(p.pool, p.lanes); }

KERNEL(pool_by_lanes_wide, SharedWindowParams) { if constexpr (SHARES_WINDOWS) pool_by_lanes<WIDE>(p.pool, p.lanes); }

PACKED_KERNELS(pool_gradient, PoolParams)
