"""`eqsat-fx rules`."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from eqsat_fx.cli import sources
from eqsat_fx.cli.request import Request
from eqsat_fx.cli.terminal import console, print_json
from eqsat_fx.options import Options
from eqsat_fx.rewrites.laws.rule import Rule

_FIELDS = ("name", "family", "law", "exact", "keeps_gradients")


def chosen(names: list[str] | None, rules_from: list[str] | None) -> list[Rule]:
    return Options.of(sources.options(Request("", rules=names, rules_from=rules_from))).selected()


def show(rules: Sequence[Rule], *, as_json: bool, as_markdown: bool) -> None:
    if as_json:
        print_json({"rules": [{name: getattr(rule, name) for name in _FIELDS} for rule in rules]})
    elif as_markdown:
        from eqsat_fx.cli.catalogue import markdown

        print(markdown(), end="")
    else:
        table = Table(box=None, pad_edge=False)
        for heading in ("family", "rule", "exact"):
            table.add_column(heading, no_wrap=True)
        table.add_column("law")
        for rule in rules:
            table.add_row(Text(rule.family), Text(rule.name), "yes" * rule.exact, Text(rule.law))
        console().print(table)
