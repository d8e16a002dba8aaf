// The right operand, in the parts and the order in which the tiles read it.

namespace {

constexpr Size DEPTH = 768;  // of a level, at most

// The parts of a sum that pass through the cache one after the other. Each has whole channels.
struct Levels {
  const Size channels, taps, most = std::max<Size>(DEPTH / taps, 1), unit = most < 16 ? 1 : 16;
  const Size count = parts_of(channels, most / unit * unit);

  Levels(Size channels, Size taps) : channels(channels), taps(taps) {}

  Span operator()(Size l) const {
    const Span own = part(channels, count, l, unit);
    return {own.first * taps, own.size * taps};
  }
};

// Where each step of a level goes. A filter has its taps last, and the panels their channels.
void order_level(Span depth, Size taps, Size first, Size* to) {
  for (Size channel = 0, channels = depth.size / taps; channel < channels; channel++)
    for (Size tap = 0; tap < taps; tap++) *to++ = first + tap * channels + channel;
}

// A packed weight is (panels, depth, PANEL), with each level in that order.
struct Weights {
  const Call& c;
  const Matrix& w;
  Size b;

  // Any copy lasts until the next one for that `product`.
  Right panels(Span depth, Span strip, Size product = 0) const {
    if (c.is_packed) return {packed(depth, strip), PANEL, w.batch};
    thread_local Buffer copies[2];
    thread_local std::vector<Size> places;
    Real* to = copies[product].of(depth.size * round_up(strip.size, STRIP));
    const Size taps = c.window.taps();
    if (taps > 1) places.resize(depth.size), order_level(depth, taps, 0, places.data());
    for (Size n = 0; n < strip.size; n += PANEL) {
      const Lying from = w.from(b, depth.first, strip.first + n);
      const Size width = std::min(PANEL, strip.size - n), *order = places.data();
      Real* panel = to + n * depth.size;
      if (taps == 1) {
        copy_matrix(from, depth.size, width, panel, PANEL);
      } else {
        copy_matrix(from, depth.size, width, [=](Size k) { return panel + order[k] * PANEL; });
      }
    }
    return {to, PANEL, PANEL * depth.size};
  }

  Fetcher fetcher(Span depth, Span strip) const {
    if (c.is_packed)
      return {packed(depth, strip), parts_of(strip.size, PANEL), depth.size * PANEL, w.batch};
    const Stored* start = w.at<Stored>(b, depth.first, strip.first);
    if (w.step == 1) return {start, depth.size, strip.size, w.row};
    return w.row == 1 ? Fetcher(start, strip.size, depth.size, w.step) : Fetcher();
  }

  const Real* packed(Span depth, Span strip) const {
    return w.at(strip.first / PANEL, depth.first, 0);
  }
};

}  // namespace
