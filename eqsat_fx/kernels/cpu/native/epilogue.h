// Takes the steps of an epilogue on one block of a product, while that is in the nearest cache.
//
// The steps are data, so that one build serves all epilogues.

namespace {

// In the order of steps.py's FUNCTIONS, and a cast that rounds.
enum Function : Size {
  CAST, NEG, RECIPROCAL, EXP, ERF, TANH, SIGMOID, RELU, SILU, GELU, GELU_TANH, SQUARE, CUBE,
  POSITIVE, ADD, SUB, MUL, DIV, CLAMP_MIN, CLAMP_MAX, LEAKY_RELU, HARDTANH, WHERE, ROUND,
};

// The block numbered `block`, or with -1 the number.
struct Argument {
  Size block;
  double number;
};

struct Step {
  Function function;
  Size block;
  Argument arguments[3];
};

constexpr Size STRIP = 64;  // columns
constexpr Size BLOCK_SIZE = TILE_ROWS * STRIP;

INLINE Vec rounded(Vec x) {
  Stored narrow[LANES];
  store(narrow, x);
  return load(narrow);
}

// For any x.
INLINE Vec wide_exponential(Vec x) {
  Vec shift = x > 80 ? all(32) : x < -80 ? all(-32) : Vec{};
  Vec factor = x > 80 ? all(7.896296018268e13) : x < -80 ? all(1.266416554909e-14) : all(1);
  return x > 100 ? all(INF) : exponential(x - shift) * factor;
}

INLINE Vec logistic(Vec x) {
  Vec e = wide_exponential(x < 0 ? x : -x);
  return (x < 0 ? e : all(1)) / (1 + e);
}

// Minimax fits: of erf(x) / x up to 1, and of log(1 - erf(x)) from there to 4.
INLINE Vec error_function(Vec x) {
  Vec size = x < 0 ? -x : x, z = x * x, t = (size > 4 ? all(4) : size) - 1;
  Vec near = (z * 7.88912278e-5f - 8.02084225e-4f) * z + 5.18953545e-3f;
  near = (((near * z - 2.68544446e-2f) * z + 0.112836002f) * z - 0.376126271f) * z + 0.12837917f;
  Vec far = (t * 1.66680148e-4f - 1.76051206e-3f) * t + 9.81067785e-3f;
  far = (((far * t - 4.14586394e-2f) * t - 0.843127526f) * t - 2.63896615f) * t - 1.84960552f;
  far = 1 - exponential(far);
  return size < 1 ? near * x + x : x < 0 ? -far : far;
}

// x less |x| times the normal distribution's tail. Minimax fits: of log2(2 * tail), and of 2**x.
INLINE Vec gelu(Vec x) {
  constexpr Real SHIFT = 12583038;  // 1.5 * 2**23 + 126: the sum's low bits are an exponent
  Vec size = x < 0 ? -x : x, t = size > 12 ? all(12) : size;
  Vec y = ((t * -2.83490726e-6f + 3.93776281e-5f) * t - 1.86179954e-4f) * t - 1.36937015e-4f;
  y = ((((y * t + 7.06342096e-3f) * t - 5.24961799e-2f) * t - 0.45920819f) * t - 1.15110517f) * t;
  y = y < -126 ? all(-126) : y;
  Vec shifted = y + SHIFT, r = y - (shifted - SHIFT);
  y = ((r * 1.53533746e-4f + 1.3398879e-3f) * r + 9.61843735e-3f) * r + 5.55033246e-2f;
  y = ((y * r + 0.240226479f) * r + 0.693147203f) * r + 1;
  return (x < 0 ? Vec{} : x) - t * (y * (Vec)((Flags)shifted << 23));
}

// The comparisons are arranged so that a NaN goes through, as it does in eager.
void take(const Step& step, const Result* values, Size rows, Size columns) {
  Vec numbers[3][STRIP / LANES];
  Result from[3];
  for (int n = 0; n < 3; n++) {
    auto [block, number] = step.arguments[n];
    if (block < 0) std::fill_n(numbers[n], STRIP / LANES, all(number));
    from[n] = block < 0 ? Result{(Real*)numbers[n], 0} : values[block];
  }
  const Result to = values[step.block];
#define EACH(value)                                                      \
  for (Size i = 0; i < rows; i++)                                        \
    for (Size j = 0; j < STRIP && j < columns; j += LANES) {             \
      Vec x = load(from[0].data + i * from[0].row + j);                  \
      [[maybe_unused]] Vec y = load(from[1].data + i * from[1].row + j); \
      [[maybe_unused]] Vec z = load(from[2].data + i * from[2].row + j); \
      store(to.data + i * to.row + j, value);                            \
    }                                                                    \
  return
  switch (step.function) {
    case CAST: EACH(x);
    case ROUND: EACH(rounded(x));
    case NEG: EACH(-x);
    case RECIPROCAL: EACH(1 / x);
    case EXP: EACH(wide_exponential(x));
    case ERF: EACH(error_function(x));
    case TANH: EACH(hyperbolic_tangent(x));
    case SIGMOID: EACH(logistic(x));
    case RELU: EACH(x < 0 ? Vec{} : x);
    case SILU: EACH(x * logistic(x));
    case GELU: EACH(gelu(x));
    case GELU_TANH: EACH(x * logistic(x * 1.59576912161f * (1 + 0.044715f * x * x)));
    case SQUARE: EACH(x * x);
    case CUBE: EACH(x * x * x);
    case POSITIVE: EACH(x > 0 ? all(1) : Vec{});
    case ADD: EACH(x + y);
    case SUB: EACH(x - y);
    case MUL: EACH(x * y);
    case DIV: EACH(x / y);
    case CLAMP_MIN: EACH(x < y ? y : x);
    case CLAMP_MAX: EACH(x > y ? y : x);
    case LEAKY_RELU: EACH(x > 0 ? x : x * y);
    case HARDTANH: EACH(x < y ? y : x > z ? z : x);
    case WHERE: EACH(x != 0 ? y : z);
  }
}

}  // namespace
