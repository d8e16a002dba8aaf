// Products of matrices that fit a cache.

namespace {

constexpr Size DEPTH_BLOCK = 128;

// `count` tiles, one below the other.
template <int ROWS, int VECTORS>
struct Tiles {
  static void run(const Left& left, const Right& right, const Result& result, Size count,
                  Size depth, bool adds) {
    Left a = left;
    Result c = result;
    for (const Right b = right; count--; a.data += ROWS * a.row, c.data += ROWS * c.row) {
      Tile<ROWS, VECTORS> tile;
      const Real *x = a.data, *y = b.data;
#pragma GCC unroll 2
      for (Size k = 0; k < depth; k++, x += a.step, y += b.step)
        tile.add([&](int i) { return x[i * a.row]; }, y);
      tile.write(c, adds);
    }
  }
};

// The columns `first` to `stop` of a @ b, and what else their vectors hold, into c or onto it.
void multiply(Left a, Right b, Result c, Size rows, Size depth, Size first, Size stop, bool adds) {
  const Size whole = rows / TILE_ROWS, rest = rows % TILE_ROWS, done = rows - rest;
  for (Size k = 0; k < depth || !k; k += DEPTH_BLOCK)
    for (Size n = first / LANES * LANES, width; n < stop; n += width) {
      Size steps = std::min(depth - k, DEPTH_BLOCK);
      Left x{a.data + k * a.step, a.row, a.step};
      Right y{b.data + n / PANEL * b.panel + n % PANEL + k * b.step, b.step};
      if (rows == 1 && b.panel == PANEL && stop - n > 7 * LANES) {
        width = 8 * LANES;  // one row needs so many sums to keep the processor busy
        Tiles<1, 8>::run(x, y, {c.data + n, c.row}, 1, steps, adds || k);
        continue;
      }
      width = std::min(round_up(stop - n, LANES), PANEL - n % PANEL);
      sized<Tiles>(TILE_ROWS, width / LANES)(x, y, {c.data + n, c.row}, whole, steps, adds || k);
      if (!rest) continue;
      x.data += done * a.row;
      sized<Tiles>(rest, width / LANES)(x, y, {c.data + done * c.row + n, c.row}, 1, steps,
                                        adds || k);
    }
}

// A head's rows lie apart, where the processor does not foresee them.
constexpr Size AHEAD = 8;

// Part of a tensor, where it lies.
struct Lying {
  const Stored* data;
  Size row, step;
};

template <bool WRITTEN = false, class T>
INLINE void prefetch(const T* row, Size later, Size width) {
  uintptr_t start = uintptr_t(row) + later * sizeof(T);
  for (Size i = 0; i < width * Size(sizeof(T)); i += 64)
    __builtin_prefetch((const void*)(start + i), WRITTEN);
}

// The same of a @ b.T, for so few rows that transposing b would not pay. Rows are whole vectors.
template <class T>
void dots(Left a, const T* b, Size row, Result c, Size rows, Size depth, Size first, Size stop) {
  for (Size n = first; n < stop; n++) {
    const T* y = b + n * row;
    prefetch(y, AHEAD * row, depth);
    for (Size m = 0; m < rows; m++) {
      const Real* x = a.data + m * a.row;
      Vec even{}, odd{};
      Size k = 0;
      for (; k + LANES < depth; k += 2 * LANES)
        even += load(x + k) * load(y + k), odd += load(x + k + LANES) * load(y + k + LANES);
      if (k < depth) even += load(x + k) * load(y + k);
      c.data[m * c.row + n] = total(even + odd);
    }
  }
}

// Adds the product of one row and `b` to `c`, so many vectors of columns at a time.
template <int VECTORS = 8>
void add_weighted(const Real* a, Lying b, Real* c, Size depth, Size width) {
  constexpr Size SOME = VECTORS * LANES;
  for (; width >= SOME; width -= SOME, b.data += SOME, c += SOME) {
    Vec sums[VECTORS] = {};
    for (Size k = 0; k < depth; k++) {
      const Stored* y = b.data + k * b.row;
      prefetch(y, AHEAD * b.row, SOME);
#pragma GCC unroll 8
      for (int i = 0; i < VECTORS; i++) sums[i] += all(a[k]) * load(y + i * LANES);
    }
#pragma GCC unroll 8
    for (int i = 0; i < VECTORS; i++) store(c + i * LANES, load(c + i * LANES) + sums[i]);
  }
  if constexpr (VECTORS > 1) add_weighted<VECTORS / 2>(a, b, c, depth, width);
}

// a @ b, for so few rows that widening a copy of b would not pay. Rows are whole vectors.
void weighted(Left a, Lying b, Result c, Size rows, Size depth, Size width) {
  constexpr Size RUN = 64;
  std::fill_n(c.data, rows * c.row, Real(0));
  for (Size k = 0; k < depth; k += RUN, b.data += RUN * b.row)
    for (Size m = 0; m < rows; m++)
      add_weighted(a.data + m * a.row + k, b, c.data + m * c.row, std::min(depth - k, RUN), width);
}

// Copies a row, and fills its last vector with zeros.
INLINE void copy_padded(Real* to, const Stored* from, Size row, Size step, Size width) {
  if (step == 1) {
    prefetch(from, AHEAD * row, width);
    for (Size i = 0; i < width; i += LANES) store(to + i, load(from + i, width - i));
  } else {
    for (Size i = 0; i < round_up(width, LANES); i++) to[i] = i < width ? Real(from[i * step]) : 0;
  }
}

typedef Real Four __attribute__((vector_size(4 * sizeof(Real))));

INLINE Four four(const Real* from) { return load<Four>(from); }

template <class Format>
INLINE Four four(const Narrow<Format>* from) {
  typedef uint32_t Wide __attribute__((vector_size(16)));
  return Format::template wide<Four>(Wide{from[0].bits, from[1].bits, from[2].bits, from[3].bits});
}

// The rows `first` to `stop` of `x`, as those columns of the panels at `to`.
Right transposed(Lying x, Size width, Size first, Size stop, Real* to) {
  auto column = [&](Size n) { return to + n / PANEL * PANEL * width + n % PANEL; };
  for (Size n = first / PANEL * PANEL; n < round_up(stop, LANES); n += 4) {
    Size k = 0;
    if (x.step == 1 && first <= n && n + 4 <= stop) {
      for (Size i = n; i < n + 4; i++) prefetch(x.data + i * x.row, AHEAD * x.row, width);
      for (; k + 4 <= width; k += 4) {
        const Stored* from = x.data + n * x.row + k;
        Four a = four(from), b = four(from + x.row);
        Four c = four(from + 2 * x.row), d = four(from + 3 * x.row);
        Four ab{a[0], b[0], a[1], b[1]}, cd{c[0], d[0], c[1], d[1]};
        Four ef{a[2], b[2], a[3], b[3]}, gh{c[2], d[2], c[3], d[3]};
        store(column(n) + k * PANEL, Four{ab[0], ab[1], cd[0], cd[1]});
        store(column(n) + (k + 1) * PANEL, Four{ab[2], ab[3], cd[2], cd[3]});
        store(column(n) + (k + 2) * PANEL, Four{ef[0], ef[1], gh[0], gh[1]});
        store(column(n) + (k + 3) * PANEL, Four{ef[2], ef[3], gh[2], gh[3]});
      }
    }
    for (; k < width; k++)
      for (Size i = n; i < std::min(n + 4, round_up(stop, LANES)); i++)
        column(i)[k * PANEL] = first <= i && i < stop ? Real(x.data[i * x.row + k * x.step]) : 0;
  }
  return {to, PANEL, PANEL * width};
}

}  // namespace
