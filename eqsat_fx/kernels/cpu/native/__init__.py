"""Kernels in C++. Inductor's compiler builds each at first use, into Inductor's cache."""
