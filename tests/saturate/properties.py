"""What a true fixpoint implies, as shares of the predicted cost."""

import random
from dataclasses import replace
from unittest import mock

from torch import fx

from eqsat_fx import pipeline
from eqsat_fx.options import Options
from eqsat_fx.rewrites import rules
from eqsat_fx.saturate import saturation

MOST = 0.02
NEGLIGIBLE = 1e-6
"""Seconds. Views cost a nanosecond each, so that the shorter of two programs wins."""


def run(job, **options):
    return pipeline.run(job, Options(strict=True, check=False, **options))


def share(a, b):
    return max(abs(a - b) - NEGLIGIBLE, 0) / max(a, b, NEGLIGIBLE)


def found_again(job, graph, **options):
    """What optimizing our own result gains.

    Both results are priced as inputs. A copy that we emit on purpose reads as a no-op there, and
    is emitted again, so a report's own before and after would show a gain for the same graph.
    """
    costs = []
    for _ in range(2):
        job = replace(job, module=fx.GraphModule(job.module, graph))
        graph, report = run(job, **options)
        costs.append(report)
        if share(report.before.seconds, report.after.seconds) < MOST / 10:
            break
    first, second = costs[0].before.seconds, costs[-1].before.seconds
    return share(first, min(first, second)), costs[0]


def moved_by_shuffling(job, report, seed, **options):
    """With the phases, and the families within each, in another order."""
    rng, first = random.Random(seed), rules.NORMAL_FORMS
    phases = rng.sample(rules.SCHEDULE[len(first) :], len(rules.SCHEDULE) - len(first))
    places = {rule.family: rng.random() for rule in rules.RULES}
    with (
        mock.patch.object(saturation, "SCHEDULE", (*first, *phases)),
        mock.patch.object(rules, "RULES", sorted(rules.RULES, key=lambda x: places[x.family])),
    ):
        _, shuffled = run(job, **options)
    return share(report.after.seconds, shuffled.after.seconds), shuffled
