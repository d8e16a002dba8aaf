// A matmul with its epilogue. product.py states what it computes.
//
// A strip of columns of the right operand is copied into panels, and stays in the second cache
// while the rows of the left one pass by. Meanwhile the next strip is fetched. Each sum is taken in
// one order, however the result is divided among threads.

namespace {

constexpr Size DEPTH = 768;  // of a strip, at most
constexpr Size RUN = 256;    // So many terms are added in a row, which bounds the rounding error.
constexpr Size MOST_ROWS = 1056, MOST_PIXELS = 210, MOST_STRIPS = 12;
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
  Size batch, rows, columns, depth, threads, is_packed;
  Size products, extras, stores, steps;
  const Step* epilogue;
  Window window;  // With one, a row of `left` is an image, and a column a channel.
  Matrix left, right[2];

  const Operand* operands() const { return (const Operand*)(this + 1); }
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

struct Buffer {
  std::vector<Real> memory;

  Real* of(Size size) {
    if (Size(memory.size()) < size + 16) memory.resize(size + 16);
    return (Real*)round_up(Size(memory.data()), 64);
  }
};

thread_local struct {
  Buffer panels, left, sums, blocks;
  std::vector<Size> order;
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

// Adds up to DOTS dense rows of `w`, each times its element of `x`.
void add_rows(Left x, Left w, Size count, Size width, Real* to) {
  for (Size j = 0; j < width; j += LANES) {
    Vec sum{};
    for (Size k = 0; k < count; k++)
      sum += all(x.data[k * x.step]) * load(w.data + k * w.row + j, width - j);
    store(to + j, load(to + j) + sum);
  }
}

// Some rows and columns of one product of the batch.
class Task {
 public:
  Task(const Call& c, Size b, Span rows, Span columns) : c(c), b(b), rows(rows), columns(columns) {}

  // A weight that is not finite has met the zeros of a window's padding, or may have.
  bool is_spoiled = false;

  void run() {
    blocks = SCRATCH.blocks.of((c.products + c.extras + c.steps) * BLOCK_SIZE);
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
  const bool reorders = taps > 1 && c.window.has_channels_last(c.left.step);
  Real* blocks;
  Right right[2];
  Fetcher ahead[2];

  Span strip(Size s) const {
    return {columns.first + s * STRIP, std::min(STRIP, columns.size - s * STRIP)};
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
    for (Size p = 0; p < c.products; p++)
      for (Size k = 0; k < c.depth; k += DOTS)
        for (Size i = 0; i < rows.size; i++)
          add_rows(c.left.from(b, rows.first + i, k), c.right[p].from(b, k, columns.first),
                   std::min(DOTS, c.depth - k), columns.size, sums + (p * rows.size + i) * width);
    for (Size s = 0; s < strips; s++) {
      for (Size p = 0; p < c.products; p++)
        copy_matrix({sums + p * rows.size * width + s * STRIP, width, 1}, rows.size, STRIP,
                    blocks + p * BLOCK_SIZE, STRIP);
      finish(rows, strip(s));
    }
  }

  void by_panels() {
    const bool copies_left = c.left.step != 1 || c.window.channels;
    const Size most = std::max<Size>(DEPTH / taps, 1), unit = most < 16 ? 1 : 16;
    const Size levels = parts_of(c.depth / taps, most / unit * unit);
    // A copy of the left operand serves a group of strips, so their sums wait for one another.
    const Size groups = copies_left ? parts_of(strips, MOST_STRIPS) : strips;
    const Size of_strip = levels > 1 ? rows.size * STRIP * c.products : 0;
    Real* sums = SCRATCH.sums.of(of_strip * parts_of(strips, groups));
    auto level = [&](Size l) {
      const Span channels = part(c.depth / taps, levels, l, unit);
      return Span{channels.first * taps, channels.size * taps};
    };
    for (Size g = 0; g < groups; g++)
      for (Size l = 0; l < levels; l++) {
        const Span group = part(strips, groups, g), depth = level(l);
        const Left left = copies_left ? copied(depth) : c.left.from(b, rows.first, depth.first);
        if (reorders) put_channels_last(depth.size / taps);
        for (Size i = 0, s = group.first; i < group.size; i++, s++) {
          const bool stays = i + 1 < group.size, descends = !stays && l + 1 < levels;
          const Size next = descends ? group.first : s + 1;
          for (Size p = 0; p < c.products; p++) {
            right[p] = panels(p, depth, strip(s));
            ahead[p] = next < strips ? fetcher(p, level(stays ? l : descends * (l + 1)), strip(next))
                                     : Fetcher();
          }
          sweep(left, depth, strip(s), sums + i * of_strip);
        }
      }
  }

  // A filter has its taps last, and a copy of the images its channels.
  void put_channels_last(Size channels) const {
    SCRATCH.order.resize(channels * taps);
    Size* order = SCRATCH.order.data();
    for (Size channel = 0; channel < channels; channel++)
      for (Size tap = 0; tap < taps; tap++) *order++ = tap * channels + channel;
  }

  Left copied(Span depth) const {
    const Size apart = round_up(depth.size, 32) + 16;  // so rows fall into different sets of a cache
    Real* to = SCRATCH.left.of(rows.size * apart);
    if (!c.window.channels)
      copy_matrix(c.left.from(b, rows.first, depth.first), rows.size, depth.size, to, apart);
    for (Size i = 0; c.window.channels && i < rows.size; i++)
      c.window.copy(c.left.from(0, 0, depth.first / taps), rows.first + i, depth.size / taps,
                    to + i * apart);
    return {to, apart, 1};
  }

  // A packed weight is (panels, depth, PANEL).
  const Real* packed(Size p, Span depth, Span strip) const {
    return c.right[p].at(strip.first / PANEL, depth.first, 0);
  }

  Right panels(Size p, Span depth, Span strip) const {
    if (c.is_packed) return {packed(p, depth, strip), PANEL, c.right[p].batch};
    Real* to = SCRATCH.panels.of(c.products * depth.size * STRIP) + p * depth.size * STRIP;
    for (Size n = 0; n < strip.size; n += PANEL) {
      const Left from = c.right[p].from(b, depth.first, strip.first + n);
      const Size width = std::min(PANEL, strip.size - n), *order = SCRATCH.order.data();
      Real* panel = to + n * depth.size;
      if (!reorders) {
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

  // Takes all rows past one strip. `sums` holds what the depth so far has given.
  void sweep(Left left, Span depth, Span strip, Real* sums) {
    const bool is_last = depth.first + depth.size == c.depth;
    // A library may give each of a few rows or columns a whole vector of sums, which is more exact.
    const Size runs = parts_of(depth.size, std::min(c.rows, c.columns) < 16 ? RUN / 4 : RUN);
    const Size count = parts_of(rows.size, TILE_ROWS);
    const Size least = rows.size / count, longer = rows.size % count;
    const Size run = (depth.size + runs - 1) / runs;
    for (Size t = 0, first = 0, size; t < count; t++, first += size) {
      size = least + (t < longer);
      if (strip.first == columns.first && ahead[0].is_done() && t + 1 < count)
        ahead[0] = {left.data + (first + size) * left.row, TILE_ROWS, depth.size, left.row};
      if (is_last) prefetch_extras({rows.first + first, size}, strip);
      for (Size p = 0; p < c.products; p++) {
        Real *kept = sums + (p * rows.size + first) * STRIP, *block = blocks + p * BLOCK_SIZE;
        if (is_last && depth.first) std::memcpy(block, kept, size * STRIP * sizeof(Real));
        for (Size k = 0; k < depth.size || !k; k += std::max<Size>(run, 1))
          for (Size n = 0; n < strip.size; n += PANEL) {
            const Size vectors = std::min<Size>(parts_of(strip.size - n, LANES), TILE_VECTORS);
            tiles_of<Fetcher>(size, vectors)(
                {left.data + first * left.row + k, left.row, 1},
                {right[p].data + n / PANEL * right[p].panel + k * PANEL, PANEL},
                {(is_last ? block : kept) + n, STRIP}, 1, std::min(run, depth.size - k),
                depth.first || k, ahead[p]);
          }
      }
      // Any row has met all weights, so the first one tells.
      if (is_last && rows.first + first == 0 && (c.window.y.padding || c.window.x.padding))
        for (Size j = 0; j < strip.size; j++) is_spoiled |= !__builtin_isfinite(blocks[j]);
      if (is_last) finish({rows.first + first, size}, strip);
    }
  }

  void prefetch_extras(Span some, Span strip) const {
    for (const Operand *x = c.operands(), *end = x + c.extras; x < end; x++)
      if (x->row && x->step == 1 && !x->is_bool)
        for (Size i = 0; i < some.size; i++)
          for (Size j = 0; j < strip.size; j += 16)
            __builtin_prefetch(x->at(b, some.first + i, strip.first + j), 0, 2);
  }

  void finish(Span some, Span strip) const {
    const Operand *extras = c.operands(), *stores = extras + c.extras;
    for (const Operand* x = extras; x < stores; x++)
      for (Size i = 0; i < some.size; i++)
        read(*x, some.first + i, strip, blocks + x->block * BLOCK_SIZE + i * STRIP);
    for (Size i = 0; i < c.steps; i++) take(c.epilogue[i], blocks, some.size * STRIP);
    for (const Operand* x = stores; x < stores + c.stores; x++)
      for (Size i = 0; i < some.size; i++) {
        const Real* from = blocks + x->block * BLOCK_SIZE + i * STRIP;
        Real* to = x->at(b, some.first + i, strip.first);
        for (Size j = 0; j < strip.size; j += LANES) store(to + j, load(from + j), strip.size - j);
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

// The outcomes, or 0.
extern "C" int product(const Call* call) {
  const Call& c = *call;
  const double work = double(c.batch) * (c.rows + 8) * c.columns * (c.depth + 8);
  const Size threads = std::clamp<double>(work / (1 << 19), 1, c.threads);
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
#pragma omp parallel for schedule(static) num_threads(c.threads) reduction(| : outcomes) \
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
}
