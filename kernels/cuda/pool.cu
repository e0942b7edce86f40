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

template <int N>
DEVICE void pool(const PoolParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 item = pack * N;
  const u32 channel = p.channels.pop(item), column = p.columns.output.pop(item), row = p.rows.output.pop(item);
  const Span rows = covered(p.rows, row), columns = covered(p.columns, column);
  const u32 width = p.columns.input.value, corner = (item * p.rows.input.value + rows.begin) * width + columns.begin;
  const auto tap_at = [&](u32 down, u32 across) {
    return (rows.first_tap + down) * p.columns.kernel.value + columns.first_tap + across;
  };
  const auto address = [&](u32 down, u32 across) {
    return p.input + ((corner + down * width + across) * p.input_pitch + channel);
  };
  const auto for_each_tap = [&](auto visit) {
    if constexpr (HEIGHT > 0) {
      for_each_position(rows, columns, [&](u32 down, u32 across, bool is_real) {
        visit(tap_at(down, across), load<N>(address(down, across)), is_real);
      });
    } else {
      // A large window has few threads, so each keeps a batch of loads in flight.
      constexpr u32 BATCH = 16;
      const u32 length = rows.length * columns.length;
      for (u32 first = 0, down = 0, across = 0; first < length; first += BATCH) {
        Loading<N> packs[BATCH];
        u32 taps[BATCH];
        UNROLLED(turn, BATCH) {
          taps[turn] = tap_at(down, across);
          packs[turn].start(address(down, across));
          if (first + turn + 1 < length && ++across == columns.length) across = 0, ++down;
        }
        all_loads_started();
        UNROLLED(turn, BATCH) visit(taps[turn], packs[turn].template get<First>(), first + turn < length);
      }
    }
  };

  const u32 none = p.rows.kernel.value * p.columns.kernel.value;
  u32 argmax[N];
  EACH(i) argmax[i] = none;
  Pack<N> result = splat<N>(METHOD == MAXIMUM ? LOWEST : 0.0f);
  if constexpr (METHOD == MAXIMUM) {
    // A repeated element is never greater.
    for_each_tap([&](u32 tap, Pack<N> values, bool) {
      EACH(i) if (values.at[i] > result.at[i]) result.at[i] = values.at[i], argmax[i] = tap;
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
        if (argmax[i] == none && running.at[i] >= thresholds.at[i]) result.at[i] = values.at[i], argmax[i] = tap;
      }
    });
  }

  p.output.finish(pack * N, result);
  if constexpr (ARGMAX_ARE_BYTES) {
    Pack<N, u8> bytes;
    EACH(i) bytes.at[i] = argmax[i];
    store(static_cast<u8*>(p.argmax) + pack * N, bytes);
  } else if (p.argmax) {
    Pack<N> numbers;
    EACH(i) numbers.at[i] = argmax[i];
    store(static_cast<float*>(p.argmax) + pack * N, numbers);
  }
}

// An average over a large window, where one thread would wait for memory many times. Some lanes of a warp share it.
template <int N>
DEVICE void average_by_lanes(const PoolParams& p) {
  constexpr u32 LANES = 8, BREADTH = WARP / LANES, BATCH = 8;
  const u32 pack = thread_index() / WARP * BREADTH + threadIdx.x % BREADTH, member = threadIdx.x % WARP / BREADTH;
  u32 item = min(pack, p.packs - 1) * N;
  const u32 channel = p.channels.pop(item), column = p.columns.output.pop(item), row = p.rows.output.pop(item);
  const Span rows = covered(p.rows, row), columns = covered(p.columns, column);
  const u32 width = p.columns.input.value, corner = (item * p.rows.input.value + rows.begin) * width + columns.begin;
  const u32 length = rows.length * columns.length;
  Pack<N> total = splat<N>(0.0f);
  for (u32 first = member; first < length; first += BATCH * LANES) {
    Loading<N> packs[BATCH];
    UNROLLED(turn, BATCH) {
      const u32 at = first + turn * LANES, pixel = corner + at + at / columns.length * (width - columns.length);
      if (at < length) packs[turn].start(p.input + (pixel * p.input_pitch + channel));
    }
    all_loads_started();
    UNROLLED(turn, BATCH) total += packs[turn].template get<First>();
  }
  const float share = __frcp_rn(averaged(p.rows, row) * averaged(p.columns, column));
  EACH(i) {
    for (u32 gap = BREADTH; gap < WARP; gap *= 2) total.at[i] += __shfl_xor_sync(ALL_LANES, total.at[i], gap);
    total.at[i] *= share;
  }
  if (member == 0 && pack < p.packs) p.output.finish(pack * N, total);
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

KERNEL(average_by_lanes_1, PoolParams) { if constexpr (METHOD == AVERAGE && HEIGHT == 0) average_by_lanes<1>(p); }

KERNEL(average_by_lanes_wide, PoolParams) { if constexpr (METHOD == AVERAGE && HEIGHT == 0) average_by_lanes<WIDE>(p); }

PACKED_KERNELS(pool_gradient, PoolParams)
