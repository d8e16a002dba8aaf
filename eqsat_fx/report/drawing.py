"""Pictures of graphs and e-graphs, laid out by Graphviz."""

import html
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pygraphviz

from eqsat_fx.report.records import Line

REMOVED = {"fillcolor": "#ffe3e0", "color": "#c9372c"}
ADDED = {"fillcolor": "#d9f7e2", "color": "#1f845a"}
PLAIN = {"fillcolor": "#f6f8fa", "color": "#9aa4b0"}
_FONT = {"fontname": "Courier,monospace", "fontsize": 10}


@dataclass(frozen=True, repr=False)
class Picture:
    """Shows itself in Jupyter."""

    svg: str

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


def canvas() -> pygraphviz.AGraph:
    graph = pygraphviz.AGraph(directed=True, strict=False)
    graph.graph_attr.update(ranksep=0.22, nodesep=0.18, bgcolor="white", compound="true", **_FONT)
    graph.node_attr.update(shape="box", style="rounded,filled", height=0.1, margin="0.09,0.04")
    graph.node_attr.update(**_FONT, **PLAIN)
    graph.edge_attr.update(color="#7d8794", arrowsize=0.55)
    return graph


def label(*rows: str) -> str:
    """Text that Graphviz takes literally, and not as markup or an escape sequence."""
    escaped = (html.escape(row.replace("\\", "\\\\")) for row in rows if row)
    return "\\n".join(escaped)


def laid_out(graph: pygraphviz.AGraph) -> Picture:
    svg = graph.draw(format="svg", prog="dot").decode()
    return Picture(svg[svg.index("<svg") :])


def dataflow(lines: Iterable[Line], marked: Collection[str], colours: dict[str, str]) -> Picture:
    """The nodes `lines`, and the edges among them."""
    graph, numbers = canvas(), dict[str, int]()
    for line in lines:
        number = numbers[line.name] = len(numbers)
        is_marked = line.name in marked
        is_named = line.operator in ("input", "get_attr")
        text = label(_shortened(line.name if is_named else line.operator), line.type)
        graph.add_node(number, label=text, **(colours if is_marked else {}))
        graph.add_edges_from((numbers[x], number) for x in line.inputs if x in numbers)
    return laid_out(graph)


def excerpt(lines: Sequence[Line], names: Collection[str]) -> list[Line]:
    """The nodes `names`, and their inputs as if those came from outside."""
    read = {x for line in lines if line.name in names for x in line.inputs}
    return [
        line if line.name in names else line._replace(operator="input", inputs=())
        for line in lines
        if line.name in names or line.name in read
    ]


def _shortened(name: str, width: int = 44) -> str:
    return name if len(name) <= width else f"{name[:8]}…{name[9 - width :]}"
