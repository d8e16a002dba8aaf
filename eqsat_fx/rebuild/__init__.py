"""Step 4: the chosen terms become an FX graph."""
