// A 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a square of four pixels, not 36.
//
// It multiplies every tap with every pixel under the filter, and lets the wrong pairs cancel. That
// is as exact as the direct sum unless some taps or some inputs dwarf the others. Both are checked
// on the way, and so is how much has cancelled. What fails is computed term by term.

namespace {

constexpr Size MOST_SQUARES = 56, PLACES = 16;
constexpr Size JOINED = 2;  // So many levels are multiplied at once.
constexpr Real UNEVEN_TAPS = 16, UNEVEN_INPUTS = 32, CANCELLED = 6, EXTREME = 1e15;

INLINE Vec magnitude(Vec x) { return (Vec)((Flags)x & INT32_MAX); }

// The three transforms along one side. The inputs take the filters' halves, which might underflow.
INLINE void spread_taps(Vec a, Vec b, Vec c, Vec (&to)[4]) {
  to[0] = a, to[1] = a + c + b, to[2] = a + c - b, to[3] = c;
}

INLINE void spread_inputs(Vec a, Vec b, Vec c, Vec d, Vec (&to)[4]) {
  to[0] = a - c, to[1] = (b + c) * 0.5f, to[2] = (c - b) * 0.5f, to[3] = b - d;
}

INLINE void join(Vec a, Vec b, Vec c, Vec d, Vec& first, Vec& second) {
  first = a + b + c, second = b - c - d;
}

// Some squares and some filters.
class Winograd : Blocks {
 public:
  // It does not depend on the threads, since a part's squares are checked together.
  static Size parts(const Call& c) { return parts_of(all_squares(c), MOST_SQUARES); }

  Winograd(const Call& c, Size which, Span columns)
      : Blocks(c, 0), squares(part(all_squares(c), parts(c), which)), columns(columns) {}

  // True if it is spoiled, as a `Task` is.
  bool run() {
    if (!spread_pixels()) return directly(columns);
    bool is_spoiled = false;
    for (Size first = columns.first; first < columns.first + columns.size; first += STRIP)
      if (!add_up(strip(first)) || !write(strip(first))) is_spoiled |= directly(strip(first));
    return is_spoiled;
  }

 private:
  const Span squares, columns;
  const Window window{c.window.channels, of_squares(c.window.y), of_squares(c.window.x)};
  const Size channels = window.channels;
  // Strides that spread rows over a cache's sets.
  const Size row = round_up(channels, 32) + 16, plane = (squares.size | 1) * row;
  const Size of_sums = squares.size * STRIP + 16;
  Real *inputs, *sums;  // (places, squares, channels) and (places, squares, STRIP)

  static Side of_squares(Side x) { return {x.size, x.step, 4, 2, x.padding, 1, (x.made + 1) / 2}; }

  static Size all_squares(const Call& c) {
    const Side &y = c.window.y, &x = c.window.x;
    return c.rows / (y.made * x.made) * of_squares(y).made * of_squares(x).made;
  }

  Span strip(Size first) const {
    return {first, std::min(STRIP, columns.first + columns.size - first)};
  }

  // For up to `most` squares side by side: the first of them, and their upper and lower pixels.
  template <class Visit>
  void for_lines(Size most, Visit visit) const {
    const Size width = c.window.x.made, height = c.window.y.made;
    for (Size i = 0, count; i < squares.size; i += count) {
      const Size line = (squares.first + i) / window.x.made;
      const Size x = (squares.first + i) % window.x.made, y = line % window.y.made * 2;
      count = std::min({most, squares.size - i, window.x.made - x});
      const Span upper{(line / window.y.made * height + y) * width + 2 * x,
                       std::min(2 * count, width - 2 * x)};
      visit(i, upper, Span{upper.first + width, y + 1 < height ? upper.size : 0});
    }
  }

  bool directly(Span some) const {
    std::vector<Span> runs;
    for_lines(squares.size, [&](Size, Span upper, Span lower) {
      for (Span next : {upper, lower})
        if (!runs.empty() && runs.back().first + runs.back().size == next.first) {
          runs.back().size += next.size;
        } else if (next.size) {
          runs.push_back(next);
        }
    });
    bool is_spoiled = false;
    for (Span pixels : runs) {
      Task task(c, 0, pixels, some);
      task.run();
      is_spoiled |= task.is_spoiled;
    }
    return is_spoiled;
  }

  // True if none of a square's inputs is extreme, and most that are not 0 are near the greatest.
  bool is_even(const Real* square, Size right, Size down) const {
    auto each = [&](auto visit) __attribute__((always_inline)) {
      for (const Real* line = square; line < square + 4 * down; line += down)
        for (Size n = 0; n < channels; n += LANES)
#pragma GCC unroll 4
          for (int j = 0; j < 4; j++)
            visit((Flags)magnitude(load(line + j * right + n, channels - n)));
    };
    Flags peaks{}, given{}, near{};  // As integers, magnitudes keep their order and a NaN is last.
    each([&](Flags x) { peaks = x > peaks ? x : peaks, given -= x > 0; });
    if (total((Vec)peaks < EXTREME ? Vec{} : all(1))) return false;
    const Real peak = greatest((Vec)peaks);
    const Flags least = (Flags)all(peak / UNEVEN_INPUTS);
    each([&](Flags x) { near -= x > least; });
    auto sum = [](Flags x) { return total(__builtin_convertvector(x, Vec)); };
    return !peak || (peak * EXTREME > 1 && 2 * sum(near) >= std::max<Real>(sum(given), channels));
  }

  // False if a square is uneven.
  bool spread_pixels() {
    thread_local Buffer memory;
    inputs = memory.of(PLACES * (plane + of_sums)), sums = inputs + PLACES * plane;
    const Patch patch(window, squares, channels);
    const Real* starts[MOST_SQUARES];
    patch.copy(c.left.from(0, 0, 0), SCRATCH.left, starts);
    const Size right = patch.offset(1), down = patch.offset(4), plane = this->plane;
    for (Size s = 0; s < squares.size; s++) {
      if (!is_even(starts[s], right, down)) return false;
      auto spread = [&](Size n, Size lanes) __attribute__((always_inline)) {
        Vec half[4][4], x[4];
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++) {
#pragma GCC unroll 4
          for (int i = 0; i < 4; i++) x[i] = load(starts[s] + i * down + j * right + n, lanes);
          spread_inputs(x[0], x[1], x[2], x[3], half[j]);
        }
        Real* to = inputs + s * row + n;
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
          spread_inputs(half[0][i], half[1][i], half[2][i], half[3][i], x);
#pragma GCC unroll 4
          for (int j = 0; j < 4; j++, to += plane) store(to, x[j]);
        }
      };
      Size n = 0;
      for (; n + LANES <= channels; n += LANES) spread(n, LANES);
      if (n < channels) spread(n, channels - n);
    }
    return true;
  }

  // From (taps, count, PANEL) to places that lie `apart`. False if a filter's taps are uneven.
  static bool spread_filters(const Real* from, Size count, Size width, Real* to, Size apart) {
    for (Size n = 0; n < width; n += LANES) {
      Vec norms[9] = {}, least = all(INF), most{}, all_norms{};
      for (Size k = 0; k < count; k++)
#pragma GCC unroll 9
        for (int t = 0; t < 9; t++) norms[t] += magnitude(load(from + (t * count + k) * PANEL + n));
      for (Vec x : norms) least = x < least ? x : least, most = greater(x, most), all_norms += x;
      if (total(most <= least * UNEVEN_TAPS && all_norms < EXTREME ? Vec{} : all(1))) return false;
    }
    for (Size k = 0; k < count; k++)
      for (Size n = k * PANEL; n < k * PANEL + width; n += LANES) {
        auto tap = [&](int t) { return load(from + t * count * PANEL + n); };
        Vec half[3][4], x[4];
#pragma GCC unroll 3
        for (int j = 0; j < 3; j++) spread_taps(tap(j), tap(3 + j), tap(6 + j), half[j]);
        Real* next = to + n;
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
          spread_taps(half[0][i], half[1][i], half[2][i], x);
#pragma GCC unroll 4
          for (int j = 0; j < 4; j++, next += apart) store(next, x[j]);
        }
      }
    return true;
  }

  // Fills `sums`, or gives false.
  bool add_up(Span some) const {
    thread_local Buffer memory;
    const Weights weights{c, c.right[0], 0};
    const Levels level(channels, 9);
    auto joined = [&](Size l) {
      const Span last = level(std::min(l + JOINED, level.count) - 1);
      return Span{level(l).first, last.first + last.size - level(l).first};
    };
    for (Size l = 0; l < level.count; l += JOINED) {
      const Stretch depth{joined(l).first / 9, joined(l).size / 9};
      const bool descends = l + JOINED < level.count;
      const Span next = descends ? some : strip(some.first + STRIP);
      Fetcher ahead;
      if (next.size > 0) ahead = weights.fetcher(joined(descends * (l + JOINED)), next);
      const Size apart = depth.length * STRIP + 16;
      Real* filters = memory.of(PLACES * apart);
      for (Size own = l; own < std::min(l + JOINED, level.count); own++) {
        const Right taps = weights.panels(level(own), some);
        Real* to = filters + (level(own).first / 9 - depth.start) * PANEL;
        for (Size n = 0; n < some.size; n += PANEL)
          if (!spread_filters(taps.data + n / PANEL * taps.panel, level(own).size / 9,
                              std::min(PANEL, some.size - n), to + n * depth.length, apart))
            return false;
      }
      const Size count = parts_of(squares.size, TILE_ROWS);
      const Size least = squares.size / count, longer = squares.size % count;
      for (Size place = 0; place < PLACES; place++)
        for (Size t = 0, s = 0, size; t < count; t++, s += size) {
          size = least + (t < longer);
          const Real* rows[TILE_ROWS];
          for (Size i = 0; i < size; i++) rows[i] = inputs + place * plane + (s + i) * row;
          Ending ending{{sums + place * of_sums + s * STRIP, STRIP}};
          if (l) ending.add(ending.to);
          const Right right{filters + place * apart, PANEL, depth.length * PANEL};
          multiply({rows, &depth, &depth + 1, right}, ending, size, some.size, ahead);
        }
    }
    return true;
  }

  // False if all of a pixel's results are far below some sum that went into them.
  bool write(Span some) const {
    bool is_exact = true;
    for_lines(TILE_ROWS / 2, [&](Size first, Span upper, Span lower) {
      alignas(64) Real later[BLOCK_SIZE];
      prefetch_operands(upper, some), prefetch_operands(lower, some);
      for (Size pixel = 0; pixel < upper.size; pixel += 2) {
        Real* const to[] = {blocks + pixel * STRIP, later + pixel * STRIP};
        const Size wide = std::min<Size>(upper.size - pixel, 2), high = lower.size ? 2 : 1;
        is_exact &= gather(sums + (first + pixel / 2) * STRIP, some.size, to, wide, high);
      }
      finish(upper, some);
      std::memcpy(blocks, later, lower.size * STRIP * sizeof(Real));
      if (lower.size) finish(lower, some);
    });
    return is_exact;
  }

  // One square's results, into two lines. The sums that all four share stand for the others.
  bool gather(const Real* from, Size count, Real* const (&to)[2], Size wide, Size high) const {
    const Size apart = of_sums;
    Vec shared{}, results[2][2] = {};
    for (Size n = 0; n < count; n += LANES) {
      Vec x[4][2], y[2];
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        const Real* own = from + 4 * i * apart + n;
        const Vec b = load(own + apart), c = load(own + 2 * apart);
        join(load(own), b, c, load(own + 3 * apart), x[i][0], x[i][1]);
        if (i == 1 || i == 2) shared = greater(greater(magnitude(b), magnitude(c)), shared);
      }
#pragma GCC unroll 2
      for (int j = 0; j < 2; j++) {
        join(x[0][j], x[1][j], x[2][j], x[3][j], y[0], y[1]);
#pragma GCC unroll 2
        for (int i = 0; i < 2; i++) {
          store(to[i] + j * STRIP + n, y[i]);
          results[i][j] = greater(magnitude(y[i]), results[i][j]);
        }
      }
    }
    const Real least = greatest(shared) / CANCELLED;
    bool is_exact = true;
    for (Size i = 0; i < high; i++)
      for (Size j = 0; j < wide; j++) is_exact &= greatest(results[i][j]) >= least;
    return is_exact;
  }
};

}  // namespace
