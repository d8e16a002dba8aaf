// Products of so few rows that they do not pay for copying the weights.

namespace {

constexpr Size THIN = 3, DOTS = 8;

// The products of `x` with up to DOTS dense columns, which lie `apart`.
void dots(const Stored* x, const Stored* w, Size apart, Size count, Size depth, Real* to) {
  Vec sums[DOTS] = {};
  for (Size first = 0; first < depth; first += RUN * LANES / 4) {
    Vec run[DOTS] = {};
    for (Size k = first; k < std::min(first + RUN * LANES / 4, depth); k += LANES) {
      const Vec own = load(x + k, depth - k);
#pragma GCC unroll 8
      for (Size n = 0; n < DOTS; n++) {
        const Stored* column = w + std::min(n, count - 1) * apart + k;
        __builtin_prefetch((const void*)(uintptr_t(column) + DOTS * apart * sizeof(Stored)), 0, 2);
        run[n] += own * load(column, depth - k);
      }
    }
    for (Size n = 0; n < DOTS; n++) sums[n] += run[n];
  }
  for (Size n = 0; n < count; n++) to[n] = total(sums[n]);
}

// Adds COUNT dense rows of `w`, each times its element of a row of `x`, to that row of the result.
template <int ROWS, int COUNT>
INLINE void add_rows(Lying x, Lying w, Size width, Result to) {
  Vec factors[ROWS][COUNT];
#pragma GCC unroll 24
  for (int n = 0; n < ROWS * COUNT; n++)
    factors[n / COUNT][n % COUNT] = all(x.data[n / COUNT * x.row + n % COUNT * x.step]);
  auto add = [&](Size j, Size lanes) __attribute__((always_inline)) {
    Vec sums[ROWS] = {};
#pragma GCC unroll 8
    for (int k = 0; k < COUNT; k++) {
      const Vec weights = load(w.data + k * w.row + j, lanes);
#pragma GCC unroll 3
      for (int i = 0; i < ROWS; i++) sums[i] += factors[i][k] * weights;
    }
#pragma GCC unroll 3
    for (int i = 0; i < ROWS; i++)
      store(to.data + i * to.row + j, load(to.data + i * to.row + j) + sums[i]);
  };
  Size j = 0;
  for (; j + LANES <= width; j += LANES) add(j, LANES);
  if (j < width) add(j, width - j);
}

template <int ROWS>
void add_product(Lying x, Lying w, Size depth, Size width, Result to) {
  auto from = [](Lying m, Size step) { return Lying{m.data + step, m.row, m.step}; };
  Size k = 0;
  for (; k + DOTS <= depth; k += DOTS)
    add_rows<ROWS, DOTS>(from(x, k * x.step), from(w, k * w.row), width, to);
  for (; k < depth; k++) add_rows<ROWS, 1>(from(x, k * x.step), from(w, k * w.row), width, to);
}

}  // namespace
