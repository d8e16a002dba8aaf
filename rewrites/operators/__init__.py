"""The operators of the term language. Each module holds one family's axes, cost and translation."""
