// A matmul with its epilogue, divided among threads. product.py states what it computes.
//
// Each sum is taken in one order, however the result is divided.

namespace {

constexpr Size MOST_ROWS = 1056, MOST_PIXELS = 400;

// Into how many parts the rows and the columns are divided.
std::pair<Size, Size> divided(const Call& c, Size threads) {
  const Size strips = parts_of(c.columns, STRIP);
  // Dividing the rows makes each thread copy the same panels, so that comes second.
  Size down = parts_of(c.rows, c.window.channels ? MOST_PIXELS : MOST_ROWS), across = 1;
  if (c.by_winograd) down = Winograd::parts(c);
  auto is_uneven = [&] {
    return round_up(c.batch * down * across, threads) * 8 > c.batch * down * across * 9;
  };
  while (is_uneven()) {
    const Size height = c.rows / down, width = strips / across;
    const bool splits_evenly = round_up(strips, across + 1) * 8 <= strips * 9;
    if (width > 1 && (splits_evenly || height < 96 || c.by_winograd)) {
      across++;
    } else if (height >= 2 * TILE_ROWS && !c.by_winograd) {
      down++;
    } else {
      break;
    }
  }
  return {down, across};
}

// True if it is spoiled.
bool computed(const Call& c, Size b, Size row_part, Size down, Span columns) {
  if (c.by_winograd) return Winograd(c, row_part, columns).run();
  Task task(c, b, part(c.rows, down, row_part), columns);
  task.run();
  return task.is_spoiled;
}

}  // namespace

// For each step of a filter, its place in a packed one.
extern "C" void filter_order(Size channels, Size taps, Size* to) {
  const Levels level(channels, taps);
  for (Size l = 0; l < level.count; l++)
    order_level(level(l), taps, level(l).first, to + level(l).first);
}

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
  const auto parts = divided(c, threads);
  const Size down = parts.first, across = parts.second;
  int outcomes = 0;
#pragma omp parallel for schedule(static) num_threads(most_threads) reduction(| : outcomes) \
    if (threads > 1)
  for (Size i = 0; i < c.batch * down * across; i++) {
    try {
      const Span columns = part(c.columns, across, i % across, STRIP);
      outcomes |= computed(c, i / across / down, i / across % down, down, columns) * SPOILED;
    } catch (const std::bad_alloc&) {
      outcomes |= NO_MEMORY;
    }
  }
  return outcomes;
} catch (const std::bad_alloc&) {
  return NO_MEMORY;
}
