// Which elements a dropout keeps: a hash of a seed and the element's place, so that the backward
// finds the same ones, and threads need share no state.

namespace {

// The finaliser of SplitMix64.
INLINE uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// From three floats that torch has drawn.
INLINE uint64_t seed_of(const float* drawn) {
  uint64_t seed = 0;
  for (int i = 0; i < 3; i++) seed = mixed(seed + load<uint32_t>(drawn + i) + 0x9e3779b97f4a7c15);
  return seed;
}

// The draws of one row of elements.
struct Draws {
  uint32_t start, twist;
  int32_t least;

  INLINE Draws(uint64_t seed, uint64_t row, double probability) {
    uint64_t key = mixed(seed + row * 0x9e3779b97f4a7c15);
    start = key, twist = key >> 32, least = std::min(probability * 0x1p32, 0x1p32 - 1) - 0x1p31;
  }

  // For the elements from `place` on.
  INLINE Flags kept(Size place) const {
    typedef int32_t Signed __attribute__((vector_size(sizeof(Words))));
    Words x = counting<Words>() * 0x9e3779b9u + (uint32_t(place) * 0x9e3779b9u + start);
    x = (x ^ x >> 16) * 0x21f0aaadu ^ twist;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return __builtin_convertvector((Signed)x >= least, Flags);
  }
};

}  // namespace
