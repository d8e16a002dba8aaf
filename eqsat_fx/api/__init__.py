"""`optimize`, `explain` and `explore`: the optimizer on a model, with no compile after it."""
