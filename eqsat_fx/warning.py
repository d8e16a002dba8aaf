"""The package's warnings. This imports nothing, so that it can tell of an import that failed."""

MOVED = (ImportError, AttributeError, TypeError)
"""What a private name of torch's raises once it has moved, or takes other arguments."""


class OptimizationWarning(UserWarning):
    """A graph was left as it was, because optimizing it failed."""


class KernelWarning(UserWarning):
    """A kernel of ours was dropped, because it failed to build or disagreed with PyTorch."""
