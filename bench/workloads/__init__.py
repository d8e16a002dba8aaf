"""The programs that the benchmarks time and the tests compare with eager."""
