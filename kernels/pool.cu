// Pooling and its gradient, channels-last. A thread takes one pixel of a pack of channels.

enum Method : u32 { MAXIMUM, AVERAGE, STOCHASTIC };

struct PoolParams {
  Output output;
  // The image, or the gradient of the pooled image.
  const First* input;
  const Second* fractions;
  // May be null.
  void* winners;
  u32 packs;
  Divisor channels;
  Axis rows, columns;
  Method method;
  u32 winners_are_bytes;
};

// The part of the input under one window, along one axis.
struct Span {
  u32 begin, end;
  // The tap at `begin`.
  u32 first_tap;
};

DEVICE Span covered(const Axis& axis, u32 output) {
  const u32 start = output * axis.stride.value, padded_begin = max(start, axis.pad);
  const u32 padded_end = min(max(start + axis.kernel.value, axis.pad), axis.input.value + axis.pad);
  return {padded_begin - axis.pad, padded_end - axis.pad, padded_begin - start};
}

// This axis's factor in the divisor of an average: padding counts, what lies beyond it does not.
DEVICE u32 averaged(const Axis& axis, u32 output) {
  const u32 start = output * axis.stride.value, padded = axis.input.value + 2 * axis.pad;
  return start < padded ? min(padded - start, axis.kernel.value) : 1;
}

// The windows that cover one input position.
DEVICE Span covering(const Axis& axis, u32 input) {
  const u32 padded = input + axis.pad;
  const u32 begin = padded < axis.kernel.value ? 0 : axis.stride.divide(padded - axis.kernel.value) + 1;
  return {begin, min(axis.stride.divide(padded) + 1, axis.output.value), 0};
}

template <int N>
DEVICE void pool(const PoolParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 item = pack * N;
  const u32 channel = p.channels.pop(item), column = p.columns.output.pop(item), row = p.rows.output.pop(item);
  const Span rows = covered(p.rows, row), columns = covered(p.columns, column);
  const auto for_each_tap = [&](auto visit) {
    const auto visit_at = [&](u32 down, u32 across) {
      const u32 pixel = (item * p.rows.input.value + rows.begin + down) * p.columns.input.value + columns.begin + across;
      const u32 tap = (rows.first_tap + down) * p.columns.kernel.value + columns.first_tap + across;
      visit(tap, load<N>(p.input + pixel * p.channels.value + channel));
    };
    if (rows.end == rows.begin + 3 && columns.end == columns.begin + 3) {
      // The usual window, with all its loads in flight at once.
#pragma unroll
      for (u32 position = 0; position < 9; ++position) visit_at(position / 3, position % 3);
      return;
    }
    for (u32 down = 0; rows.begin + down < rows.end; ++down) {
      for (u32 across = 0; columns.begin + across < columns.end; ++across) visit_at(down, across);
    }
  };

  const u32 none = p.rows.kernel.value * p.columns.kernel.value;
  u32 winners[N];
  EACH(i) winners[i] = none;
  Pack<N> result = splat<N>(p.method == MAXIMUM ? LOWEST : 0.0f);
  if (p.method == MAXIMUM) {
    for_each_tap([&](u32 tap, Pack<N> values) {
      EACH(i) if (values.at[i] > result.at[i]) result.at[i] = values.at[i], winners[i] = tap;
    });
  } else {
    for_each_tap([&](u32, Pack<N> values) { EACH(i) result.at[i] += values.at[i]; });
  }
  if (p.method == AVERAGE) {
    const float share = 1.0f / (float(averaged(p.rows, row)) * float(averaged(p.columns, column)));
    EACH(i) result.at[i] *= share;
  } else if (p.method == STOCHASTIC) {
    Pack<N> thresholds = load<N>(p.fractions + pack * N), running = splat<N>(0.0f);
    EACH(i) thresholds.at[i] *= result.at[i], result.at[i] = 0.0f;
    for_each_tap([&](u32 tap, Pack<N> values) {
      EACH(i) {
        running.at[i] += values.at[i];
        if (winners[i] == none && running.at[i] >= thresholds.at[i]) result.at[i] = values.at[i], winners[i] = tap;
      }
    });
  }

  p.output.finish(pack * N, result);
  if (p.winners && p.winners_are_bytes) {
    Pack<N, u8> bytes;
    EACH(i) bytes.at[i] = winners[i];
    store(static_cast<u8*>(p.winners) + pack * N, bytes);
  } else if (p.winners) {
    Pack<N> numbers;
    EACH(i) numbers.at[i] = winners[i];
    store(static_cast<float*>(p.winners) + pack * N, numbers);
  }
}

// Each input gathers from the windows that cover it, so no two threads write one element.
template <int N>
DEVICE void pool_gradient(const PoolParams& p) {
  const u32 pack = thread_index();
  if (pack >= p.packs) return;
  u32 item = pack * N;
  const u32 channel = p.channels.pop(item), x = p.columns.input.pop(item), y = p.rows.input.pop(item);
  const Span rows = covering(p.rows, y), columns = covering(p.columns, x);
  Pack<N> total = splat<N>(0.0f);
  const auto for_each_window = [&](auto visit) {
    const auto visit_at = [&](u32 row, u32 column) {
      const u32 index = ((item * p.rows.output.value + row) * p.columns.output.value + column) * p.channels.value + channel;
      const u32 down = y + p.rows.pad - row * p.rows.stride.value, across = x + p.columns.pad - column * p.columns.stride.value;
      visit(row, column, index, down * p.columns.kernel.value + across, load<N>(p.input + index));
    };
    if (rows.end == rows.begin + 3 && columns.end == columns.begin + 3) {
#pragma unroll
      for (u32 position = 0; position < 9; ++position) visit_at(rows.begin + position / 3, columns.begin + position % 3);
      return;
    }
    for (u32 row = rows.begin; row < rows.end; ++row) {
      for (u32 column = columns.begin; column < columns.end; ++column) visit_at(row, column);
    }
  };
  if (p.method == AVERAGE) {
    for_each_window([&](u32 row, u32 column, u32, u32, Pack<N> gradient) {
      const float share = __frcp_rn(float(averaged(p.rows, row)) * float(averaged(p.columns, column)));
      EACH(i) total.at[i] += gradient.at[i] * share;
    });
  } else if (p.winners_are_bytes) {
    for_each_window([&](u32, u32, u32 index, u32 tap, Pack<N> gradient) {
      const Pack<N, u8> winners = load<N>(static_cast<const u8*>(p.winners) + index);
      EACH(i) total.at[i] += winners.at[i] == tap ? gradient.at[i] : 0.0f;
    });
  } else {
    for_each_window([&](u32, u32, u32 index, u32 tap, Pack<N> gradient) {
      const Pack<N> winners = load<N>(static_cast<const float*>(p.winners) + index);
      EACH(i) total.at[i] += winners.at[i] == float(tap) ? gradient.at[i] : 0.0f;
    });
  }
  p.output.finish(pack * N, total);
}

PACKED_KERNELS(pool, PoolParams)
PACKED_KERNELS(pool_gradient, PoolParams)
