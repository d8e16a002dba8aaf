// Vectors of the type REAL, as wide as the processor's. GCC and Clang pick the instructions.
// Tensors hold the type STORED, which may be narrower.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif
#define INLINE inline __attribute__((always_inline))

namespace {

using Real = REAL;
using Size = int64_t;
constexpr bool SINGLE = sizeof(Real) == 4;
constexpr Size LANES = VECTOR_BYTES / sizeof(Real);
constexpr Real INF = std::numeric_limits<Real>::infinity();

typedef Real Vec __attribute__((vector_size(VECTOR_BYTES)));
typedef std::conditional_t<SINGLE, int32_t, int64_t> Lane;
typedef Lane Flags __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

INLINE Size round_up(Size n, Size step) { return (n + step - 1) / step * step; }

INLINE Vec all(Real x) { return x - Vec{}; }

template <class V>
INLINE V counting() {
  V found{};
  for (int i = 0; i < LANES; i++) found[i] = i;
  return found;
}

// The first `n` lanes.
INLINE Flags leading(Size n) { return counting<Flags>() < Lane(std::min(n, LANES)); }

template <class V = Vec, class T>
INLINE V load(const T* from) {
  V found;
  std::memcpy(&found, from, sizeof found);
  return found;
}

// Reads no more than `n` elements. The other lanes are 0.
template <class V = Vec, class T>
INLINE V load(const T* from, Size n) {
  if (__builtin_expect(n >= LANES, 1)) return load<V>(from);
  T some[LANES] = {};
  for (Size i = 0; i < n; i++) some[i] = from[i];
  return load<V>(some);
}

template <class T, class V>
INLINE void store(T* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

template <class T, class V>
INLINE void store(T* to, V x, Size n) {
  if (__builtin_expect(n >= LANES, 1)) return store(to, x);
  T some[LANES];  // Indexing `x` would put it on the stack for whole vectors too.
  store(some, x);
  for (Size i = 0; i < n; i++) to[i] = some[i];
}

// GCC converts a lane at a time unless each step only doubles or halves the lanes' size.
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));

INLINE Flags widened(Bytes booleans) {
  return __builtin_convertvector(__builtin_convertvector(booleans, Shorts), Flags) != 0;
}

INLINE Bytes narrowed(Flags flags) {
  return __builtin_convertvector(__builtin_convertvector(flags & 1, Shorts), Bytes);
}

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES)));

template <class To, class From>
INLINE To as(From bits) {
  return load<To>(&bits);
}

// The formats of 16 bits, which lie in the low half of a word. W and F are a word and a float, or
// vectors of them. Narrowing rounds to the nearest, a tie to even, and keeps a NaN.
struct BFloat16 {
  template <class F, class W>
  static INLINE F wide(W bits) {
    return as<F>(bits << 16);
  }

  template <class W, class F>
  static INLINE W narrow(F x) {
    W bits = as<W>(x);
    return x != x ? W{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// A subnormal's bits count steps of 2**-24, as do the low bits of a float32 just above 0.5.
struct Float16 {
  template <class F, class W>
  static INLINE F wide(W bits) {
    W size = bits & 0x7fff, normal = (size << 13) + (112 << 23);
    normal = size < 0x7c00 ? normal : normal + (112 << 23);
    W small = as<W>(as<F>(size | 0x3f000000) - 0.5f);
    return as<F>((size < 0x400 ? small : normal) | (bits ^ size) << 16);
  }

  template <class W, class F>
  static INLINE W narrow(F x) {
    W size = as<W>(x) & 0x7fffffff, sign = (as<W>(x) ^ size) >> 16;
    W bits = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    bits = size < 113 << 23 ? as<W>(as<F>(size) + 0.5f) - 0x3f000000 : bits;
    return (x != x ? W{} + 0x7e00 : size >= 143 << 23 ? W{} + 0x7c00 : bits) | sign;
  }
};

// Reads as a float, and rounds a float that it is given. `load` and `store` do so to vectors.
template <class Format>
struct Narrow {
  uint16_t bits;

  Narrow() = default;
  INLINE Narrow(float x) : bits(Format::template narrow<uint32_t>(x)) {}
  INLINE operator float() const { return Format::template wide<float>(uint32_t(bits)); }
};

using Stored = STORED;
constexpr bool NARROW = sizeof(Stored) < sizeof(Real);

template <class Format>
INLINE Floats widened(Halves bits) {
  Words words;
#if defined(__AVX2__) && (VECTOR_BYTES == 32 || VECTOR_BYTES == 64 && defined(__AVX512F__))
#ifdef __F16C__
  if constexpr (std::is_same_v<Format, Float16>) {
    asm("vcvtph2ps %1, %0" : "=v"(words) : "vm"(bits));
    return as<Floats>(words);
  }
#endif
  asm("vpmovzxwd %1, %0" : "=v"(words) : "vm"(bits));  // GCC takes four instructions
#else
  words = __builtin_convertvector(bits, Words);
#endif
  return Format::template wide<Floats>(words);
}

template <class Format>
INLINE Floats load(const Narrow<Format>* from, Size n = LANES) {
  return widened<Format>(load<Halves>(reinterpret_cast<const uint16_t*>(from), n));
}

template <class Format>
INLINE void store(Narrow<Format>* to, Floats x, Size n = LANES) {
  Halves bits = __builtin_convertvector(Format::template narrow<Words>(x), Halves);
  store(reinterpret_cast<uint16_t*>(to), bits, n);
}

// A NaN in `x` is passed over.
INLINE Vec greater(Vec x, Vec known) { return x > known ? x : known; }

template <class Combine>
INLINE Real folded(Vec x, Combine combine) {
  typedef Real Part __attribute__((vector_size(16)));
  constexpr int COUNT = VECTOR_BYTES / 16;
  Part parts[COUNT];
  std::memcpy(parts, &x, sizeof x);
  for (int half = COUNT / 2; half; half /= 2)
    for (int i = 0; i < half; i++) parts[i] = combine(parts[i], parts[i + half]);
  Part last = parts[0];
  if constexpr (SINGLE) last = combine(last, Part{last[2], last[3]});
  return combine(last[0], last[1]);
}

INLINE Real total(Vec x) {
  return folded(x, [](auto a, auto b) { return a + b; });
}

INLINE Real greatest(Vec x) {
  return folded(x, [](auto a, auto b) { return a > b ? a : b; });
}

template <class Function>
INLINE Vec by_lane(Vec x, Function function) {
  for (int i = 0; i < LANES; i++) x[i] = function(x[i]);
  return x;
}

// For x <= 88. What would be subnormal is 0. The polynomial is the Cephes library's.
INLINE Vec exponential(Vec x) {
  if constexpr (!SINGLE) return by_lane(x, [](Real y) { return std::exp(y); });
  constexpr Real SHIFT = 12583039;  // 1.5 * 2**23 + 127: the sum's low bits are an exponent
  Vec shifted = x * Real(1.44269504088896341) + SHIFT, n = shifted - SHIFT;
  Vec r = x - n * Real(0.693359375) + n * Real(2.12194440e-4);
  Vec y = r * Real(1.9875691500e-4) + Real(1.3981999507e-3);
  y = (y * r + Real(8.3334519073e-3)) * r + Real(4.1665795894e-2);
  y = (y * r + Real(1.6666665459e-1)) * r + Real(5.0000001201e-1);
  y = (y * r + 1) * r + 1;
  return x < -87 ? Vec{} : y * (Vec)((Flags)shifted << 23);
}

// Near 0 by the Cephes library's polynomial.
INLINE Vec hyperbolic_tangent(Vec x) {
  if constexpr (!SINGLE) return by_lane(x, [](Real y) { return std::tanh(y); });
  Vec size = x < 0 ? -x : x, z = x * x, e = exponential(-2 * size), far = (1 - e) / (1 + e);
  Vec y = (z * Real(-5.70498872745e-3) + Real(2.06390887954e-2)) * z - Real(5.37397155531e-2);
  y = ((y * z + Real(1.33314422036e-1)) * z - Real(3.33332819422e-1)) * z * x + x;
  return size < Real(0.625) ? y : x < 0 ? -far : far;
}

}  // namespace
