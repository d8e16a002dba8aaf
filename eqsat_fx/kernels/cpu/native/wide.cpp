// A product of few rows, summed in float64 from operands that may lie in float32.
// wide.py states what it computes. Each sum is taken by one thread, in one order.

namespace {

#if VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int ACROSS = 5;  // vectors or columns of a tile, with 32 registers
#else
constexpr int ACROSS = 3;
#endif
constexpr int DOWN = 4;  // rows of a tile
constexpr Size TILE = ACROSS * LANES;  // Blocks are cut between tiles, so no bit hangs on a cut.
constexpr Size HEIGHT = 16, WIDTH = (255 / TILE + 1) * TILE;  // of a block of the result, at most
constexpr Size STEPS = 64;  // of a sum, while they are in cache

struct Matrix {
  void* data;
  Size batch, row, step;

  template <class T>
  T* at(Size b, Size i, Size j) const {
    return (T*)data + b * batch + i * row + j * step;
  }
};

// As wide.py lays it out.
struct Call {
  Matrix left, right, result;
  Size is_right_single, batch, rows, columns, depth, threads;
};

struct Block {
  Size item, row, column, rows, columns;
};

INLINE Vec widening(const double* from, Size n = LANES) { return load(from, n); }

INLINE Vec widening(const float* from, Size n = LANES) {
  Floats x = load<Floats>(from, n);
#if defined(__AVX__) && (VECTOR_BYTES == 32 || VECTOR_BYTES == 64 && defined(__AVX512F__))
  Vec wide;
  asm("vcvtps2pd %1, %0" : "=v"(wide) : "vm"(x));  // GCC converts each half alone
  return wide;
#else
  return __builtin_convertvector(x, Vec);
#endif
}

INLINE void put(double* to, Vec x, Size n) { store(to, x, n); }
INLINE void put(float* to, Vec x, Size n) { store(to, __builtin_convertvector(x, Floats), n); }

#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < count; i++)

// Calls `run` with the first as a constant, which must be from 1 to MOST.
template <int MOST, class Run>
INLINE void with_count(Size count, Run run) {
  if constexpr (MOST > 1)
    if (count < MOST) return with_count<MOST - 1>(count, run);
  run(std::integral_constant<int, MOST>());
}

// A tile whose right operand lies along the depth. So does the left.
template <int ROWS, int COLUMNS, class T, class To>
void dots(const double* a, Size a_row, const T* b, Size b_row, To* c, Size c_row, Size depth) {
  Vec sums[ROWS][COLUMNS] = {};
  auto add = [&](Size k, Size n) __attribute__((always_inline)) {
    Vec y[COLUMNS];
    EACH(j, COLUMNS) y[j] = widening(b + j * b_row + k, n);
    EACH(i, ROWS) {
      Vec x = in_register(load(a + i * a_row + k, n));
      EACH(j, COLUMNS) sums[i][j] += x * y[j];
    }
  };
  Size k = 0;
  for (; k + LANES <= depth; k += LANES) add(k, LANES);
  if (k < depth) add(k, depth - k);
  EACH(i, ROWS) EACH(j, COLUMNS) c[i * c_row + j] = total(sums[i][j]);
}

template <class T, class To>
void by_dots(const Call& c, Block at) {
  for (Size j = 0; j < at.columns; j += ACROSS)
    for (Size i = 0; i < at.rows; i += DOWN)
      with_count<DOWN>(at.rows - i, [&](auto rows) {
        with_count<ACROSS>(at.columns - j, [&](auto columns) {
          dots<rows, columns>(c.left.at<double>(at.item, at.row + i, 0), c.left.row,
                              c.right.at<T>(at.item, 0, at.column + j), c.right.step,
                              c.result.at<To>(at.item, at.row + i, at.column + j), c.result.row,
                              c.depth);
        });
      });
}

// Some steps of the sums in some rows, whose right operand lies along its rows.
template <class T, class To>
struct Strip {
  Left a;
  const T* b;
  const double* so_far;  // null for the first steps
  To* c;
  Size b_row, c_row, steps;

  // The columns from `first` on. Each vector has `n` of them.
  template <int ROWS, int VECTORS>
  INLINE void tile(Size first, Size n) const {
    Vec sums[ROWS][VECTORS];
    EACH(i, ROWS) EACH(j, VECTORS) {
      sums[i][j] = so_far ? load(so_far + i * WIDTH + first + j * LANES) : Vec{};
    }
    const double* x = a.data;
    const T* from = b + first;
    for (Size k = 0; k < steps; k++, x += a.step, from += b_row) {
      Vec y[VECTORS];
      EACH(j, VECTORS) y[j] = in_register(widening(from + j * LANES, n));
      EACH(i, ROWS) EACH(j, VECTORS) sums[i][j] += all(x[i * a.row]) * y[j];
    }
    EACH(i, ROWS) EACH(j, VECTORS) put(c + i * c_row + first + j * LANES, sums[i][j], n);
  }

  template <int ROWS>
  __attribute__((noinline)) static void run(const Strip strip, Size columns) {
    Size j = 0;
    for (; j + TILE <= columns; j += TILE) strip.tile<ROWS, ACROSS>(j, LANES);
    for (; j < columns; j += LANES) strip.tile<ROWS, 1>(j, columns - j);
  }
};

template <class T, class To>
void by_weights(const Call& c, Block at) {
  alignas(64) double sums[HEIGHT * WIDTH];
  for (Size k = 0; k < c.depth; k += STEPS)
    for (Size i = 0; i < at.rows; i += DOWN) {
      double* partial = sums + i * WIDTH;
      auto into = [&](auto* to, Size row) {
        using Own = Strip<T, std::remove_pointer_t<decltype(to)>>;
        Left a{c.left.at<double>(at.item, at.row + i, k), c.left.row, c.left.step};
        const T* b = c.right.at<T>(at.item, k, at.column);
        Own strip{a, b, k ? partial : nullptr, to, c.right.row, row, std::min(c.depth - k, STEPS)};
        with_count<DOWN>(at.rows - i, [&](auto n) { Own::template run<n>(strip, at.columns); });
      };
      if (k + STEPS < c.depth) into(partial, WIDTH);
      else into(c.result.at<To>(at.item, at.row + i, at.column), c.result.row);
    }
}

INLINE Size pieces(Size whole, Size piece) { return (whole + piece - 1) / piece; }

template <class T, class To>
void multiply(const Call& c) {
  const Size threads = double(c.batch) * c.rows * c.columns * c.depth > 1 << 18 ? c.threads : 1;
  const Size down = pieces(c.rows, HEIGHT);
  const Size share = pieces(c.columns, pieces(threads, c.batch * down));
  const Size width = std::min(round_up(share, TILE), WIDTH), across = pieces(c.columns, width);
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
  for (Size task = 0; task < c.batch * down * across; task++) {
    Size row = task / across % down * HEIGHT, column = task % across * width;
    Block at{task / across / down, row, column, std::min(c.rows - row, HEIGHT),
             std::min(c.columns - column, width)};
    c.right.step == 1 ? by_weights<T, To>(c, at) : by_dots<T, To>(c, at);
  }
}

}  // namespace

// Of the right operand and the result, one is in float32.
extern "C" void wide_matmul(const Call* call) {
  call->is_right_single ? multiply<float, double>(*call) : multiply<double, float>(*call);
}
