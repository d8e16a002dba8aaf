// A product of few rows, summed in float64 from operands that may lie in float32.
// wide.py states what it computes. Each sum is taken by one thread, in one order.

namespace {

#if VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int ACROSS = 5;  // vectors or columns of a tile, with 32 registers
#else
constexpr int ACROSS = 3;
#endif
constexpr int DOWN = 4;  // rows of a tile
constexpr Size HEIGHT = 16, WIDTH = 11 * ACROSS * LANES;  // of a block of the result
constexpr Size STEPS = 16;  // of a sum, while they are in cache

struct Matrix {
  void* data;
  Size batch, row, step, is_single;

  template <class T>
  T* at(Size b, Size i, Size j) const {
    return (T*)data + b * batch + i * row + j * step;
  }
};

// As wide.py lays it out.
struct Call {
  Matrix left, right, result;
  Size batch, rows, columns, depth, threads;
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

// Some steps of a tile whose right operand lies along its rows. They go on from `so_far`, if given.
// A tile of one vector may have fewer than LANES columns.
template <int ROWS, int VECTORS, class T, class To>
void weighted(Left a, const T* b, Size b_row, const double* so_far, To* c, Size c_row, Size steps,
              Size columns) {
  const Size n = VECTORS > 1 ? LANES : columns;
  Vec sums[ROWS][VECTORS];
  EACH(i, ROWS) EACH(j, VECTORS) sums[i][j] = so_far ? load(so_far + i * WIDTH + j * LANES) : Vec{};
  for (Size k = 0; k < steps; k++, a.data += a.step, b += b_row) {
    __builtin_prefetch((const void*)(uintptr_t(b) + STEPS * b_row * sizeof(T)));
    Vec y[VECTORS];
    EACH(j, VECTORS) y[j] = in_register(widening(b + j * LANES, n));
    EACH(i, ROWS) EACH(j, VECTORS) sums[i][j] += all(a.data[i * a.row]) * y[j];
  }
  EACH(i, ROWS) EACH(j, VECTORS) put(c + i * c_row + j * LANES, sums[i][j], n);
}

template <class T, class To>
void by_weights(const Call& c, Block at) {
  alignas(64) double sums[HEIGHT * WIDTH];
  for (Size k = 0; k < c.depth; k += STEPS)
    for (Size j = 0, columns; j < at.columns; j += columns) {
      columns = at.columns - j < LANES ? at.columns - j
                                       : std::min<Size>((at.columns - j) / LANES, ACROSS) * LANES;
      for (Size i = 0; i < at.rows; i += DOWN) {
        double* partial = sums + i * WIDTH + j;
        auto into = [&](auto* to, Size row) {
          with_count<DOWN>(at.rows - i, [&](auto rows) {
            with_count<ACROSS>(std::max<Size>(columns / LANES, 1), [&](auto vectors) {
              weighted<rows, vectors>(
                  {c.left.at<double>(at.item, at.row + i, k), c.left.row, c.left.step},
                  c.right.at<T>(at.item, k, at.column + j), c.right.row, k ? partial : nullptr, to,
                  row, std::min(c.depth - k, STEPS), columns);
            });
          });
        };
        if (k + STEPS < c.depth) into(partial, WIDTH);
        else into(c.result.at<To>(at.item, at.row + i, at.column + j), c.result.row);
      }
    }
}

template <class T, class To>
void multiply(const Call& c) {
  const Size down = round_up(c.rows, HEIGHT) / HEIGHT, across = round_up(c.columns, WIDTH) / WIDTH;
  const bool is_large = double(c.batch) * c.rows * c.columns * c.depth > 1 << 18;
#pragma omp parallel for schedule(static) num_threads(c.threads) if (c.threads > 1 && is_large)
  for (Size task = 0; task < c.batch * down * across; task++) {
    Size row = task / across % down * HEIGHT, column = task % across * WIDTH;
    Block at{task / across / down, row, column, std::min(c.rows - row, HEIGHT),
             std::min(c.columns - column, WIDTH)};
    c.right.step == 1 ? by_weights<T, To>(c, at) : by_dots<T, To>(c, at);
  }
}

}  // namespace

// Of the right operand and the result, one is in float32.
extern "C" void wide_matmul(const Call* call) {
  call->right.is_single ? multiply<float, double>(*call) : multiply<double, float>(*call);
}
