// Operations steered by indices that are stored as floats. A wrong index never becomes an address.

struct TableParams {
  float* output;
  const float* input;
  const float* indices;
  u32 threads, table_rows, index_count;
  Divisor columns;
};

KERNEL(gather, TableParams) {
  u32 row = thread_index();
  if (row >= p.threads) return;
  const u32 column = p.columns.pop(row);
  const float index = p.indices[row];
  const bool exists = is_below(index, p.table_rows);
  p.output[thread_index()] = exists ? p.input[__float2uint_rz(index) * p.columns.value + column] : 0.0f;
}

// A thread owns one column of every n-th row of the table, so that sums need no atomics and keep their order.
KERNEL(scatter, TableParams) {
  u32 owner = thread_index();
  if (owner >= p.threads) return;
  const u32 column = p.columns.pop(owner), owners = p.columns.divide(p.threads), width = p.columns.value;
  for (u32 row = owner; row < p.table_rows; row += owners) p.output[row * width + column] = 0.0f;
  for (u32 i = 0; i < p.index_count; ++i) {
    const float index = p.indices[i];
    const u32 row = __float2uint_rz(index);
    if (is_below(index, p.table_rows) && row % owners == owner) {
      p.output[row * width + column] += p.input[i * width + column];
    }
  }
}

struct CheckParams {
  // In host memory. One store reports the step and the value together.
  u64* fault;
  const float* indices;
  u32 count, limit, step;
  // NaN if no value is ignored.
  float ignored;
};

KERNEL(check_indices, CheckParams) {
  if (thread_index() >= p.count) return;
  const float index = p.indices[thread_index()];
  if (!is_below(index, p.limit) && truncf(index) != p.ignored)
    *p.fault = u64(p.step + 1) << 32 | __float_as_uint(index);
}
