// One call of the matmul, as product.py lays it out, and the end of each block of its product.

namespace {

struct Matrix {
  void* data;
  Size batch, row, step;

  template <class T = Real>
  T* at(Size b, Size i, Size j) const {
    return (T*)data + b * batch + i * row + j * step;
  }
  Lying from(Size b, Size i, Size j) const { return {at<Stored>(b, i, j), row, step}; }
};

// An extra operand or a result, and its block in the epilogue.
struct Operand : Matrix {
  Size block;
  enum : Size { REAL_VALUES, NARROW_VALUES, FLAGS } kind;

  // Steps can read and write it where it lies.
  bool is_plain() const { return step == 1 && kind == REAL_VALUES; }
};

struct Call {
  Size batch, rows, columns, depth, is_packed, by_winograd;
  Size products, extras, stores, steps;
  const Step* epilogue;
  Window window;  // With one, a row of `left` is an image, and a column a channel.
  Matrix left, right[2];

  const Operand* operands() const { return (const Operand*)(this + 1); }
};

// What happens to a tile while it is in registers.
struct Ending {
  Result to, addends[3];
  int count = 0;
  bool rectifies = false;

  Ending(Result to) : to(to) {}

  void add(Result addend) { addends[count++] = addend; }

  template <int ROWS, int VECTORS>
  INLINE void operator()(Tile<ROWS, VECTORS>& tile, Size column) const {
#define EACH_SUM _Pragma("GCC unroll 24") for (int i = 0; i < ROWS * VECTORS; i++)
#define SUM tile.sums[i / VECTORS][i % VECTORS]
#pragma GCC unroll 1
    for (int n = 0; n < count; n++) {
      const Result x = addends[n];
      EACH_SUM SUM += load(x.data + column + i / VECTORS * x.row + i % VECTORS * LANES);
    }
    if (rectifies) EACH_SUM SUM = SUM < 0 ? Vec{} : SUM;
    tile.write({to.data + column, to.row}, false);
  }
};

// The first steps of an epilogue, as far as an `Ending` can take them: two additions and a ReLU.
struct EarlySteps {
  Size count = 0, block = 0;  // which holds their result
  std::vector<const Operand*> addends;
  bool rectifies = false;
  const Operand* only_store = nullptr;  // if nothing else is left to do

  explicit EarlySteps(const Call& c) {
    const Operand *extras = c.operands(), *stores = extras + c.extras;
    while (c.products == 1 && count < c.steps && !rectifies && readers(c) == 1) {
      const auto& [function, result, arguments] = c.epilogue[count];
      const bool is_first = arguments[0].block == block;
      const Size other = arguments[is_first].block - 1;
      if (!is_first && arguments[1].block != block) break;
      if (function == RELU) {
        rectifies = true;
      } else if (function == ADD && addends.size() < 2 && 0 <= other && other < c.extras &&
                 extras[other].is_plain()) {
        addends.push_back(extras + other);
      } else {
        break;
      }
      count++, block = result;
    }
    if (c.products == 1 && count == c.steps && c.stores == 1 && stores->block == block &&
        stores->is_plain())
      only_store = stores;
  }

  Size readers(const Call& c) const {
    Size found = 0;
    for (Size i = 0; i < c.stores; i++) found += c.operands()[c.extras + i].block == block;
    for (Size i = 0; i < c.steps; i++)
      for (Argument x : c.epilogue[i].arguments) found += x.block == block;
    return found;
  }
};

// Holds a block of each product of one item of the batch, and takes it through the epilogue.
class Blocks {
 protected:
  const Call& c;
  const Size b;
  Real* blocks;

  // A thread uses one at a time.
  Blocks(const Call& c, Size b) : c(c), b(b), early(c) {
    thread_local Buffer memory;
    thread_local std::vector<Result> places;
    const Size count = c.products + c.extras + c.steps;
    blocks = memory.of(count * BLOCK_SIZE);
    places.resize(count);
    values = places.data();
    for (Size i = 0; i < count; i++) values[i] = block(i);
  }

  Result block(Size i) const { return {blocks + i * BLOCK_SIZE, STRIP}; }

  // GCC drops a call to a function that only prefetches.
  INLINE void prefetch_operands(Span some, Span strip) const {
    for (const Operand *x = c.operands(), *end = x + c.extras + c.stores; x < end; x++)
      if (x->row && x->is_plain()) {
        const Real* row = x->at(b, some.first, strip.first);
        for (Size i = 0; i < some.size; i++, row += x->row)
          for (Size j = 0; j < strip.size; j += 16) __builtin_prefetch(row + j, 0, 2);
      }
  }

  // For a strip of whole vectors.
  INLINE void begin_epilogue(Ending& ending, Span some, Span strip) const {
    auto within = [&](auto* x) { return Result{x->at(b, some.first, strip.first), x->row}; };
    for (const Operand* x : early.addends) ending.add(within(x));
    ending.rectifies = early.rectifies;
    if (early.only_store) {
      ending.to = within(early.only_store);
    } else if (early.count) {
      ending.to = block(early.block);
    }
  }

  // The steps read and write an operand where it lies, if the strip is whole vectors of it.
  void finish(Span some, Span strip, bool has_begun = false) const {
    if (has_begun && early.only_store) return;
    const Size taken = has_begun ? early.count : 0;
    const Operand *extras = c.operands(), *stores = extras + c.extras, *end = stores + c.stores;
    for (const Operand* x = extras; x < end; x++) {
      const bool is_extra = x < stores;
      if (!is_extra && x->block < c.products + c.extras) continue;
      const bool is_known = taken && x->block == early.block;
      const bool is_whole = strip.size % LANES == 0 && x->is_plain() && !is_known;
      values[x->block] =
          is_whole ? Result{x->at(b, some.first, strip.first), x->row} : block(x->block);
      for (Size i = 0; is_extra && !is_whole && i < some.size; i++)
        read(*x, some.first + i, strip, block(x->block).data + i * STRIP);
    }
    for (Size i = taken; i < c.steps; i++) take(c.epilogue[i], values, some.size, strip.size);
    for (const Operand* x = stores; x < end; x++)
      NARROW && !x->is_plain() ? write<Stored>(*x, some, strip) : write<Real>(*x, some, strip);
  }

 private:
  const EarlySteps early;
  Result* values;  // Of the epilogue. Each lies in its block, or in an operand.

  template <class T>
  INLINE void write(const Operand& x, Span some, Span strip) const {
    const Result from = values[x.block];
    T* to = x.at<T>(b, some.first, strip.first);
    for (Size i = 0, apart = x.row; (void*)from.data != to && i < some.size; i++)
      for (Size j = 0; j < strip.size; j += LANES)
        store(to + i * apart + j, load(from.data + i * from.row + j), strip.size - j);
  }

  INLINE void read(const Operand& x, Size row, Span strip, Real* to) const {
    const Size count = strip.size, step = x.step;
    auto numbers = [&](const auto* from) {
      if (step != 1 && step != 0)
        for (Size j = 0; j < count; j++) to[j] = from[j * step];
      for (Size j = 0; (step == 1 || step == 0) && j < count; j += LANES)
        store(to + j, step ? load(from + j, count - j) : all(*from));
    };
    if (x.kind == Operand::REAL_VALUES) return numbers(x.at(b, row, strip.first));
    if (x.kind == Operand::NARROW_VALUES) return numbers(x.at<Stored>(b, row, strip.first));
    const int8_t* from = x.at<int8_t>(b, row, strip.first);
    if (step != 1)
      for (Size j = 0; j < count; j++) to[j] = from[j * step] != 0;
    for (Size j = 0; step == 1 && j < count; j += LANES)
      store(to + j, widened(load<Bytes>(from + j, count - j)) ? all(1) : Vec{});
  }
};

}  // namespace
