// A matmul with its epilogue. product.py states what it computes.
//
// A strip of columns of the right operand is copied into panels, and stays in the second cache
// while the rows of the left one pass by. Meanwhile the next strip is fetched. Each sum is taken in
// one order, however the result is divided among threads.

namespace {

constexpr Size DEPTH = 768;  // of a strip, at most
constexpr Size RUN = 256;    // So many terms are added in a row, which bounds the rounding error.
constexpr Size MOST_ROWS = 1056, MOST_PIXELS = 400, MOST_STRIPS = 12;
constexpr Size THIN = 3;  // So few rows do not pay for copying the weights.
constexpr Size DOTS = 8;

// What follows is as product.py lays it out.
struct Matrix {
  void* data;
  Size batch, row, step;

  template <class T = Real>
  T* at(Size b, Size i, Size j) const {
    return (T*)data + b * batch + i * row + j * step;
  }
  Left from(Size b, Size i, Size j) const { return {at(b, i, j), row, step}; }
};

// An extra operand or a result, and its block in the epilogue.
struct Operand : Matrix {
  Size block, is_bool;
};

struct Call {
  Size batch, rows, columns, depth, is_packed;
  Size products, extras, stores, steps;
  const Step* epilogue;
  Window window;  // With one, a row of `left` is an image, and a column a channel.
  Matrix left, right[2];

  const Operand* operands() const { return (const Operand*)(this + 1); }
};

// Some steps along the depth, for which each row's elements lie side by side from `start` on.
struct Stretch {
  Size start, length;
};

// The product of the rows at `left` along some stretches and a panel, into a block or onto it.
template <int ROWS, int VECTORS>
struct Multiply {
  static void run(const Real* const* left, const Stretch* stretch, const Stretch* end,
                  const Real* right, Real* block, bool adds, Fetcher& fetcher) {
    Fetcher ahead = fetcher;
    Tile<ROWS, VECTORS> tile;
    const Real* rows[ROWS];
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) rows[i] = left[i];
    for (; stretch < end; stretch++) {
      const Size stop = stretch->start + stretch->length;
      Size k = stretch->start;
      auto step = [&]() __attribute__((always_inline)) {
        tile.add([&](int i) { return rows[i][k]; }, right);
        k++, right += PANEL;
      };
      while (k + 1 < stop) {
        ahead(), step();
        if (PANEL == STRIP) ahead();  // A narrower panel takes more steps for its strip.
        step();
      }
      if (k < stop) step();
    }
    tile.write({block, STRIP}, adds);
    fetcher = ahead;
  }
};

thread_local struct {
  Buffer panels, left, sums, blocks;
  std::vector<Size> order;
  std::vector<Result> values;
  std::vector<const Real*> starts;  // of the left operand's rows
  std::vector<Stretch> stretches;
  std::vector<Size> runs;  // where each begins among the stretches, and where the last ends
} SCRATCH;

// The products of `x` with up to DOTS dense columns, which lie `apart`.
void dots(const Real* x, const Real* w, Size apart, Size count, Size depth, Real* to) {
  Vec sums[DOTS] = {};
  for (Size first = 0; first < depth; first += RUN * LANES / 4) {
    Vec run[DOTS] = {};
    for (Size k = first; k < std::min(first + RUN * LANES / 4, depth); k += LANES) {
      const Vec own = load(x + k, depth - k);
#pragma GCC unroll 8
      for (Size n = 0; n < DOTS; n++) {
        const Real* column = w + std::min(n, count - 1) * apart + k;
        __builtin_prefetch((const void*)(uintptr_t(column) + DOTS * apart * sizeof(Real)), 0, 2);
        run[n] += own * load(column, depth - k);
      }
    }
    for (Size n = 0; n < DOTS; n++) sums[n] += run[n];
  }
  for (Size n = 0; n < count; n++) to[n] = total(sums[n]);
}

// Adds COUNT dense rows of `w`, each times its element of a row of `x`, to that row of the result.
template <int ROWS, int COUNT>
INLINE void add_rows(Left x, Left w, Size width, Result to) {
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
void add_product(Left x, Left w, Size depth, Size width, Result to) {
  auto from = [](Left m, Size step) { return Left{m.data + step, m.row, m.step}; };
  Size k = 0;
  for (; k + DOTS <= depth; k += DOTS)
    add_rows<ROWS, DOTS>(from(x, k * x.step), from(w, k * w.row), width, to);
  for (; k < depth; k++) add_rows<ROWS, 1>(from(x, k * x.step), from(w, k * w.row), width, to);
}

// Some rows and columns of one product of the batch.
class Task {
 public:
  Task(const Call& c, Size b, Span rows, Span columns) : c(c), b(b), rows(rows), columns(columns) {}

  // A weight that is not finite has met the zeros of a window's padding, or may have.
  bool is_spoiled = false;

  void run() {
    const Size count = c.products + c.extras + c.steps;
    blocks = SCRATCH.blocks.of(count * BLOCK_SIZE);
    SCRATCH.values.resize(count);
    values = SCRATCH.values.data();
    for (Size i = 0; i < count; i++) values[i] = block(i);
    const bool is_thin = c.rows <= THIN && !c.is_packed && !c.window.channels;
    const auto& [first, second] = c.right;
    if (is_thin && first.row == 1 && second.row == 1 && c.left.step == 1) return by_dots();
    if (is_thin && first.step == 1 && second.step == 1) return by_rows();
    by_panels();
  }

 private:
  const Call& c;
  const Size b;
  const Span rows, columns;
  const Size strips = parts_of(columns.size, STRIP), taps = c.window.taps();
  const bool copies_left = c.left.step != 1 || c.window.channels;
  Real* blocks;
  Result* values;  // Of the epilogue. Each lies in its block, or in an operand.
  Size run_length;
  Right right[2];
  Fetcher ahead[2];

  Result block(Size i) const { return {blocks + i * BLOCK_SIZE, STRIP}; }

  Span strip(Size s, Size width = STRIP) const {
    return {columns.first + s * width, std::min(width, columns.size - s * width)};
  }

  void by_dots() const {
    for (Size s = 0; s < strips; s++) {
      for (Size p = 0; p < c.products; p++)
        for (Size n = 0; n < strip(s).size; n += DOTS)
          for (Size i = 0; i < rows.size; i++)
            dots(c.left.at(b, rows.first + i, 0), c.right[p].at(b, 0, strip(s).first + n),
                 c.right[p].step, std::min(DOTS, strip(s).size - n), c.depth,
                 blocks + p * BLOCK_SIZE + i * STRIP + n);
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
        copy_matrix({sums + p * rows.size * width + s * STRIP, width, 1}, rows.size, STRIP,
                    blocks + p * BLOCK_SIZE, STRIP);
      finish(rows, strip(s));
    }
  }

  void by_panels() {
    const Size most = std::max<Size>(DEPTH / taps, 1), unit = most < 16 ? 1 : 16;
    const Size levels = parts_of(c.depth / taps, most / unit * unit);
    // Shallow strips go side by side, so that more of a row of the result is written at once.
    const Size width = STRIP * std::clamp<Size>(DEPTH / std::max<Size>(c.depth, 1), 1, MOST_STRIPS);
    const Size count = parts_of(columns.size, width);
    // A copy of the left operand serves a group of strips, so their sums wait for one another.
    const Size groups = copies_left ? parts_of(count, MOST_STRIPS) : count;
    const Size of_strip = levels > 1 ? rows.size * width * c.products : 0;
    Real* sums = SCRATCH.sums.of(of_strip * parts_of(count, groups));
    auto level = [&](Size l) {
      const Span channels = part(c.depth / taps, levels, l, unit);
      return Span{channels.first * taps, channels.size * taps};
    };
    for (Size g = 0; g < groups; g++)
      for (Size l = 0; l < levels; l++) {
        const Span group = part(count, groups, g), depth = level(l);
        if (levels > 1 || !g) c.window.channels ? unfold(depth) : lay_out(depth);
        for (Size i = 0, s = group.first; i < group.size; i++, s++) {
          const bool stays = i + 1 < group.size, descends = !stays && l + 1 < levels;
          const Size next = descends ? group.first : s + 1;
          const Span below = level(stays ? l : descends * (l + 1));
          for (Size p = 0; p < c.products; p++) {
            right[p] = panels(p, depth, strip(s, width));
            ahead[p] = next < count ? fetcher(p, below, strip(next, width)) : Fetcher();
          }
          sweep(depth, strip(s, width), sums + i * of_strip);
        }
      }
  }

  // These two say where the rows of the left operand lie, and how a sum goes through them.
  void lay_out(Span depth) {
    Left left = c.left.from(b, rows.first, depth.first);
    if (copies_left) {
      const Size apart = round_up(depth.size, 32) + 16;  // so rows spread over a cache's sets
      Real* to = SCRATCH.left.of(rows.size * apart);
      copy_matrix(left, rows.size, depth.size, to, apart);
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
    // A filter has its taps last, and the patch its channels.
    SCRATCH.order.resize(depth.size);
    for (Size channel = 0, k = 0; channel < channels; channel++)
      for (Size tap = 0; tap < taps; tap++) SCRATCH.order[k++] = tap * channels + channel;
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

  // A packed weight is (panels, depth, PANEL).
  const Real* packed(Size p, Span depth, Span strip) const {
    return c.right[p].at(strip.first / PANEL, depth.first, 0);
  }

  Right panels(Size p, Span depth, Span strip) const {
    if (c.is_packed) return {packed(p, depth, strip), PANEL, c.right[p].batch};
    const Size size = depth.size * round_up(strip.size, STRIP);
    Real* to = SCRATCH.panels.of(c.products * size) + p * size;
    for (Size n = 0; n < strip.size; n += PANEL) {
      const Left from = c.right[p].from(b, depth.first, strip.first + n);
      const Size width = std::min(PANEL, strip.size - n), *order = SCRATCH.order.data();
      Real* panel = to + n * depth.size;
      if (taps == 1) {
        copy_matrix(from, depth.size, width, panel, PANEL);
      } else {
        copy_matrix(from, depth.size, width, [=](Size k) { return panel + order[k] * PANEL; });
      }
    }
    return {to, PANEL, PANEL * depth.size};
  }

  Fetcher fetcher(Size p, Span depth, Span strip) const {
    const Matrix& w = c.right[p];
    if (c.is_packed)
      return {packed(p, depth, strip), parts_of(strip.size, PANEL), depth.size * PANEL, w.batch};
    const Real* start = w.at(b, depth.first, strip.first);
    if (w.step == 1) return {start, depth.size, strip.size, w.row};
    return w.row == 1 ? Fetcher(start, strip.size, depth.size, w.step) : Fetcher();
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
        for (Size p = 0; p < c.products; p++) {
          Real *kept = sums + j * c.products * rows.size + (p * rows.size + first) * STRIP;
          if (is_last && depth.first) std::memcpy(block(p).data, kept, size * STRIP * sizeof(Real));
          for (Size r = 0; runs + r < last; r++)
            for (Size n = 0; n < strip.size; n += PANEL)
              sized<Multiply>(size, std::min<Size>(parts_of(strip.size - n, LANES), TILE_VECTORS))(
                  starts + first, stretches + runs[r], stretches + runs[r + 1],
                  right[p].data + (j + n) / PANEL * right[p].panel + r * run_length * PANEL,
                  (is_last ? block(p).data : kept) + n, depth.first || r, ahead[p]);
        }
        // Any row has met all weights, so the first one tells.
        if (is_last && !some.first && (c.window.y.padding || c.window.x.padding))
          for (Size n = 0; n < strip.size; n++) is_spoiled |= !__builtin_isfinite(blocks[n]);
        if (is_last) finish(some, strip);
      }
    }
  }

  // GCC drops a call to a function that only prefetches.
  INLINE void prefetch_operands(Span some, Span strip) const {
    for (const Operand *x = c.operands(), *end = x + c.extras + c.stores; x < end; x++)
      if (x->row && x->step == 1 && !x->is_bool) {
        const Real* row = x->at(b, some.first, strip.first);
        for (Size i = 0; i < some.size; i++, row += x->row)
          for (Size j = 0; j < strip.size; j += 16) __builtin_prefetch(row + j, 0, 2);
      }
  }

  // The steps read and write an operand where it lies, if the strip is whole vectors of it.
  void finish(Span some, Span strip) const {
    const Operand *extras = c.operands(), *stores = extras + c.extras, *end = stores + c.stores;
    for (const Operand* x = extras; x < end; x++) {
      const bool is_extra = x < stores;
      if (!is_extra && x->block < c.products + c.extras) continue;
      const bool is_whole = strip.size % LANES == 0 && x->step == 1 && !x->is_bool;
      values[x->block] =
          is_whole ? Result{x->at(b, some.first, strip.first), x->row} : block(x->block);
      for (Size i = 0; is_extra && !is_whole && i < some.size; i++)
        read(*x, some.first + i, strip, block(x->block).data + i * STRIP);
    }
    for (Size i = 0; i < c.steps; i++) take(c.epilogue[i], values, some.size, strip.size);
    for (const Operand* x = stores; x < end; x++) {
      const Result from = values[x->block], to{x->at(b, some.first, strip.first), x->row};
      for (Size i = 0; from.data != to.data && i < some.size; i++)
        for (Size j = 0; j < strip.size; j += LANES)
          store(to.data + i * to.row + j, load(from.data + i * from.row + j), strip.size - j);
    }
  }

  INLINE void read(const Operand& x, Size row, Span strip, Real* to) const {
    const Size count = strip.size, step = x.step;
    if (x.is_bool) {
      const int8_t* from = x.at<int8_t>(b, row, strip.first);
      if (step != 1)
        for (Size j = 0; j < count; j++) to[j] = from[j * step] != 0;
      for (Size j = 0; step == 1 && j < count; j += LANES)
        store(to + j, widened(load<Bytes>(from + j, count - j)) ? all(1) : Vec{});
    } else if (const Real* from = x.at(b, row, strip.first); step == 1 || step == 0) {
      for (Size j = 0; j < count; j += LANES)
        store(to + j, step ? load(from + j, count - j) : all(*from));
    } else {
      for (Size j = 0; j < count; j++) to[j] = from[j * step];
    }
  }
};

}  // namespace

extern "C" int panel_width() { return PANEL; }

enum Outcome { NO_MEMORY = 1, SPOILED = 2 };

// The outcomes, or 0. `addresses` are of the three factors, and then of the other operands.
extern "C" int product(const Call* plan, void* const* addresses, int most_threads) try {
  const Size others = plan->extras + plan->stores;
  std::vector<char> copy((const char*)plan, (const char*)(plan->operands() + others));
  Call& c = *(Call*)copy.data();
  for (Matrix* x : {&c.left, c.right, c.right + 1}) x->data = *addresses++;
  for (Size i = 0; i < others; i++) ((Operand*)c.operands())[i].data = addresses[i];
  const double work = double(c.batch) * (c.rows + 8) * c.columns * (c.depth + 8);
  const Size threads = std::clamp<double>(work / (1 << 19), 1, most_threads);
  const Size strips = parts_of(c.columns, STRIP);
  // Dividing the rows makes each thread copy the same panels, so that comes second.
  Size down = parts_of(c.rows, c.window.channels ? MOST_PIXELS : MOST_ROWS), across = 1;
  auto is_uneven = [&] {
    return round_up(c.batch * down * across, threads) * 8 > c.batch * down * across * 9;
  };
  while (is_uneven()) {
    const Size height = c.rows / down, width = strips / across;
    const bool splits_evenly = round_up(strips, across + 1) * 8 <= strips * 9;
    if (width > 1 && (splits_evenly || height < 96)) {
      across++;
    } else if (height >= 2 * TILE_ROWS) {
      down++;
    } else {
      break;
    }
  }
  int outcomes = 0;
#pragma omp parallel for schedule(static) num_threads(most_threads) reduction(| : outcomes) \
    if (threads > 1)
  for (Size i = 0; i < c.batch * down * across; i++) {
    try {
      const Span rows = part(c.rows, down, i / across % down);
      Task task(c, i / across / down, rows, part(c.columns, across, i % across, STRIP));
      task.run();
      outcomes |= task.is_spoiled * SPOILED;
    } catch (const std::bad_alloc&) {
      outcomes |= NO_MEMORY;
    }
  }
  return outcomes;
} catch (const std::bad_alloc&) {
  return NO_MEMORY;
}
