"""Turns a module, an exported program or an FX graph into a job, and the result back."""
