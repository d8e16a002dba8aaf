"""Rates that are the same on every machine."""

from dataclasses import replace

from eqsat_fx.rewrites.target.description import reference

FAST_ONEDNN = {"onednn": 2.1 * reference("cpu").rates.float32}


def rates_with(**changes):
    """Stands in for the calibration."""

    def rates(target, device):
        usual = reference(device.type)
        vectors = usual.rates.vectors * usual.vector_bytes / target.vector_bytes
        return replace(usual.rates, **{"vectors": vectors} | changes)

    return rates
