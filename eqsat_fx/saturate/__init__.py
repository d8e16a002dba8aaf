"""Step 2: the rules add equal terms, until none has anything to add."""
