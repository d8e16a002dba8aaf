"""What rules work out about terms: demand, bounds, bands, offsets and likeness."""
