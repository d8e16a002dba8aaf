// Copies parts of a matrix into the order in which the tiles read them.

namespace {

// Part of an operand, where it lies.
struct Lying {
  const Stored* data;
  Size row, step;
};

struct Span {
  Size first, size;
};

// The `i`th of `parts` nearly equal parts, which begin at multiples of `unit`.
Span part(Size whole, Size parts, Size i, Size unit = 1) {
  Size units = (whole + unit - 1) / unit, first = units * i / parts * unit;
  return {first, std::min(units * (i + 1) / parts * unit, whole) - first};
}

Size parts_of(Size whole, Size most) { return std::max<Size>((whole + most - 1) / most, 1); }

// Exchanges the lanes of `a` whose place has the bit STEP with those of `b` whose place lacks it.
template <Size STEP, Size... I>
INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<Size, I...>) {
#ifdef __clang__
#define SHUFFLED(places) __builtin_shufflevector(a, b, places...)
#else
#define SHUFFLED(places) __builtin_shuffle(a, b, Flags{places...})
#endif
  Vec low = SHUFFLED((I & STEP ? LANES + I - STEP : I));
  b = SHUFFLED((I & STEP ? LANES + I : I + STEP));
  a = low;
}

template <Size STEP = LANES / 2>
INLINE void transpose(Vec (&square)[LANES]) {
#pragma GCC unroll 16
  for (Size i = 0; i < LANES; i++)
    if (!(i & STEP))
      exchange<STEP>(square[i], square[i + STEP], std::make_integer_sequence<Size, LANES>());
  if constexpr (STEP > 1) transpose<STEP / 2>(square);
}

// Row i goes to `row(i)`, where its last vector is filled with zeros.
template <class Row>
void copy_matrix(Lying from, Size rows, Size columns, Row row) {
  if (from.step == 1) {
    for (Size i = 0; i < rows; i++)
      for (Size j = 0; j < columns; j += LANES)
        store(row(i) + j, load(from.data + i * from.row + j, columns - j));
    return;
  }
  for (Size j = 0; j < columns; j += LANES) {
    Size i = 0;
    for (; from.row == 1 && j + LANES <= columns && i + LANES <= rows; i += LANES) {
      Vec square[LANES];
#pragma GCC unroll 16
      for (Size n = 0; n < LANES; n++) square[n] = load(from.data + (j + n) * from.step + i);
      transpose(square);
#pragma GCC unroll 16
      for (Size n = 0; n < LANES; n++) store(row(i + n) + j, square[n]);
    }
    for (; i < rows; i++)
      for (Size n = j; n < j + LANES; n++)
        row(i)[n] = n < columns ? Real(from.data[i * from.row + n * from.step]) : 0;
  }
}

void copy_matrix(Lying from, Size rows, Size columns, Real* to, Size apart) {
  copy_matrix(from, rows, columns, [=](Size i) { return to + i * apart; });
}

// Asks for a matrix from memory, a line of the cache at each call.
struct Fetcher {
  uintptr_t at = uintptr_t(&INF);  // An address that is not mapped would be looked up each time.
  Size step = 0, lines = 1, left = 1, gap = 0, runs = 0;

  Fetcher() = default;

  // `runs` of `length` elements, whose starts lie `apart`.
  template <class T>
  Fetcher(const T* data, Size runs, Size length, Size apart)
      : at(uintptr_t(data)), step(64), runs(runs) {
    left = lines = (at % 64 + length * sizeof(T) + 63) / 64;
    gap = apart * sizeof(T) - lines * 64;
  }

  bool is_done() const { return !step; }

  INLINE void operator()() {
    __builtin_prefetch((const void*)at, 0, 2);
    at += step;
    if (__builtin_expect(--left, 1)) return;
    if (--runs > 0) {
      at += gap, left = lines;
    } else {
      at -= step, step = 0;  // `left` stays below zero
    }
  }
};

}  // namespace
