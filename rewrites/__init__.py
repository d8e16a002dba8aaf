"""The term language, its facts, and the rules. docs/architecture.md is the tour."""
