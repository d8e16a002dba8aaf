// The product of a few rows and a few vectors of columns, which fills the registers.

namespace {

#if VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int TILE_VECTORS = 4;  // of 32 registers
#else
constexpr int TILE_VECTORS = 2;  // of 16
#endif
constexpr int TILE_ROWS = 6;
constexpr Size PANEL = TILE_VECTORS * LANES;
constexpr Size RUN = 256;  // So many terms are added in a row, which bounds the rounding error.

// Memory that is kept between calls, and begins a line of the cache.
struct Buffer {
  std::vector<Real> memory;

  // What it held is lost if it grows.
  Real* of(Size size) {
    if (Size(memory.size()) < size + 16) memory = std::vector<Real>(size + 16);
    return memory.data() + -uintptr_t(memory.data()) % 64 / sizeof(Real);
  }
};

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

// With 16 registers, GCC would read the vector from memory again for each row of a tile.
INLINE Vec in_register(Vec x) {
#if defined(__AVX__) && VECTOR_BYTES <= 32
  asm("" : "+x"(x));
#endif
  return x;
}

template <int ROWS, int VECTORS>
struct Tile {
  Vec sums[ROWS][VECTORS];

  INLINE Tile() {
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = Vec{};
  }

  // One step along the depth. `left` gives each row's element.
  template <class Element>
  INLINE void add(Element left, const Real* right) {
    Vec across[VECTORS];
#pragma GCC unroll 8
    for (int n = 0; n < VECTORS; n++) across[n] = in_register(load(right + n * LANES));
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++)
      sums[i / VECTORS][i % VECTORS] += all(left(i / VECTORS)) * across[i % VECTORS];
  }

  INLINE void write(Result c, bool adds) const {
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++) {
      Real* to = c.data + i / VECTORS * c.row + i % VECTORS * LANES;
      store(to, adds ? load(to) + sums[i / VECTORS][i % VECTORS] : sums[i / VECTORS][i % VECTORS]);
    }
  }
};

// The function `run` of a kernel, for a tile of this size.
template <template <int, int> class Kernel, int V = TILE_VECTORS>
auto sized(int rows, int vectors) -> decltype(&Kernel<1, 1>::run) {
  static constexpr decltype(&Kernel<1, 1>::run) KNOWN[] = {
      Kernel<1, V>::run, Kernel<2, V>::run, Kernel<3, V>::run,
      Kernel<4, V>::run, Kernel<5, V>::run, Kernel<6, V>::run};
  if constexpr (V > 1)
    if (vectors < V) return sized<Kernel, V - 1>(rows, vectors);
  return KNOWN[rows - 1];
}

}  // namespace
