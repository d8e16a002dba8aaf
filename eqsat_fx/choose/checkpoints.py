"""Keeps the checkpoints of a graph apart, so that the backward recomputes one at a time."""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from eqsat_fx.rewrites.operators.blocked_loss import BlockedLoss
from eqsat_fx.rewrites.operators.slices import Concat
from eqsat_fx.rewrites.terms.term import Term
from eqsat_fx.saturate.egraph import EGraph

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def is_recomputed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTED


def checkpoint_of(node: fx.Node) -> int | None:
    return node.meta.get("ac_graph_id") if is_recomputed(node) else None


def recomputed_losses(egraph: EGraph) -> set[Term]:
    """The blocked loss forms its gradients in the forward, which a checkpoint would run twice."""
    found: set[Term] = set()
    for term, step, node in zip(egraph.terms, egraph.steps, egraph.origins, strict=True):
        is_derived = step is not None and not found.isdisjoint(step.matched)
        if isinstance(term.op, BlockedLoss) and (is_recomputed(node) or is_derived):
            found.add(term)
    return found


def joining_checkpoints(egraph: EGraph) -> set[Term]:
    """The new concats of values that different checkpoints compute again.

    To recompute such a batch, however small, the backward must run all those checkpoints, and
    it then holds their intermediates together.
    """
    found: set[Term] = set()
    within: dict[Term, set[object]] = {}
    for term, step, node in zip(egraph.terms, egraph.steps, egraph.origins, strict=True):
        if step is None:
            own = {node.meta.get("ac_graph_id")} if is_recomputed(node) else set()
        else:
            own = set().union(*(within[x] for x in term.operands))
            if len(own) > 1 and isinstance(term.op, Concat):
                found.add(term)
        within.setdefault(term.eclass, own)
    return found
