// Any formula, from a table. Compiling one takes far longer than running it on small values.
//
// The host defines what a compiled formula would for the most inputs and results, and MAX_LOOPS and MAX_TERMS.

typedef struct {
  uint kept_loops, loops, operands, terms, results;
} Formula;

// The table has a Divisor for each loop; each operand's step within a pack and its stride in each loop; four words
// for each term; and the term of each result. The last operand is the output.
#define TABLE ((global const uint *)START(table))
#define OPERAND(index) (TABLE + 3 * formula.loops + (index) * (formula.loops + 1))
#define RESULT_COUNT formula.results
#define EACH_RESULT(r) for (uint r = 0; r < RESULT_COUNT; ++r)
#define BATCH 1

// In the order of rust/opencl/src/kernels/interpreter.rs.
enum { INPUT, CONSTANT, COORDINATE, SELECT, ABS, EXP, LN, SQRT, TANH, TRUNC, RECTIFY,
       ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, GREATEST, LEAST, GREATER, GREATER_OR_EQUAL, EQUAL, GATE };

DEVICE void locate(global const uint *sizes, Formula formula, uint kept, uint reduced, uint *positions) {
  for (uint loop = 0; loop < formula.loops; ++loop) {
    const Divisor size = {sizes[3 * loop], sizes[3 * loop + 1], sizes[3 * loop + 2]};
    if (loop == formula.kept_loops) kept = reduced;
    positions[loop] = pop(&kept, size);
  }
}

DEVICE uint offset_of(global const uint *operand, uint loops, const uint *positions, uint lane) {
  uint offset = lane * operand[0];
  for (uint loop = 0; loop < loops; ++loop) offset += positions[loop] * operand[1 + loop];
  return offset;
}

DEVICE uint result_index(FORMULA_PARAMETERS, uint kept) {
  uint positions[MAX_LOOPS];
  locate(TABLE, formula, kept, 0, positions);
  return offset_of(OPERAND(formula.operands - 1), formula.loops, positions, 0);
}

DEVICE float apply(uint code, float a, float b) {
  switch (code) {
    case ABS: return fabs(a);
    case EXP: return exp_over(a, 1.0f);
    case LN: return logarithm(a);
    case SQRT: return sqrt(a);
    case TANH: return tanh(a);
    case TRUNC: return trunc(a);
    case RECTIFY: return relu(a);
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case POWER: return pow(a, b);
    case GREATEST: return b > a ? b : a;
    case LEAST: return b < a ? b : a;
    case GREATER: return a > b;
    case GREATER_OR_EQUAL: return a >= b;
    case EQUAL: return a == b;
    default: return GATED(float, a, b);
  }
}

DEVICE void evaluate(FORMULA_PARAMETERS, uint kept, uint reduced, Pack *results) {
  const Value inputs[] = {INPUTS};
  global const uint *terms = OPERAND(formula.operands);
  uint positions[MAX_LOOPS];
  float values[MAX_TERMS];
  locate(TABLE, formula, kept, reduced, positions);
#pragma unroll 1
  for (uint lane = 0; lane < WIDTH; ++lane) {
    for (uint index = 0; index < formula.terms; ++index) {
      global const uint *term = terms + 4 * index;
      const uint code = term[0];
      if (code == INPUT || code == COORDINATE) {
        const uint offset = offset_of(OPERAND(term[1]), formula.loops, positions, lane);
        values[index] = code == INPUT ? load_one(inputs[term[1]], offset) : (float)offset;
      } else if (code == CONSTANT) {
        values[index] = as_float(term[1]);
      } else if (code == SELECT) {
        values[index] = values[term[values[term[1]] != 0.0f ? 2 : 3]];
      } else {
        values[index] = apply(code, values[term[1]], values[term[2]]);
      }
    }
    EACH_RESULT(r) ((float *)(results + r))[lane] = values[terms[4 * formula.terms + r]];
  }
}
