// Images as the left operand of a convolution's matmul: a row for each pixel of the result, and a
// column for each tap of the filter and channel.

namespace {

// These two are as product.py lays them out.
struct Side {
  Size size, step, taps, stride, padding, dilation, made;

  Size place(Size pixel, Size tap) const { return pixel * stride + tap * dilation - padding; }
  bool has(Size place) const { return 0 <= place && place < size; }
};

struct Window {
  Size channels;  // 0 if there is no window
  Side y, x;

  Size taps() const { return channels ? y.taps * x.taps : 1; }

  // A row has the channels of a tap side by side if the images have, and else a filter's order.
  bool has_channels_last(Size step) const { return step == 1 && channels >= 8; }

  // Writes the row `pixel` for `count` channels, and up to a vector more. In `images` a row is an
  // image and a column a channel.
  void copy(Left images, Size pixel, Size count, Real* to) const {
    const Real* image = images.data + pixel / (y.made * x.made) * images.row;
    const Size down = pixel / x.made % y.made, across = pixel % x.made;
    if (has_channels_last(images.step)) {
      for (Size a = 0; a < y.taps; a++)
        for (Size b = 0; b < x.taps; b++, to += count) {
          const Size i = y.place(down, a), j = x.place(across, b);
          const bool is_inside = y.has(i) && x.has(j);
          for (Size n = 0; n < count; n += LANES)
            store(to + n, is_inside ? load(image + i * y.step + j * x.step + n, count - n) : Vec{});
        }
      return;
    }
    const Size first = x.place(across, 0);
    const bool is_dense = x.step == 1 && x.dilation == 1 && x.taps <= LANES && first >= 0 &&
                          first + LANES <= x.size;
    for (Size n = 0; n < count; n++, image += images.step)
      for (Size a = 0; a < y.taps; a++, to += x.taps) {
        const Size i = y.place(down, a);
        if (is_dense && y.has(i)) {
          store(to, load(image + i * y.step + first));
          continue;
        }
        for (Size b = 0, j = first; b < x.taps; b++, j += x.dilation)
          to[b] = y.has(i) && x.has(j) ? image[i * y.step + j * x.step] : 0;
      }
  }
};

}  // namespace
