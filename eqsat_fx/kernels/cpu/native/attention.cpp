// Attention and its gradients, a block of rows at a time. attention.py states what it computes.
//
// A block holds whole rows of scores. So the softmax and its backward are as accurate as eager's:
// nothing is rescaled on the way, and nothing is saved but the operands.
// Narrow operands are widened as they are read, and each result is rounded once.

#include <tuple>

namespace {

constexpr Size BLOCK = 48;  // rows
constexpr Size THIN = 4;    // A head with no more rows reads its keys where they lie.
constexpr Real HIDDEN = 9e3, MODERATE = 1e3;

enum DeadRows : Size { NAN_ROWS, ZERO_ROWS, AS_TORCH };

// (batch, heads, length, width). `data` is null if the tensor is absent.
template <class T>
struct Tensor {
  T* data;
  Size batch, head, row, step;

  T* at(Size b, Size h, Size i) const { return data + b * batch + h * head + i * row; }
};

struct Masks {
  Tensor<const Stored> narrow_bias;
  Tensor<const Real> bias;  // absent if there is a narrow one
  Tensor<const int8_t> keep;
};

// As attention.py lays it out.
struct Call {
  Tensor<const Stored> q, k, v;
  Masks masks, later;
  Tensor<const Real> gain;
  Tensor<const int8_t> live_queries, live_keys;
  Tensor<Stored> out, dq, dk, dv;  // in the backward, `out` is the incoming gradient
  Tensor<Real> dbias, dgain;
  const float* drawn;
  Size batch, heads, key_heads, rows, keys, given_rows, given_keys, depth, width;
  Size causal, dead_rows, threads;
  double scale, cap, dropout;
};

struct Span {
  Size first = 0, stop = 0;

  Size size() const { return stop - first; }
  Span joined(Span other) const {
    if (!size() || !other.size()) return size() ? *this : other;
    return {std::min(first, other.first), std::max(stop, other.stop)};
  }
};

// The queries or the keys of one sequence.
struct Sequence {
  Size item, start, count;  // where they lie in their tensors
  const Size* places;       // in the masks. Null if those are `first` and the next ones.
  Size first;

  Size place(Size i) const { return places ? places[i] : first + i; }
  Size up_to(Size last) const {
    if (!places) return std::clamp<Size>(last + 1 - first, 0, count);
    return std::upper_bound(places, places + count, last) - places;
  }
};

struct Sequences {
  std::vector<Size> places, starts{0};
  Size length;
  bool packed;

  Sequences(const Tensor<const int8_t>& live, Size batch, Size length)
      : length(length), packed(live.data) {
    for (Size b = 0; packed && b < batch; b++) {
      for (Size i = 0; i < length; i++)
        if (live.at(b, 0, 0)[i * live.step]) places.push_back(i);
      starts.push_back(places.size());
    }
  }

  bool fills(Size given) const { return given == (packed ? starts.back() : length); }

  Sequence operator[](Size b) const {
    if (!packed) return {b, 0, length, nullptr, 0};
    Size start = starts[b], count = starts[b + 1] - start;
    const Size* own = places.data() + start;
    bool has_holes = count && own[count - 1] - own[0] >= count;
    return {0, start, count, has_holes ? own : nullptr, count ? own[0] : 0};
  }
};

// A thread keeps its buffers between calls, so that a steady state faults no page.
struct Scratch {
  Buffer keys, values, keys_across, values_across, dk, dv;
  Buffer queries, incoming, results, scores, gradients, slopes, bias, gain, ungained;
  std::vector<int8_t> keep;
  std::vector<Span> spans;
};

thread_local Scratch SCRATCH;

// Keys or values, ready to multiply. If `narrow` has data, they are read from there instead.
struct Operand {
  Right wide;
  Lying narrow{};
};

// One row of queries.
struct Row {
  Size head, index, place;
};

// Weights are the stored exponentials over `sum`.
struct Softmax {
  Real peak, sum;
};

// The queries of one sequence that share a head of keys. Row r is query r / group.
class Head {
 public:
  Head(const Call& c, Sequence queries, Sequence keys, Size b, Size head)
      : c(c), s(SCRATCH), queries(queries), keys(keys), b(b), head(head),
        group(c.heads / c.key_heads), rows(queries.count * group), thin(rows <= THIN),
        depth(round_up(c.depth, LANES)), width(round_up(c.width, LANES)),
        line((round_up(keys.count, LANES) / LANES + 1 | 1) * LANES),
        seed(c.drawn ? seed_of(c.drawn) : 0), boost(1 / (1 - c.dropout)) {}

  // Its share of the blocks, if they are dealt out to `parts`.
  void forward(Size part, Size parts) {
    Span read = find_spans(part, parts);
    Operand k = across(c.k, c.depth, read, s.keys_across), v = plain(c.v, c.width, read, s.values);
    Size most = std::min(rows, BLOCK);
    Real *q = s.queries.of(most * depth), *scores = s.scores.of(most * line);
    Real *results = s.results.of(most * width), factors[BLOCK];
    for (Size start = part * BLOCK; start < rows; start += parts * BLOCK) {
      Size count = std::min(rows - start, BLOCK);
      Span span = span_of(start, count);
      gather(c.q, c.depth, start, count, q);
      against(q, c.depth, k, count, span, scores);
      // A row's exponentials wait for its peak, so meanwhile the next row is scored.
      Real peak = scored(row(start), s.spans[start], scores, nullptr);
      for (Size r = 0; r < count; r++) {
        Real *weights = scores + r * line, own_peak = peak;
        Span own = s.spans[start + r];
        if (r + 1 < count)
          peak = scored(row(start + r + 1), s.spans[start + r + 1], weights + line, nullptr);
        factors[r] = boost / softmax(own, weights, own_peak).sum;
        prefetch<true>(of_row(c.out, row(start + r)), 0, c.width);
        if (start + r + BLOCK < rows) prefetch(of_row(c.q, row(start + r + BLOCK)), 0, c.depth);
        if (c.dropout) drop(row(start + r), own, weights);
        clear_around(own, span, weights);
      }
      over(scores, v, c.width, count, span, results);
      for (Size r = 0; r < count; r++)
        write(of_row(c.out, row(start + r)), results + r * width, c.width, factors[r]);
    }
  }

  void backward() {
    Span read = find_spans(0, 1);
    bool needs_scores = c.dq.data || c.dk.data || c.dbias.data || c.dgain.data;
    Operand k = across(c.k, c.depth, read, s.keys_across);
    Operand v = across(c.v, c.width, needs_scores ? read : Span{}, s.values_across);
    Operand along = thin || !c.dq.data ? k : plain(c.k, c.depth, read, s.keys);
    Real *dk = sums(c.dk, depth, read, s.dk), *dv = sums(c.dv, width, read, s.dv);
    Size most = std::min(rows, BLOCK);
    Real *q = s.queries.of(most * depth), *incoming = s.incoming.of(most * width);
    Real *scores = s.scores.of(most * line), *gradients = s.gradients.of(most * line);
    Real *results = s.results.of(most * depth), *slopes = s.slopes.of(line);
    for (Size start = 0; start < rows; start += BLOCK) {
      Size count = std::min(rows - start, BLOCK);
      Span span = span_of(start, count);
      gather(c.q, c.depth, start, count, q);
      gather(c.out, c.width, start, count, incoming);
      against(q, c.depth, k, count, span, scores);
      if (needs_scores) against(incoming, c.width, v, count, span, gradients);
      for (Size r = 0; r < count; r++) {
        Real *weights = scores + r * line, *gradient = gradients + r * line;
        Span own = s.spans[start + r];
        Softmax found = softmax(own, weights, scored(row(start + r), own, weights, slopes));
        differentiate(row(start + r), own, found, weights, gradient, slopes);
        clear_around(own, span, weights);
        clear_around(own, span, gradient);
      }
      auto add = [&](const Real* left, const Real* right, Size size, Real* to) {
        Result sum{to + (span.first - read.first) * size, size};
        Left transposed{left + span.first, 1, line};
        multiply(transposed, {right, size}, sum, span.size(), count, 0, size, true);
      };
      if (dv && span.size()) add(scores, incoming, width, dv);
      if (dk && span.size()) add(gradients, q, depth, dk);
      if (!c.dq.data) continue;
      over(gradients, along, c.depth, count, span, results);
      for (Size r = 0; r < count; r++)
        write(of_row(c.dq, row(start + r)), results + r * depth, c.depth, 1);
    }
    if (dk) write_sums(c.dk, c.depth, read, dk);
    if (dv) write_sums(c.dv, c.width, read, dv);
  }

 private:
  const Call& c;
  Scratch& s;
  const Sequence queries, keys;
  const Size b, head, group, rows;
  const bool thin;
  const Size depth, width, line;  // with padding: of q, of v, and of a row of scores
  const uint64_t seed;
  const Real boost;

  Row row(Size r) const {
    Size i = group == 1 ? r : r / group;
    return {head * group + r - i * group, i, queries.place(i)};
  }

  template <class T>
  T* of_row(const Tensor<T>& x, Row row) const {
    return x.at(queries.item, row.head, queries.start + row.index);
  }

  // How many keys `c.masks` are for.
  Size diagonal(Row row) const { return c.causal ? keys.up_to(row.place) : keys.count; }

  // A mask's row at some keys of this sequence.
  template <class T, class To>
  void gather_mask(const Tensor<const T>& x, Row row, Span span, To* to) const {
    if (!x.data) return;
    const T* from = x.at(b, row.head, row.place);
    Size j = span.first;
    if (!x.step && span.size()) return std::fill(to + j, to + span.stop, To(*from));
    if constexpr (!std::is_same_v<T, int8_t>)
      for (; x.step == 1 && !keys.places && j + LANES <= span.stop; j += LANES)
        store(to + j, load(from + keys.first + j));
    for (; j < span.stop; j++) to[j] = from[keys.place(j) * x.step];
  }

  // A mask's row at the first `stop` keys, if it lies so. Otherwise null.
  template <class T>
  const T* in_place(const Tensor<const T>& x, Row row, Size stop) const {
    bool lies_so = x.data && x.step == 1 && !keys.places && stop <= diagonal(row);
    return lies_so ? x.at(b, row.head, row.place) + keys.first : nullptr;
  }

  const Real* bias(Row row, Size stop) const {
    if (!c.masks.bias.data && !c.masks.narrow_bias.data) return nullptr;
    if (const Real* found = in_place(c.masks.bias, row, stop)) return found;
    Real* to = s.bias.of(line);
    Size middle = std::min(diagonal(row), stop);
    auto half = [&](const Masks& masks, Span span) {
      if (NARROW) gather_mask(masks.narrow_bias, row, span, to);
      gather_mask(masks.bias, row, span, to);
    };
    half(c.masks, {0, middle});
    half(c.later, {middle, stop});
    return to;
  }

  const int8_t* keep(Row row, Size stop) const {
    if (const int8_t* found = in_place(c.masks.keep, row, stop)) return found;
    Size middle = std::min(diagonal(row), stop);
    if (!c.masks.keep.data && (!c.later.keep.data || middle == stop)) return nullptr;
    s.keep.assign(line, true);
    gather_mask(c.masks.keep, row, {0, middle}, s.keep.data());
    gather_mask(c.later.keep, row, {middle, stop}, s.keep.data());
    return s.keep.data();
  }

  const Real* gain(Row row, Size stop) const {
    if (!c.gain.data) return nullptr;
    if (const Real* found = in_place(c.gain, row, stop)) return found;
    Real* to = s.gain.of(line);
    gather_mask(c.gain, row, {0, stop}, to);
    return to;
  }

  // A gain that makes a score larger may let it outweigh any bias.
  bool amplifies(Row row, Size stop) const {
    const Real* gains = gain(row, stop);
    Vec peaks{};
    for (Size j = 0; gains && j < stop; j += LANES) {
      Vec g = load(gains + j, stop - j);
      peaks = greater(g * g, peaks);
    }
    return gains && greatest(peaks) > 1;
  }

  // Rows that share their bias have the same. Null if there is none.
  const void* bias_address(const Masks& masks, Row row) const {
    if (masks.narrow_bias.data) return masks.narrow_bias.at(b, row.head, row.place);
    return masks.bias.data ? masks.bias.at(b, row.head, row.place) : nullptr;
  }

  // Without the keys at either end whose bias is too far below the row's greatest to count.
  Span shown(Row row, Size stop) const {
    const Real* added = bias(row, stop);
    if (!added || amplifies(row, stop)) return {0, stop};
    Vec peaks = all(-INF);
    for (Size j = 0; j < stop; j += LANES)
      peaks = greater(leading(stop - j) ? load(added + j, stop - j) : peaks, peaks);
    Real peak = greatest(peaks), least = peak - HIDDEN;
    bool has_later = stop < keys.count && bias_address(c.later, row);
    if (has_later && peak <= -MODERATE) return shown(row, keys.count);
    if (!stop) return {};
    auto hides = [&](Size j) { return total(load(added + j) < least ? Vec{} : all(1)) == 0; };
    Size first = 0;
    while (first + LANES <= stop && hides(first)) first += LANES;
    while (first + LANES <= stop && hides(stop - LANES)) stop -= LANES;
    while (added[first] < least) first++;
    while (added[stop - 1] < least) stop--;
    return {first, stop};
  }

  // Gives all the keys that are read.
  Span find_spans(Size part, Size parts) {
    s.spans.resize(rows);
    Span read, last;
    std::tuple<const void*, const void*, const void*, Size> known{nullptr, nullptr, nullptr, -1};
    for (Size start = part * BLOCK; start < rows; start += parts * BLOCK)
      for (Size r = start; r < std::min(start + BLOCK, rows); r++) {
        Row own = row(r);
        const void* gains = c.gain.data ? c.gain.at(b, own.head, own.place) : nullptr;
        Size stop = diagonal(own);
        std::tuple asked{bias_address(c.masks, own), bias_address(c.later, own), gains, stop};
        if (asked != known) last = shown(own, stop);
        known = asked;
        read = read.joined(s.spans[r] = last);
      }
    return read;
  }

  Span span_of(Size start, Size count) const {
    Span span;
    for (Size r = start; r < start + count; r++) span = span.joined(s.spans[r]);
    return span;
  }

  // Keys or values, in rows of whole vectors.
  Operand plain(const Tensor<const Stored>& x, Size size, Span read, Buffer& buffer) const {
    const Stored* from = x.at(keys.item, head, keys.start);
    Size padded = round_up(size, LANES);
    if (x.step == 1 && size == padded) {
      if (NARROW && thin) return {{}, {from, x.row, 1}};
      if (!NARROW && (thin || x.row == size)) return {{(const Real*)from, x.row}};
    }
    Real* to = buffer.of(read.stop * padded);
    for (Size j = read.first; j < read.stop; j++)
      copy_padded(to + j * padded, from + j * x.row, x.row, x.step, size);
    return {{to, padded}};
  }

  // The same as `against` takes them.
  Operand across(const Tensor<const Stored>& x, Size size, Span read, Buffer& buffer) const {
    if (thin) return plain(x, size, read, buffer);
    Lying from{x.at(keys.item, head, keys.start), x.row, x.step};
    Real* to = buffer.of(round_up(read.stop, PANEL) * size);
    return {transposed(from, size, read.first, read.stop, to)};
  }

  template <class T>
  void gather(const Tensor<T>& x, Size size, Size start, Size count, Real* to) const {
    for (Size r = 0; r < count; r++)
      copy_padded(to + r * round_up(size, LANES), of_row(x, row(start + r)), x.row, x.step, size);
  }

  // Each of some rows times each key.
  void against(const Real* x, Size size, Operand y, Size count, Span span, Real* to) const {
    Left left{x, round_up(size, LANES), 1};
    auto lying = [&](auto* data, Size row) {
      dots(left, data, row, {to, line}, count, size, span.first, span.stop);
    };
    if (NARROW && y.narrow.data) lying(y.narrow.data, y.narrow.row);
    else if (thin) lying(y.wide.data, y.wide.step);
    else multiply(left, y.wide, {to, line}, count, size, span.first, span.stop, false);
  }

  // For each of some rows, its weighted sum over the keys.
  void over(const Real* x, Operand y, Size size, Size count, Span span, Real* to) const {
    Left left{x + span.first, line, 1};
    Result result{to, round_up(size, LANES)};
    if (NARROW && y.narrow.data) {
      y.narrow.data += span.first * y.narrow.row;
      return weighted(left, y.narrow, result, count, span.size(), size);
    }
    y.wide.data += span.first * y.wide.step;
    multiply(left, y.wide, result, count, span.size(), 0, size, false);
  }

  static void clear_around(Span own, Span span, Real* x) {
    if (!own.size()) own = {span.first, span.first};
    std::fill(x + span.first, x + own.first, Real(0));
    std::fill(x + own.stop, x + span.stop, Real(0));
  }

  static void write(Stored* to, const Real* from, Size size, Real factor) {
    for (Size i = 0; i < size; i += LANES) store(to + i, load(from + i) * factor, size - i);
  }

  Real* sums(const Tensor<Stored>& x, Size size, Span read, Buffer& buffer) const {
    if (!x.data) return nullptr;
    Real* to = buffer.of(read.size() * size);
    std::fill_n(to, read.size() * size, Real(0));
    return to;
  }

  void write_sums(const Tensor<Stored>& x, Size size, Span read, const Real* from) const {
    for (Size j = 0; j < keys.count; j++) {
      Stored* to = x.at(keys.item, head, keys.start + j);
      prefetch<true>(to, AHEAD * x.row, size);
      if (j < read.first || j >= read.stop) std::fill_n(to, size, Stored(0));
      else write(to, from + (j - read.first) * round_up(size, LANES), size, 1);
    }
  }

  // Turns products into scores, and gives the greatest. `slopes` gets their derivatives.
  Real scored(Row row, Span own, Real* x, Real* slopes) const {
    const Real* added = bias(row, own.stop);
    const int8_t* kept = keep(row, own.stop);
    const Real* gains = gain(row, own.stop);
    Real* ungained = c.dgain.data ? s.ungained.of(line) : nullptr;
    const Real scale = c.scale, cap = c.cap;
    Vec peaks = all(-INF);
    auto score = [&](Size j, Size n) __attribute__((always_inline)) {
      Vec y = load(x + j) * scale, slope = all(scale);
      if (cap) y = hyperbolic_tangent(y), slope *= cap * (1 - y * y), y *= cap;
      if (kept) {
        Flags flags = widened(load<Bytes>(kept + j, n));
        y = flags ? y : Vec{}, slope = flags ? slope : Vec{};
      }
      if (gains) {
        Vec g = load(gains + j, n);
        if (ungained) store(ungained + j, y);
        y = g == 0 ? Vec{} : y * g, slope = g == 0 ? Vec{} : slope * g;
      }
      if (added) y += load(added + j, n);
      if (n < LANES) y = leading(n) ? y : all(-INF);
      if (slopes) store(slopes + j, slope);
      store(x + j, y);
      peaks = greater(y, peaks);
    };
    Size j = own.first;
    const bool is_usual = !cap && !kept && !gains && !slopes;  // and gets a shorter loop
    for (; is_usual && j + LANES <= own.stop; j += LANES) {
      Vec y = load(x + j) * scale;
      if (added) y += load(added + j);
      store(x + j, y);
      peaks = greater(y, peaks);
    }
    for (; j + LANES <= own.stop; j += LANES) score(j, LANES);
    if (j < own.stop) score(j, own.stop - j);
    Real peak = greatest(peaks);
    bool is_coarse = NARROW && c.masks.narrow_bias.data && c.dead_rows != AS_TORCH;
    return is_coarse && std::abs(peak) > MODERATE ? absorbed(own, added, x) : peak;
  }

  // Eager adds a narrow bias in its own dtype, where a large one leaves little or nothing of a
  // score. That decides a wholly masked row. A sum that would overflow stays as it is.
  static Real absorbed(Span own, const Real* added, Real* x) {
    Vec peaks = all(-INF);
    for (Size j = own.first; j < own.stop; j += LANES) {
      Stored rounded[LANES];
      Vec y = load(x + j), mask = load(added + j, own.stop - j);
      store(rounded, y);
      Vec sum = load(rounded);
      y = ((mask < -MODERATE) | (mask > MODERATE)) & (-INF < sum) & (sum < INF) ? sum : y;
      store(x + j, y);
      peaks = greater(y, peaks);
    }
    return greatest(peaks);
  }

  // Turns scores into exponentials.
  Softmax softmax(Span own, Real* x, Real peak) const {
    bool is_dead = peak == -INF;
    Vec sums{};
    Vec shift = all(is_dead && c.dead_rows != NAN_ROWS ? 0 : peak);
    for (Size j = own.first; j < own.stop; j += LANES) {
      Vec y = exponential(load(x + j) - shift);
      store(x + j, y);
      sums += y;
    }
    Real sum = total(sums);
    return {peak, is_dead && c.dead_rows != NAN_ROWS && sum == 0 ? 1 : sum};
  }

  Draws draws(Row row) const {
    return {seed, uint64_t((b * c.heads + row.head) * c.rows + row.place), c.dropout};
  }

  void drop(Row row, Span own, Real* x) const {
    const Draws drawn = draws(row);
    for (Size j = own.first; j < own.stop; j += LANES)
      store(x + j, load(x + j) * (drawn.kept(j) ? all(1) : Vec{}));
  }

  // torch's kernel saves a logsumexp. Under a huge mask that has lost digits, and its gradients are
  // too large by this factor. A program that called the kernel gets the same.
  Real excess(Softmax found) const {
    if (c.dead_rows != AS_TORCH || !(std::abs(found.peak) > MODERATE) || std::isinf(found.peak))
      return 1;
    return found.sum * std::exp(found.peak - (found.peak + std::log(found.sum)));
  }

  // A row's gradients add up to 0. So that of a key with most of the weight, in which the mean
  // would cancel, follows from the others'. Its exponential is 1.
  static Real balance(Span own, const Real* x, const Real* gradient, Real mean) {
    Vec sums{};
    for (Size j = own.first; j < own.stop; j += LANES) {
      Vec y = load(x + j);
      sums -= leading(own.stop - j) & (y != 1) ? y * (load(gradient + j) - mean) : Vec{};
    }
    return total(sums);
  }

  // Adds `n` or fewer lanes to a row of a mask's gradient, from the key `j` on.
  INLINE void add_to(Real* to, Size step, Size j, Size n, Vec y) const {
    if (step == 1 && !keys.places) {
      store(to + keys.first + j, load(to + keys.first + j, n) + y, n);
    } else {
      for (Size i = 0; i < std::min(n, LANES); i++) to[keys.place(j + i) * step] += y[i];
    }
  }

  // Leaves the weights that the values saw, and the gradients of the products.
  void differentiate(Row row, Span own, Softmax found, Real* x, Real* gradient,
                     const Real* slopes) const {
    const Draws drawn = draws(row);
    // Beside an infinite score, torch's kernel leaves the finite ones a weight of 0.
    const bool spares = c.dead_rows == AS_TORCH && found.peak == INF;
    const Real factor = excess(found), inverse = spares ? 1 : 1 / found.sum;
    const bool drops = c.dropout;
    const Vec boosted = all(boost);
    Vec sums{};
    for (Size j = own.first; j < own.stop; j += LANES) {
      Vec g = load(gradient + j);
      if (j + LANES > own.stop) g = leading(own.stop - j) ? g : Vec{};
      if (drops) store(gradient + j, g *= drawn.kept(j) ? boosted : Vec{});
      sums += load(x + j) * inverse * g;
    }
    const Real mean = total(sums), step = inverse * factor;
    const bool has_leader = found.sum < 2;
    const Vec leader = all(has_leader ? balance(own, x, gradient, mean) : 0);
    Real* dbias = c.dbias.data ? c.dbias.at(b, row.head, row.place) : nullptr;
    Real* dgain = c.dgain.data ? c.dgain.at(b, row.head, row.place) : nullptr;
    const Real* ungained = dgain ? s.ungained.of(line) : nullptr;
    for (Size j = own.first; j < own.stop; j += LANES) {
      Size n = own.stop - j;
      Vec centred = load(gradient + j) - mean, slope = load(slopes + j);
      if (has_leader) centred = load(x + j) == 1 ? leader : centred;
      Vec weight = load(x + j) * step, y = weight * centred;
      store(x + j, drops ? weight * (drawn.kept(j) ? boosted : Vec{}) : weight);
      store(gradient + j, slope == 0 ? Vec{} : y * slope);
      if (dbias) add_to(dbias, c.dbias.step, j, n, y);
      if (dgain) add_to(dgain, c.dgain.step, j, n, y * load(ungained + j));
    }
  }
};

enum Status { DONE, WRONG_COUNT, NO_MEMORY };

// Runs `work(queries, keys, task)` for each task.
template <class Work>
Status dealt(const Call& c, Size tasks, Work work) try {
  Sequences queries(c.live_queries, c.batch, c.rows), keys(c.live_keys, c.batch, c.keys);
  if (!queries.fills(c.given_rows) || !keys.fills(c.given_keys)) return WRONG_COUNT;
  double steps = double(c.batch) * c.heads * (c.rows + 8) * c.keys * (c.depth + c.width);
  bool failed = false;
#pragma omp parallel for schedule(guided) num_threads(c.threads) reduction(|| : failed) \
    if (c.threads > 1 && steps > 1 << 19)
  for (Size task = 0; task < tasks; task++) {
    try {
      work(queries, keys, task);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  }
  return failed ? NO_MEMORY : DONE;
} catch (const std::bad_alloc&) {
  return NO_MEMORY;
}

}  // namespace

extern "C" int attention_forward(const Call* call) {
  const Call& c = *call;
  Size heads = c.batch * c.key_heads;
  Size blocks = round_up(c.rows * (c.heads / c.key_heads), BLOCK) / BLOCK;
  bool is_even = heads % c.threads == 0 || heads >= 8 * c.threads;
  Size parts = is_even ? 1 : std::clamp<Size>(blocks, 1, c.threads);
  return dealt(c, heads * parts, [&](const Sequences& queries, const Sequences& keys, Size task) {
    Size b = task / parts / c.key_heads;
    Head(c, queries[b], keys[b], b, task / parts % c.key_heads).forward(task % parts, parts);
  });
}

// One thread adds all that goes into one gradient of a mask, so the sum has one order.
extern "C" int attention_backward(const Call* call) {
  const Call& c = *call;
  auto is_shared = [](const Tensor<Real>& x) { return x.data && !x.batch; };
  Size items = is_shared(c.dbias) || is_shared(c.dgain) ? c.batch : 1;
  Size tasks = c.batch / items * c.key_heads;
  return dealt(c, tasks, [&](const Sequences& queries, const Sequences& keys, Size task) {
    for (Size i = 0, b = task / c.key_heads; i < items; i++, b++)
      Head(c, queries[b], keys[b], b, task % c.key_heads).backward();
  });
}
