"""Operators of our own for a CPU."""
