"""Step 3: terms are priced, and extraction picks one for each e-class."""
