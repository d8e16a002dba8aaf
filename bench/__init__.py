"""Benchmarks. Run each from the repository root, as `python -m bench.<name>`."""

import os

# The profiler otherwise logs every start and stop into the middle of the tables.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
