"""Which rows of a value count: the masks that say so, and how far up the program they reach."""
