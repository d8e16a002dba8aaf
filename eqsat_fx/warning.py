"""The package's warning. It imports nothing, so that it can also tell of an import that failed."""


class OptimizationWarning(UserWarning):
    """A graph was left as it was, because optimizing it failed."""
