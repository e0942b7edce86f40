// Operations steered by indices that are stored as floats, and random numbers. A wrong index never becomes an address.

typedef struct {
  uint items, table_rows, index_count;
  Divisor columns;
} TableParams;

#define TABLE_KERNEL(name) KERNEL name(OUT(result), IN(input), IN(indices), const TableParams p)

TABLE_KERNEL(gather) {
  uint row = item_index();
  if (row >= p.items) return;
  const uint column = pop(&row, p.columns);
  const float index = START(indices)[row];
  START(result)[item_index()] = is_below(index, p.table_rows) ? START(input)[truncated(index) * p.columns.value + column] : 0.0f;
}

// A work-item owns one column of every n-th row of the table, so that sums need no atomics and keep their order.
TABLE_KERNEL(scatter) {
  uint owner = item_index();
  if (owner >= p.items) return;
  const uint column = pop(&owner, p.columns), owners = divide(p.items, p.columns), width = p.columns.value;
  for (uint row = owner; row < p.table_rows; row += owners) START(result)[row * width + column] = 0.0f;
  for (uint i = 0; i < p.index_count; ++i) {
    const float index = START(indices)[i];
    if (is_below(index, p.table_rows) && truncated(index) % owners == owner) {
      START(result)[truncated(index) * width + column] += START(input)[i * width + column];
    }
  }
}

typedef struct {
  uint count, limit;
  // What to report of a wrong index, beside its value.
  uint refusal;
  // NaN if no value is ignored.
  float ignored;
} CheckParams;

KERNEL check_indices(OUT(fault), IN(indices), const CheckParams p) {
  if (item_index() >= p.count) return;
  const float index = START(indices)[item_index()];
  if (is_below(index, p.limit) || trunc(index) == p.ignored) return;
  if (report(START(fault), p.refusal)) START(fault)[1] = index;
}

typedef struct {
  uint count, stream;
} RandomParams;

// Bit for bit the numbers of `uniform_at` in rust/engine/src/random.rs.
KERNEL random_numbers(OUT(result), IN(key), const RandomParams p) {
  if (item_index() >= p.count) return;
  global const uint *key = (global const uint *)START(key);
  ulong bits = upsample(key[1], key[0]) + upsample(p.stream, item_index()) * 0x9E3779B97F4A7C15ul;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ul;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBul;
  START(result)[item_index()] = (float)(uint)((bits ^ bits >> 31) >> 40) * 0x1p-24f;
}
