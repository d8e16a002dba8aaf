"""What changed between a program and its result, by which rules, and what did not."""
