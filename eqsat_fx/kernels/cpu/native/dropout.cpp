// The mask of a dropout, as booleans.

extern "C" void dropout_mask(int8_t* mask, Size count, const float* drawn, double probability,
                             int threads) {
  constexpr Size ROW = 1 << 14;
  uint64_t seed = seed_of(drawn);
#pragma omp parallel for num_threads(threads) if (count > 4 * ROW)
  for (Size start = 0; start < count; start += ROW) {
    Draws draws(seed, start / ROW, probability);
    Size length = std::min(count - start, ROW);
    for (Size i = 0; i < length; i += LANES)
      store(mask + start + i, narrowed(draws.kept(i)), length - i);
  }
}
