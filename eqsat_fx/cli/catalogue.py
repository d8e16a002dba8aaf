"""The catalogue of the built-in rules, read from their declarations."""

import sys
from collections import defaultdict

from eqsat_fx.rewrites.laws.rule import Rule
from eqsat_fx.rewrites.rules import RULES

_HEAD = """\
# Rules

<!-- Generated from the rules by `make docs/rules.md`. -->

The options `rules` and `skip` take the name of a family or of a rule. An **exact** rule only moves
data, so it also runs under `numerics="exact"`. A rule that keeps **gradients** may also run before
autograd. One that **loses** accuracy runs [a precision higher, or not at all](accuracy.md). A rule
offers a choice, and the cost model decides. To add one, see [Writing rules](writing-rules.md).
"""


def families() -> dict[str, list[Rule]]:
    found = defaultdict(list)
    for rule in RULES:
        found[rule.family].append(rule)
    return dict(found)


def markdown() -> str:
    lines = [_HEAD]
    for family, rules in families().items():
        summary = (sys.modules[rules[0].apply.__module__].__doc__ or "").split("\n\n")[0]
        lines += [f"## {family}", "", summary.strip(), ""]
        lines += ["| Rule | Law | Exact | Gradients | Loses |", "| --- " * 5 + "|"]
        for rule in rules:
            law = rule.law.replace("|", r"\|")
            exact, gradients = ("yes" if x else "no" for x in (rule.exact, rule.keeps_gradients))
            lines.append(f"| `{rule.name}` | `{law}` | {exact} | {gradients} | {rule.loses} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
