"""Rates that are the same on every machine."""

from dataclasses import replace

from eqsat_fx.rewrites.target.description import reference

FAST_ONEDNN = {"onednn": 2.1 * reference("cpu").rates.float32}
FAST_NATIVE = dict.fromkeys(["native", "native_thin"], 2.1 * reference("cpu").rates.float32)
SMALL_BLOCKS = {"CPU_ROWS": 5, "CPU_CLASSES": 4}
SMALL_BLOCKS |= dict.fromkeys(["LEAST_BLOCK", "LEAST_BLOCKS", "LEAST_LOGITS"], 0)
"""Under these, a loss of any size may run in blocks, and has several."""


def rates_with(**changes):
    """Stands in for the calibration."""

    def rates(target, device):
        usual = reference(device.type)
        vectors = usual.rates.vectors * usual.vector_bytes / target.vector_bytes
        return replace(usual.rates, **{"vectors": vectors} | changes)

    return rates
