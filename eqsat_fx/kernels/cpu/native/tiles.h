// The product of a few rows and a few vectors of columns, which fills the registers.

namespace {

#if VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int TILE_VECTORS = 4;  // of 32 registers
#else
constexpr int TILE_VECTORS = 2;  // of 16
#endif
constexpr int TILE_ROWS = 6;
constexpr Size PANEL = TILE_VECTORS * LANES;

// Any strides. Its elements are read one by one.
struct Left {
  const Real* data;
  Size row, step;
};

// Read by whole vectors, in panels of PANEL columns that lie `panel` apart.
struct Right {
  const Real* data;
  Size step, panel = PANEL;
};

// Written by whole vectors.
struct Result {
  Real* data;
  Size row;
};

struct Idle {
  void operator()() {}
};

// `count` tiles, one below the other. `aside` runs once for each step along the depth.
template <int ROWS, int VECTORS, class Aside>
void tiles(const Left& left, const Right& right, const Result& result, Size count, Size depth,
           bool adds, Aside& aside) {
  Aside meanwhile = aside;
  Left a = left;
  Result c = result;
  for (const Right b = right; count--; a.data += ROWS * a.row, c.data += ROWS * c.row) {
    Vec sums[ROWS][VECTORS];
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = Vec{};
    const Real *x = a.data, *y = b.data;
#pragma GCC unroll 2
    for (Size k = 0; k < depth; k++, x += a.step, y += b.step) {
      meanwhile();
      Vec across[VECTORS];
#pragma GCC unroll 8
      for (int n = 0; n < VECTORS; n++) across[n] = load(y + n * LANES);
#pragma GCC unroll 24
      for (int i = 0; i < ROWS * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] += all(x[i / VECTORS * a.row]) * across[i % VECTORS];
    }
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++) {
      Real* to = c.data + i / VECTORS * c.row + i % VECTORS * LANES;
      store(to, adds ? load(to) + sums[i / VECTORS][i % VECTORS] : sums[i / VECTORS][i % VECTORS]);
    }
  }
  aside = meanwhile;
}

template <class Aside>
using Tiles = void (*)(const Left&, const Right&, const Result&, Size, Size, bool, Aside&);

template <class Aside, int V = TILE_VECTORS>
Tiles<Aside> tiles_of(int rows, int vectors) {
  static constexpr Tiles<Aside> KNOWN[] = {tiles<1, V>, tiles<2, V>, tiles<3, V>,
                                           tiles<4, V>, tiles<5, V>, tiles<6, V>};
  if constexpr (V > 1)
    if (vectors < V) return tiles_of<Aside, V - 1>(rows, vectors);
  return KNOWN[rows - 1];
}

}  // namespace
