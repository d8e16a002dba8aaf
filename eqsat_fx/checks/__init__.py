"""Runs both sides of each chosen rewrite on random operands. See docs/checks.md."""
