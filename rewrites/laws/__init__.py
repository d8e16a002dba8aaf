"""How a rule is declared, matched, and held to the contract's accuracy."""
