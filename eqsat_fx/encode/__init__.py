"""Step 1: the FX graph becomes terms."""
