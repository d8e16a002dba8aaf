"""The term language: terms, their facts, and the axes through which they are read."""
