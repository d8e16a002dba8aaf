"""Whatever fails inside the optimizer, the model runs, and the user gets one clear warning."""

import itertools
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import highspy
import pytest
import torch
from torch import fx

import eqsat_fx
from eqsat_fx import backend, engine, pipeline
from eqsat_fx.extract.graph import CostGraph, ENode
from eqsat_fx.extract.solve import extract
from eqsat_fx.options import Options
from eqsat_fx.rewrites.laws.losses import Loss
from eqsat_fx.rewrites.laws.rule import Example, Family
from eqsat_fx.rewrites.operators.pointwise import add
from eqsat_fx.rewrites.rules import RULES
from eqsat_fx.rewrites.terms.indexed import opened
from eqsat_fx.rewrites.terms.patterns import match, named
from eqsat_fx.rewrites.terms.translators import translates
from eqsat_fx.saturate import matcher
from tests.checking import NewReports, block, block_inputs
from tests.oracle import differences
from tests.rebuilt import Rebuilt

user_rule = Family("user", phase="normalise", loses=Loss.NONE)
EXAMPLE = Example(torch.sin, (3,))
TANGLED = CostGraph(
    [ENode(i, (), 1 + i % 5) for i in range(40)]
    + [
        ENode(40 + i, ((i * step + j) % 40,), 0)
        for i in range(60)
        for j, step in enumerate((1, 7, 11))
    ],
    range(40, 100),
)
"""A set cover."""


def warnings_of_a_training_step(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rebuilt = Rebuilt(strict=False, **options)
        assert not differences(lambda: (block, block_inputs()), rebuilt, grad=True)
    return [str(w.message) for w in caught if w.category is eqsat_fx.OptimizationWarning]


def test_egglog_panic(monkeypatch):
    def panic(self, steps):
        self._run(*self.database.parse_program("(extract (class_of 0) -1)"))

    monkeypatch.setattr(matcher.Matcher, "_schedule", panic)
    (message,) = warnings_of_a_training_step()
    assert "egglog panicked" in message and "strict=True" in message


def test_solver_failure(monkeypatch):
    monkeypatch.setattr(highspy.Highs, "run", lambda self: highspy.HighsStatus.kError)
    # Pruning settles a graph this small, so the solver is given a part that needs it.
    monkeypatch.setattr(engine, "choose", lambda *_, **__: extract(TANGLED, time_limit=60))
    (message,) = warnings_of_a_training_step()
    assert "HiGHS" in message


@user_rule.rule(match(term=named("sin")), law="none", example=EXAMPLE)
def crashing(term):
    raise KeyError("a bug in the rule")


def test_rule_that_raises():
    (message,) = warnings_of_a_training_step(rules=["all", crashing])
    assert "a bug in the rule" in message
    with pytest.raises(Exception, match="a bug in the rule"):
        Rebuilt(rules=[crashing])(block)(*block_inputs())


def test_cost_model_that_gives_nonsense():
    (message,) = warnings_of_a_training_step(cost=lambda operation: float("nan"))
    assert "cost model" in message


_numbers = itertools.count(1)


@user_rule.rule(match(term=named("sin", "add")), law="x = (x + n) - n", example=EXAMPLE)
def explosive(term):
    f = opened(term)
    for n in itertools.islice(_numbers, 4):
        yield term, add(add(f.on(f.operands), n), -n).arranged(f.result)


@pytest.mark.parametrize("budget", [{"node_limit": 2000}, {"time_limit": 0.5}], ids=str)
def test_explosive_rule_is_stopped_by_a_budget(budget):
    reports = NewReports()
    assert len(warnings_of_a_training_step(rules=[explosive], **budget)) <= 1
    assert {report.stopped_by for report in reports} == set(budget)
    assert all(report.enodes < budget.get("node_limit", 500_000) + 100 for report in reports)


CAPPED = """
import resource, torch
from tests import test_faults as faults
with open("/proc/self/statm") as sizes:
    data = int(sizes.read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (data + 2**30,) * 2)
faults.warnings_of_a_training_step(rules=[faults.explosive], node_limit=20_000)
graph = torch.fx.Graph()
x = graph.placeholder("x")
for _ in range(faults.pipeline.MAX_GRAPH_NODES):
    x = graph.call_function(torch.neg, (x,))
graph.output(x)
module = torch.fx.GraphModule({}, torch.fx.Graph())
module._graph = graph  # with no source generated for it
job = faults.pipeline.Job(module, "inference")
print(faults.pipeline.attempt(job, faults.Options())[1].declined)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_explosive_rule_and_huge_graph_fit_a_cap_on_memory_and_time():
    root = Path(__file__).parents[1]
    run = subprocess.run(
        [sys.executable, "-c", CAPPED], cwd=root, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    assert "the limit is 200,000" in run.stdout


def test_graph_past_the_limit_is_declined_before_any_work(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_GRAPH_NODES", 5)
    monkeypatch.setattr(pipeline, "run", lambda job, options: pytest.fail("the engine ran"))
    (message,) = warnings_of_a_training_step()
    assert "the limit is 5" in message


def test_chain_deeper_than_the_python_stack():
    graph = fx.Graph()
    x = graph.placeholder("x")
    for i in range(1100):
        target = (torch.ops.aten.tanh.default, torch.ops.aten.t.default)[i % 2]
        x = graph.call_function(target, (x,))
    graph.output(graph.call_function(torch.ops.aten.select.int, (x, 0, 1)))
    module, example = fx.GraphModule({}, graph), torch.randn(3, 4)
    result = eqsat_fx.optimize(module, [example], strict=True)
    torch.testing.assert_close(result.module(example), module(example))


def test_cache_key_follows_options_rules_and_source(monkeypatch):
    changes = [{}, {"skip": ["batch"]}, {"rules": ["noop"]}, {"numerics": "exact"}]
    changes += [{"cost": "measured"}, {"node_limit": 9}, {"time_limit": 9}, {"strict": True}]
    keys = [backend._identity(Options.of(change)) for change in changes]
    assert keys[0] == backend._identity(Options())
    monkeypatch.setattr(backend, "_source_digest", lambda: "another version")
    keys.append(backend._identity(Options()))
    assert len(set(keys) - {None}) == len(keys)


@pytest.mark.parametrize("options", [{"rules": [replace(RULES[0])]}, {"cost": lambda _: 1.0}])
def test_code_of_the_user_is_never_cached(options):
    assert backend._identity(Options.of(options)) is None


@user_rule.rule(match(term=named("sin")), law="none", example=EXAMPLE)
def unarranged(term):
    f = opened(term)
    return f.on(f.operands)


def test_a_contributors_slips_are_named():
    with pytest.raises(TypeError, match="unarranged must return a term"):
        eqsat_fx.optimize(torch.sin, [torch.randn(3)], rules=[unarranged], strict=True)
    with pytest.raises(TypeError, match="needs an overload of aten.flip"):
        translates(torch.ops.aten.flip)
