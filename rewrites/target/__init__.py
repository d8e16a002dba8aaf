"""All that rules and costs know of the machine."""

from eqsat_fx.rewrites.target.description import Rates, Target

__all__ = ["Rates", "Target"]
