"""The terms of attention, and the ways to call a fused kernel."""
