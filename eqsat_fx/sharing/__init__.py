"""Repeated layers: each is traced, optimized and compiled once."""
