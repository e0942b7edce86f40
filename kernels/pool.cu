// Pooling and its gradient, channels-last. A thread takes one pixel of a pack of channels.

enum Method : u32 { MAXIMUM, AVERAGE, STOCHASTIC };

struct PoolParams {
  Output output;
  // The image, or the gradient of the pooled image.
  const float* input;
  const float* fractions;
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
    for (u32 y = rows.begin; y < rows.end; ++y) {
      const u32 line = (item * p.rows.input.value + y) * p.columns.input.value;
      u32 tap = (rows.first_tap + y - rows.begin) * p.columns.kernel.value + columns.first_tap;
#pragma unroll 3
      for (u32 x = columns.begin; x < columns.end; ++x) {
        visit(tap++, load<N>(p.input + (line + x) * p.channels.value + channel));
      }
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
  for (u32 row = rows.begin; row < rows.end; ++row) {
    const u32 line = (item * p.rows.output.value + row) * p.columns.output.value;
    const u32 line_tap = (y + p.rows.pad - row * p.rows.stride.value) * p.columns.kernel.value + x + p.columns.pad;
    for (u32 column = columns.begin; column < columns.end; ++column) {
      const u32 index = (line + column) * p.channels.value + channel, tap = line_tap - column * p.columns.stride.value;
      const Pack<N> gradient = load<N>(p.input + index);
      if (p.method == AVERAGE) {
        const float share = __frcp_rn(float(averaged(p.rows, row)) * float(averaged(p.columns, column)));
        EACH(i) total.at[i] += gradient.at[i] * share;
      } else if (p.winners_are_bytes) {
        const Pack<N, u8> winners = load<N>(static_cast<const u8*>(p.winners) + index);
        EACH(i) if (winners.at[i] == tap) total.at[i] += gradient.at[i];
      } else {
        const Pack<N> winners = load<N>(static_cast<const float*>(p.winners) + index);
        EACH(i) if (winners.at[i] == float(tap)) total.at[i] += gradient.at[i];
      }
    }
  }
  p.output.finish(pack * N, total);
}

PACKED_KERNELS(pool, PoolParams)
PACKED_KERNELS(pool_gradient, PoolParams)
