// Images as the left operand of a convolution's matmul: a row for each pixel of the result, and a
// column for each tap of the filter and channel. The rows overlap, in one padded copy.

namespace {

// These two are as product.py lays them out.
struct Side {
  Size size, step, taps, stride, padding, dilation, made;
};

struct Window {
  Size channels;  // 0 if there is no window.
  Side y, x;

  Size taps() const { return channels ? y.taps * x.taps : 1; }
};

// One side of the copy. It is as in the image, or if that is longer has each pixel's taps in a row.
struct Course {
  const Side& side;
  bool is_unrolled = false;

  Course(const Side& side, Size pixels) : side(side) {
    is_unrolled = pixels * side.taps < length(pixels);
  }

  Size of_pixel() const { return is_unrolled ? side.taps : side.stride; }
  Size of_tap() const { return is_unrolled ? 1 : side.dilation; }
  Size length(Size pixels) const {
    return (pixels - 1) * of_pixel() + (side.taps - 1) * of_tap() + 1;
  }

  // In the image, of the `i`th place of a copy that begins with `pixel`.
  Size source(Size pixel, Size i) const {
    if (is_unrolled) pixel += i / side.taps, i = i % side.taps * side.dilation;
    return pixel * side.stride + i - side.padding;
  }
};

// What some pixels in a row read of some channels.
class Patch {
 public:
  Patch(const Window& w, Span pixels, Size channels)
      : pixels(pixels), channels(channels), wide(std::min(pixels.size, w.x.made)),
        y(w.y, std::min(parts_of(pixels.size, w.x.made), w.y.made)), x(w.x, wide),
        cell(channels < FEW ? channels : round_up(channels, LANES)), line(x.length(wide) * cell) {}

  // From a pixel's start to a tap's channels.
  Size offset(Size tap) const {
    return tap / x.side.taps * y.of_tap() * line + tap % x.side.taps * x.of_tap() * cell;
  }

  // Notes where each pixel starts. In `images` a row is an image and a column a channel.
  void copy(Lying images, Buffer& buffer, const Real** starts) const {
    Size lines = 0;
    for_rectangles([&](Size, Span down, Span) { lines += y.length(down.size); });
    Real* to = buffer.of(lines * line);
    for_rectangles([&](Size image, Span down, Span across) {
      for (Size i = 0; i < down.size; i++)
        for (Size j = 0; j < across.size; j++)
          *starts++ = to + i * y.of_pixel() * line + j * x.of_pixel() * cell;
      for (Size i = 0; i < y.length(down.size); i++, to += line) {
        const Size row = y.source(down.first, i);
        if (row < 0 || row >= y.side.size) {
          std::fill_n(to, line, 0);
        } else {
          copy_line(images.data + image * images.row + row * y.side.step, images.step, across, to);
        }
      }
    });
  }

 private:
  static constexpr Size FEW = 8;  // So few channels are not padded to vectors.
  const Span pixels;
  const Size channels, wide;
  const Course y, x;
  const Size cell, line;

  template <class Visit>
  void for_rectangles(Visit visit) const {
    const Size width = x.side.made, height = y.side.made;
    for (Size at = pixels.first, left = pixels.size; left;) {
      const Span across{at % width, std::min(left, width - at % width)};
      const Size row = at / width % height;
      const Span down{row, across.size < width ? 1 : std::min(left / width, height - row)};
      visit(at / width / height, down, across);
      at += down.size * across.size, left -= down.size * across.size;
    }
  }

  void copy_line(const Stored* from, Size step, Span across, Real* to) const {
    const Size passes = x.is_unrolled ? x.side.taps : 1, jump = x.is_unrolled ? x.side.stride : 1;
    const Size count = x.length(across.size) / passes, apart = passes * cell;
    for (Size pass = 0; pass < passes; pass++, to += cell) {
      const Size start = x.source(across.first, pass);
      auto before = [&](Size place) {
        return std::clamp<Size>((place - start + jump - 1) / jump, 0, count);
      };
      const Size first = before(0), stop = before(x.side.size);
      for (Size j = 0; j < first; j++) std::fill_n(to + j * apart, channels, 0);
      for (Size j = stop; j < count; j++) std::fill_n(to + j * apart, channels, 0);
      if (first == stop) continue;
      const Lying inside{from + (start + first * jump) * x.side.step, jump * x.side.step, step};
      if (channels >= FEW) copy_matrix(inside, stop - first, channels, to + first * apart, apart);
      for (Size n = 0; channels < FEW && n < channels; n++)
        for (Size j = 0; j < stop - first; j++)
          to[(first + j) * apart + n] = inside.data[j * inside.row + n * step];
    }
  }
};

}  // namespace
