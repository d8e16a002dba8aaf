"""The outputs whose padded rows keep the layers above them from being packed."""

from eqsat_fx.choose.prices import Choice
from eqsat_fx.encode.encoder import Encoded
from eqsat_fx.encode.returned import is_marker
from eqsat_fx.fx.describing import module_path, source_line
from eqsat_fx.fx.values import value_of
from eqsat_fx.report.records import Blocked, Output
from eqsat_fx.rewrites.liveness.analysis import Demands, Liveness
from eqsat_fx.rewrites.liveness.masks import Mask, Role
from eqsat_fx.rewrites.terms.tensors import type_name
from eqsat_fx.rewrites.terms.term import Term

LEAST_SHARE = 0.02
"""Of the graph's time. A smaller gain is not worth a word."""
_FEW = 0.1
"""A slice that keeps no more, as a pooler's first token does, is taken to keep few rows."""


def blocked(encoded: Encoded, choice: Choice) -> Blocked | None:
    liveness = Liveness.current()
    outputs = encoded.graph.output_node().all_input_nodes
    if not liveness.has_masks or any(map(is_marker, outputs)):
        return None
    values = {x: encoded.terms[x].eclass for x in outputs if x in encoded.effects.escaping}
    padded = {node: x for node, x in values.items() if x in liveness.unpadded}
    if not padded:
        return None
    freed = liveness.supposing({(liveness.root, x): liveness.unpadded[x] for x in padded.values()})
    gained = _skipping(freed) - _skipping(liveness.demands)
    saving = liveness.masks.dead * sum(
        choice.costs[x] for x in choice.written.values() if x.eclass in gained
    )
    if saving <= LEAST_SHARE * sum(choice.costs[x] for x in choice.written.values()):
        return None
    named = [
        Output(node.name, type_name(value_of(node)), source_line(node), module_path(node))
        for node, x in padded.items()
        if x in freed.paying
    ]
    return Blocked(tuple(named), saving) if named else None


def _skipping(demands: Demands) -> set[Term]:
    """A slice that is read whole, as the queries of a merged projection are, keeps every row."""
    masks = ((x, [mask for mask, _ in demands.asked[x]]) for x in demands.paying)
    return {x for x, found in masks if not any(map(_is_wide_slice, found))}


def _is_wide_slice(mask: Mask) -> bool:
    return mask.role is Role.SELECTION and mask.share > _FEW
