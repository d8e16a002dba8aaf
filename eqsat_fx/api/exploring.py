"""The pipeline one step at a time, with the e-graph open to questions."""

import difflib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import networkx as nx
from torch import fx

from eqsat_fx import internals
from eqsat_fx.api.explaining import prepared_call
from eqsat_fx.api.optimizing import Prepared, Program, Result
from eqsat_fx.choose.prices import Choice
from eqsat_fx.encode.original import Original
from eqsat_fx.engine import Engine
from eqsat_fx.fx.describing import operator_name
from eqsat_fx.fx.values import value_of
from eqsat_fx.options import Options
from eqsat_fx.report import drawing
from eqsat_fx.report.records import NEGLIGIBLE, Iteration, duration
from eqsat_fx.rewrites.conditions import Miss
from eqsat_fx.rewrites.terms.tensors import spelled_type, type_name
from eqsat_fx.rewrites.terms.term import Term

MAX_DRAWN = 60
"""A picture takes in no further e-class once it has this many e-nodes."""

Place = str | int | fx.Node
"""A node of the program, its name, or the number of an e-class."""


class Alternative(NamedTuple):
    """One e-node: a way to compute an e-class from others."""

    operator: str
    operands: tuple[int, ...]
    """E-classes."""
    cost: float | None
    """Predicted seconds, without the operands. None for an e-node that cannot be extracted."""
    node: str | None
    """The node of the program, if this is one as written."""
    rule: str | None
    """The rule that added it."""
    chosen: bool
    """By the last `extract`, if the e-graph has not grown since."""


def explore(
    model: Program, /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> "Explorer":
    """Encodes `model(*args, **kwargs)` and runs no rule yet. The arguments are as for `explain`."""
    return Explorer(*prepared_call(model, args, kwargs, options))


class Explorer:
    """One run of the engine. egglog ties it to the thread that made it."""

    def __init__(self, prepared: Prepared, options: Options) -> None:
        self._prepared = prepared
        with internals.autocast_as({}):
            self._engine = Engine(prepared.job, options)
        self._iterations = iter(self._engine.saturation)
        self._costs: dict[Term, float] | None = None
        self._choice: Choice | None = None
        with self._active("encode"):
            self._engine.encode()

    @property
    def graph(self) -> fx.Graph:
        """The program as encoded. The other methods take its nodes, or their names."""
        return self._engine.graph

    def step(self) -> Iteration | None:
        """Runs one iteration of the rules. None once it is saturated or a budget is spent."""
        with self._active("saturate"):
            iteration = next(self._iterations, None)
        if iteration:
            self._costs = self._choice = None
        return iteration

    def saturate(self) -> list[Iteration]:
        """Runs all remaining iterations."""
        return list(iter(self.step, None))

    def eclass(self, place: Place) -> int:
        return self._term(place).eclass.number

    def equal(self, a: Place, b: Place) -> bool:
        """True if both are known by now to hold the same elements in row-major order."""
        return self.eclass(a) == self.eclass(b)

    def alternatives(self, place: Place) -> list[Alternative]:
        """The e-nodes of an e-class, oldest first."""
        return [self._alternative(term) for term in self._members()[self._term(place).eclass]]

    def why_not(self, place: Place) -> dict[str, str]:
        """For each rule that matched at a node and declined, the condition that failed last.

        For a rule of your own that does not match, its nearest miss and the node of it.
        """
        egraph = self._engine.egraph
        node = egraph.origins[self._term(place).number]
        steps = (x for x in egraph.steps if x and egraph.origins[x.matched[0].number] is node)
        applied, reasons = {step.rule.name for step in steps}, {}
        for rule, refusal in self._engine.saturation.refusals.get(node, {}).items():
            if not isinstance(refusal, Miss):
                reasons[rule] = str(refusal)
            elif rule not in applied:
                assert isinstance(refusal.term, Term)
                reasons[rule] = f"at {egraph.origins[refusal.term.number].name}, {refusal}"
        return reasons

    def extract(self) -> float:
        """Chooses the cheapest program in the e-graph as it stands, and gives its seconds."""
        choice = self._extracted()
        return sum(choice.costs[term] for term in choice.chosen.values())

    def rebuild(self) -> Result:
        """What `optimize` would give for the e-graph as it stands."""
        choice = self._extracted()
        with self._active("rebuild"):
            graph = self._engine.rebuild(choice)
            report = self._engine.report(choice, graph)
        return Result(*self._prepared.finish(graph), report)

    def draw(self, place: Place, depth: int = 2) -> drawing.Picture:
        """An e-class, and those up to `depth` operands away. Chosen e-nodes are green."""
        members, picture = self._members(), drawing.canvas()
        distance = {self._term(place).eclass: 0}
        shown = list(distance)
        for eclass in shown:
            for x in (x for term in members[eclass] for x in term.operands if x not in distance):
                if distance[eclass] < depth and sum(len(members[c]) for c in shown) < MAX_DRAWN:
                    distance[x] = distance[eclass] + 1
                    shown.append(x)
        for eclass in shown:
            title = drawing.label(f"#{eclass.number} {self._type(eclass)}")
            box = picture.add_subgraph(
                name=f"cluster{eclass.number}", label=title, labeljust="l", style="dashed,rounded"
            )
            for term in members[eclass]:
                box.add_node(term.number, **_appearance(self._alternative(term)))
        for term in (term for eclass in shown for term in members[eclass]):
            for x in (x for x in dict.fromkeys(term.operands) if x in distance):
                clipped = {} if x is term.eclass else {"ltail": f"cluster{x.number}"}
                picture.add_edge(members[x][0].number, term.number, minlen=2, **clipped)
        return drawing.laid_out(picture)

    def to_networkx(self) -> nx.DiGraph:
        """Edges lead from `("eclass", n)` to its e-nodes, and from `("enode", n)` to operands."""
        graph = nx.DiGraph(root=("eclass", self.eclass(self.graph.output_node())))
        for eclass, terms in self._members().items():
            graph.add_node(("eclass", eclass.number), type=self._type(eclass))
            for term in terms:
                enode = ("enode", term.number)
                graph.add_node(enode, **self._alternative(term)._asdict())
                graph.add_edge(("eclass", eclass.number), enode)
                graph.add_edges_from((enode, ("eclass", x.number)) for x in term.operands)
        return graph

    def close(self) -> None:
        """Frees egglog's database. No further `step` is possible."""
        self._iterations = iter(())
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        members, done = self._members(), len(self._engine.saturation.iterations)
        enodes = sum(map(len, members.values()))
        return f"<e-graph of {enodes} e-nodes in {len(members)} e-classes, after {done} iterations>"

    @contextmanager
    def _active(self, step: str) -> Iterator[None]:
        """Only the time spent in steps counts against the limit."""
        engine = self._engine
        left = engine.options.time_limit - sum(engine.seconds.values())
        engine.deadline = engine.saturation.deadline = time.monotonic() + left
        with engine.active(step):
            yield

    def _extracted(self) -> Choice:
        if self._choice is None:
            with self._active("extract"):
                self._choice = self._engine.extract(self._engine.price())
        return self._choice

    def _term(self, place: Place) -> Term:
        terms = self._engine.egraph.terms
        if isinstance(place, int):
            if not 0 <= place < len(terms):
                raise ValueError(f"there is no e-class {place}")
            return terms[place]
        named = {node.name: term for node, term in self._engine.encoded.terms.items()}
        name = str(place)
        if name not in named:
            nearest = difflib.get_close_matches(name, named, n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else "`.graph` lists them."
            raise ValueError(f"the graph has no node {name!r}. {advice}")
        return named[name]

    def _members(self) -> dict[Term, list[Term]]:
        """Without the terms that a normal form has replaced."""
        egraph, members = self._engine.egraph, defaultdict(list)
        for term in egraph.terms:
            if term not in egraph.retired or isinstance(term.op, Original):
                members[term.eclass].append(term)
        return members

    def _alternative(self, term: Term) -> Alternative:
        if self._costs is None:
            with self._active("extract"):
                priced = self._engine.price()
            self._costs = {x: node.cost for x, node in zip(priced.terms, priced.graph.nodes)}
        node = term.op.node if isinstance(term.op, Original) else None
        step = self._engine.egraph.steps[term.number]
        return Alternative(
            operator_name(node) if node else term.op.name,
            tuple(x.number for x in term.operands),
            self._costs.get(term),
            node.name if node else None,
            step.rule.name if step else None,
            self._choice is not None and self._choice.chosen.get(term.eclass) is term,
        )

    @staticmethod
    def _type(eclass: Term) -> str:
        if isinstance(eclass.op, Original):
            return type_name(value_of(eclass.op.node))
        return spelled_type(eclass.dtype, [eclass.numel]) if eclass.dtype else ""


def _appearance(enode: Alternative) -> dict[str, str]:
    origin = f"%{enode.node}" if enode.node else f"by {enode.rule}" if enode.rule else ""
    cost = duration(enode.cost) if enode.cost and enode.cost >= NEGLIGIBLE else ""
    faint = {"style": "rounded,dotted", "fontcolor": "#59636e"} if enode.cost is None else {}
    colours = drawing.ADDED if enode.chosen else faint
    return {"label": drawing.label(enode.operator, origin, cost), **colours}
