// The product, term by term.
//
// A strip of columns of the right operand is copied into panels, and stays in the second cache
// while the rows of the left one pass by. Meanwhile the next strip is fetched.

namespace {

constexpr Size MOST_STRIPS = 12;

// Some steps along the depth, for which each row's elements lie side by side from `start` on.
struct Stretch {
  Size start, length;
};

// The product of some rows along some stretches and the panels of `right`.
struct Run {
  const Real* const* left;
  const Stretch *first, *end;
  Right right;
};

template <int ROWS, int VECTORS>
struct Multiply {
  static void run(const Run& run, const Ending& ending, Size column, Size stop, Fetcher& fetcher) {
    Fetcher ahead = fetcher;
    const Real* rows[ROWS];
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) rows[i] = run.left[i];
    for (; column < stop; column += PANEL) {
      Tile<ROWS, VECTORS> tile;
      const Real* right = run.right.data + size_t(column) / PANEL * run.right.panel;
      for (const Stretch* stretch = run.first; stretch < run.end; stretch++) {
        const Size stop = stretch->start + stretch->length;
        Size k = stretch->start;
        auto step = [&]() __attribute__((always_inline)) {
          tile.add([&](int i) { return rows[i][k]; }, right);
          if (PANEL < STRIP) __builtin_prefetch(right + 8 * PANEL);
          k++, right += PANEL;
        };
        while (k + 1 < stop) {
          ahead(), step();
          if (PANEL == STRIP) ahead();  // A narrower panel takes more steps for its strip.
          step();
        }
        if (k < stop) step();
      }
      ending(tile, column);
    }
    fetcher = ahead;
  }
};

INLINE void multiply(const Run& run, const Ending& ending, Size rows, Size columns,
                     Fetcher& ahead) {
  const size_t vectors = size_t(columns + LANES - 1) / LANES, rest = vectors % TILE_VECTORS;
  const Size whole = (vectors - rest) * LANES;
  if (whole) sized<Multiply>(rows, TILE_VECTORS)(run, ending, 0, whole, ahead);
  if (rest) sized<Multiply>(rows, rest)(run, ending, whole, columns, ahead);
}

thread_local struct {
  Buffer left, sums;
  std::vector<const Real*> starts;  // of the left operand's rows
  std::vector<Stretch> stretches;
  std::vector<Size> runs;  // where each begins among the stretches, and where the last ends
} SCRATCH;

// Some rows and columns of one product of the batch.
class Task : Blocks {
 public:
  Task(const Call& c, Size b, Span rows, Span columns)
      : Blocks(c, b), rows(rows), columns(columns) {}

  // A weight that is not finite has met the zeros of a window's padding, or may have.
  bool is_spoiled = false;

  void run() {
    const bool is_thin = c.rows <= THIN && !c.is_packed && !c.window.channels;
    const auto& [first, second] = c.right;
    if (is_thin && first.row == 1 && second.row == 1 && c.left.step == 1) return by_dots();
    if (is_thin && first.step == 1 && second.step == 1) return by_rows();
    by_panels();
  }

 private:
  const Span rows, columns;
  const Size strips = parts_of(columns.size, STRIP), taps = c.window.taps();
  const bool copies_left = NARROW || c.left.step != 1 || c.window.channels;
  Size run_length;
  Right right[2];
  Fetcher ahead[2];

  Weights weights(Size p) const { return {c, c.right[p], b}; }

  Span strip(Size s, Size width = STRIP) const {
    return {columns.first + s * width, std::min(width, columns.size - s * width)};
  }

  void by_dots() const {
    for (Size s = 0; s < strips; s++) {
      for (Size p = 0; p < c.products; p++)
        for (Size n = 0; n < strip(s).size; n += DOTS)
          for (Size i = 0; i < rows.size; i++)
            dots(c.left.from(b, rows.first + i, 0).data,
                 c.right[p].from(b, 0, strip(s).first + n).data, c.right[p].step,
                 std::min(DOTS, strip(s).size - n), c.depth, block(p).data + i * STRIP + n);
      finish(rows, strip(s));
    }
  }

  void by_rows() const {
    const Size width = strips * STRIP, size = c.products * rows.size * width;
    Real* sums = SCRATCH.sums.of(size);
    std::fill_n(sums, size, 0);
    using Add = decltype(&add_product<1>);
    constexpr Add ADD[THIN] = {add_product<1>, add_product<2>, add_product<3>};
    for (Size p = 0; p < c.products; p++)
      ADD[rows.size - 1](c.left.from(b, rows.first, 0), c.right[p].from(b, 0, columns.first),
                         c.depth, columns.size, {sums + p * rows.size * width, width});
    for (Size s = 0; s < strips; s++) {
      for (Size p = 0; p < c.products; p++)
        for (Size i = 0; i < rows.size; i++)
          std::copy_n(sums + (p * rows.size + i) * width + s * STRIP, STRIP,
                      block(p).data + i * STRIP);
      finish(rows, strip(s));
    }
  }

  void by_panels() {
    const Levels level(c.depth / taps, taps);
    const Size levels = level.count;
    // Shallow strips go side by side, so that more of a row of the result is written at once.
    const Size width = STRIP * std::clamp<Size>(DEPTH / std::max<Size>(c.depth, 1), 1, MOST_STRIPS);
    const Size count = parts_of(columns.size, width);
    // A copy of the left operand serves a group of strips, so their sums wait for one another.
    const Size groups = copies_left ? parts_of(count, MOST_STRIPS) : count;
    const Size of_strip = levels > 1 ? rows.size * width * c.products : 0;
    Real* sums = SCRATCH.sums.of(of_strip * parts_of(count, groups));
    for (Size g = 0; g < groups; g++)
      for (Size l = 0; l < levels; l++) {
        const Span group = part(count, groups, g), depth = level(l);
        if (levels > 1 || !g) c.window.channels ? unfold(depth) : lay_out(depth);
        for (Size i = 0, s = group.first; i < group.size; i++, s++) {
          const bool stays = i + 1 < group.size, descends = !stays && l + 1 < levels;
          const Size next = descends ? group.first : s + 1;
          const Span below = level(stays ? l : descends * (l + 1));
          for (Size p = 0; p < c.products; p++) {
            right[p] = weights(p).panels(depth, strip(s, width), p);
            ahead[p] = next < count ? weights(p).fetcher(below, strip(next, width)) : Fetcher();
          }
          sweep(depth, strip(s, width), sums + i * of_strip);
        }
      }
  }

  // These two say where the rows of the left operand lie, and how a sum goes through them.
  void lay_out(Span depth) {
    const Lying given = c.left.from(b, rows.first, depth.first);
    Left left{(const Real*)given.data, given.row, 1};
    if (copies_left) {
      const Size apart = round_up(depth.size, 32) + 16;  // so rows spread over a cache's sets
      Real* to = SCRATCH.left.of(rows.size * apart);
      copy_matrix(given, rows.size, depth.size, to, apart);
      left = {to, apart, 1};
    }
    SCRATCH.starts.resize(rows.size);
    for (Size i = 0; i < rows.size; i++) SCRATCH.starts[i] = left.data + i * left.row;
    plan_runs(depth.size, [](Size) { return 0; });
  }

  void unfold(Span depth) {
    const Size channels = depth.size / taps;
    const Patch patch(c.window, rows, channels);
    SCRATCH.starts.resize(rows.size);
    patch.copy(c.left.from(0, 0, depth.first / taps), SCRATCH.left, SCRATCH.starts.data());
    plan_runs(channels, [&](Size tap) { return patch.offset(tap); });
  }

  // Each tap has `length` terms. They are dealt out to runs of nearly equal size.
  template <class Offset>
  void plan_runs(Size length, Offset offset) {
    // A library may give each of a few rows or columns a whole vector of sums, which is more exact.
    const Size most = std::min(c.rows, c.columns) < 16 ? RUN / 4 : RUN;
    run_length = parts_of(length * taps, parts_of(length * taps, most));
    auto& stretches = SCRATCH.stretches;
    stretches.clear(), SCRATCH.runs.assign(1, 0);
    for (Size tap = 0, room = run_length; tap < taps; tap++)
      for (Size k = 0, size; k < length; k += size, room -= size) {
        if (!room) SCRATCH.runs.push_back(stretches.size()), room = run_length;
        size = std::min(length - k, room);
        Stretch* last = room < run_length ? &stretches.back() : nullptr;
        if (last && last->start + last->length == offset(tap) + k) {
          last->length += size;
        } else {
          stretches.push_back({offset(tap) + k, size});
        }
      }
    SCRATCH.runs.push_back(stretches.size());
  }

  // Takes all rows past some strips. `sums` holds what the depth so far has given.
  void sweep(Span depth, Span wide, Real* sums) {
    const bool is_last = depth.first + depth.size == c.depth;
    const Size count = parts_of(rows.size, TILE_ROWS);
    const Size least = rows.size / count, longer = rows.size % count;
    const Real* const* starts = SCRATCH.starts.data();
    const Stretch* stretches = SCRATCH.stretches.data();
    const Size *runs = SCRATCH.runs.data(), *last = &SCRATCH.runs.back();
    for (Size t = 0, first = 0, size; t < count; t++, first += size) {
      size = least + (t < longer);
      if (!copies_left && ahead[0].is_done() && t + 1 < count)
        ahead[0] = {starts[first + size], TILE_ROWS, depth.size, c.left.row};
      for (Size j = 0; j < wide.size; j += STRIP) {
        const Span some{rows.first + first, size};
        const Span strip{wide.first + j, std::min(STRIP, wide.size - j)};
        if (is_last) prefetch_operands(some, strip);
        // Any row has met all weights, so the first one tells.
        const bool tells = is_last && !some.first && (c.window.y.padding || c.window.x.padding);
        const bool is_early = is_last && !tells && strip.size % LANES == 0;
        for (Size p = 0; p < c.products; p++) {
          const Result kept{sums + (j * c.products + p * STRIP) * rows.size + first * STRIP, STRIP};
          const Result own = is_last ? block(p) : kept;
          for (Size r = 0; runs + r < last; r++) {
            Ending ending{own};
            if (r || depth.first) ending.add(r ? own : kept);
            if (is_early && runs + r + 1 == last) begin_epilogue(ending, some, strip);
            const Right from{right[p].data + j / PANEL * right[p].panel + r * run_length * PANEL,
                             PANEL, right[p].panel};
            multiply({starts + first, stretches + runs[r], stretches + runs[r + 1], from}, ending,
                     size, strip.size, ahead[p]);
          }
        }
        for (Size n = 0; tells && n < strip.size; n++) is_spoiled |= !__builtin_isfinite(blocks[n]);
        if (is_last) finish(some, strip, is_early);
      }
    }
  }
};

}  // namespace
