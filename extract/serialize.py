"""Read, write and solve e-graphs in the JSON format of egraph-serialize and extraction-gym."""

import json
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from eqsat_fx.extract.graph import CostGraph, ENode, NoAcyclicChoiceError
from eqsat_fx.extract.solve import extract


@dataclass(frozen=True)
class NamedGraph:
    """A graph from a file, with the file's id for each e-class and each node."""

    graph: CostGraph
    class_ids: list[str]
    node_ids: list[str]


class Extraction(TypedDict):
    cost: float
    choices: dict[str, str]


def extract_file(path: str | os.PathLike[str], time_limit: float) -> Extraction:
    """The cheapest choice found in `time_limit` seconds, by the file's own ids."""
    named = read(path)
    try:
        selection = extract(named.graph, time_limit=time_limit, effort=math.inf)
    except NoAcyclicChoiceError as error:
        raise NoAcyclicChoiceError(named.class_ids[int(error.root)]) from None
    choices = {named.class_ids[c]: named.node_ids[n] for c, n in selection.choices.items()}
    return {"cost": selection.cost, "choices": choices}


def read(path: str | os.PathLike[str]) -> NamedGraph:
    """Load a file. If it is malformed, a `ValueError` names the file and the fault."""
    try:
        return _parse(json.loads(Path(path).read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def write(graph: CostGraph, path: str | os.PathLike[str]) -> None:
    """Save a graph, with its e-class numbers and node indices as the ids.

    The format names a child by one of its nodes. An e-class that has no node therefore gets one
    that is its own child, which no extractor can choose.
    """
    nodes = list(graph.nodes)
    mentioned = {*graph.roots, *(child for node in nodes for child in node.children)}
    empty = mentioned.difference(node.eclass for node in nodes)
    nodes += [ENode(eclass, (eclass,), 0.0, "empty") for eclass in sorted(empty)]
    member = {node.eclass: str(index) for index, node in enumerate(nodes)}
    entries = {
        str(index): {
            "op": node.label,
            "children": [member[child] for child in node.children],
            "eclass": str(node.eclass),
            "cost": node.cost,
        }
        for index, node in enumerate(nodes)
    }
    document = {"nodes": entries, "root_eclasses": [str(root) for root in graph.roots]}
    Path(path).write_text(json.dumps(document, allow_nan=False) + "\n", encoding="utf-8")


def _parse(document: object) -> NamedGraph:
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), dict):
        raise ValueError('expected an object whose "nodes" maps node ids to nodes')
    entries = document["nodes"]
    number: dict[str, int] = {}
    class_of = {}
    for name, entry in entries.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("eclass"), str):
            raise ValueError(f'node {name!r} must be an object with a string "eclass"')
        class_of[name] = number.setdefault(entry["eclass"], len(number))
    nodes = [_parse_node(name, entry, class_of) for name, entry in entries.items()]
    if sum(node.cost for node in nodes) == math.inf:
        raise ValueError("the costs are too large to add up in double precision")
    roots = document.get("root_eclasses")
    if not isinstance(roots, list) or not roots:
        raise ValueError('"root_eclasses" must list at least one e-class id')
    for root in roots:
        if not isinstance(root, str) or root not in number:
            raise ValueError(f"root {root!r} is not the e-class of any node")
    return NamedGraph(CostGraph(nodes, [number[r] for r in roots]), list(number), list(entries))


def _parse_node(name: str, entry: dict[str, Any], class_of: dict[str, int]) -> ENode:
    children, cost = entry.get("children", []), entry.get("cost", 1.0)
    if not isinstance(children, list):
        raise ValueError(f'"children" of node {name!r} must be a list of node ids')
    for child in children:
        if not isinstance(child, str) or child not in class_of:
            raise ValueError(f"child {child!r} of node {name!r} is not the id of a node")
    if type(cost) not in (int, float) or not 0 <= cost <= sys.float_info.max:
        raise ValueError(f"node {name!r} costs {cost!r}; a cost must be finite and at least 0")
    label = str(entry.get("op", ""))
    return ENode(class_of[name], tuple(class_of[child] for child in children), float(cost), label)
