"""The egglog database: terms go in by bulk load, and matches come out."""

import csv
import os
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import egglog
from egglog import bindings

from eqsat_fx.rewrites.laws import language
from eqsat_fx.rewrites.laws.rule import Rule

_SPAN = bindings.RustSpan(__name__, 0, 0)
_DECLARING = threading.Lock()
_IDLE: dict[tuple[Rule, ...], bindings.EGraph] = {}
"""The main thread's last database, emptied. Declaring the rules anew takes about 0.1 s."""


class EgglogError(RuntimeError):
    """egglog panicked, or cannot run in this process."""


@lru_cache(maxsize=16)
def _program(rules: tuple[Rule, ...]) -> list[Any]:
    """The commands that declare the language and the rules."""
    texts = [*_language(tuple(dict.fromkeys(rule.facts for rule in rules if rule.facts)))]
    texts += (f"(ruleset {phase})" for phase in dict.fromkeys(rule.phase for rule in rules))
    for number, rule in enumerate(rules):
        texts += language.searching_rules(number, rule.patterns, rule.phase)
    # One at a time, since each node of a parsed command holds a copy of its whole source.
    commands = chain.from_iterable(map(bindings.EGraph().parse_program, texts))
    return [c for c in commands if not isinstance(c, bindings.RunSchedule)]


@lru_cache(maxsize=16)
def _language(derived: tuple[Callable[[], Iterable[Any]], ...]) -> list[str]:
    sets: dict[str, list[Any]] = defaultdict(list)
    sets["load"] += language.loading_rules()
    sets["retire"] += language.retiring_rules()
    sets["merge"] += language.merging_rules()
    sets["clear"] += language.clearing_rules()
    for facts in derived:
        sets["derive"] += facts()
    declarations = egglog.EGraph(save_egglog_string=True)
    declarations.register(language.tagged(egglog.i64(-1), egglog.String("")))
    for name, members in sets.items():
        declarations.run(egglog.ruleset(*members, name=name))
    text = declarations.as_egglog_string.replace(f"{__name__}.", "")
    return re.split(r"\n(?=\()", text)


class Matcher:
    """egglog ties a database to its thread, so `close` it on the thread that made it."""

    first_user: int | None = None

    def __init__(self, rules: Sequence[Rule]) -> None:
        with _DECLARING:
            Matcher.first_user = Matcher.first_user or os.getpid()
            if Matcher.first_user != os.getpid():
                raise EgglogError(
                    "egglog would hang: this process was forked from one that had already used it. "
                    'Start workers with the "spawn" method, or fork before the first compile'
                )
            program = _program(tuple(rules))
        self.phases = {rule.phase for rule in rules}
        self.derives = any(rule.facts for rule in rules)
        self.tags = {t for r in rules for p in r.patterns for node in p.walk() for t in node.tags}
        self.rows: dict[str, list[Sequence[int | str]]] = defaultdict(list)
        self.folder = tempfile.TemporaryDirectory(prefix="eqsat-fx-")
        self.rules = tuple(rules)
        self.is_reusable = threading.current_thread() is threading.main_thread()
        self.database: Any = _IDLE.pop(self.rules, None) if self.is_reusable else None
        if self.database is None:
            self.database = bindings.EGraph()
            self._run(*program)
        self._run(bindings.Push(1))

    def close(self) -> None:
        if self.database is not None and self.is_reusable:
            self._run(bindings.Pop(_SPAN, 1))
            _IDLE.clear()
            _IDLE[self.rules] = self.database
        self.database = None
        self.folder.cleanup()

    def add(self, term: int, operator: int, tags: Iterable[str], operands: Sequence[int]) -> None:
        self.rows["new_term"].append((term, operator, len(operands)))
        self.rows["new_operand"] += [(term, i, x) for i, x in enumerate(operands)]
        self.rows["tagged"] += [(term, tag) for tag in tags if tag in self.tags]

    def union(self, a: int, b: int) -> None:
        self.rows["new_union"].append((a, b))

    def retire(self, term: int) -> None:
        self.rows["new_retired"].append((term,))

    def search(self, phases: Iterable[str]) -> list[tuple[int, ...]]:
        """Loads what is new, and gives each match not seen before: a rule's number, then terms."""
        path = Path(self.folder.name, "rows")
        for table, rows in self.rows.items():
            with path.open("w", newline="") as file:
                csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)
            self._run(bindings.Input(_SPAN, table, str(path)))
        self.rows.clear()
        steps = ["load", "retire", *["(saturate derive)"] * self.derives, "merge"]
        self._schedule([*steps, *(phase for phase in phases if phase in self.phases)])
        # Unlike `freeze`, printing takes time in proportion to the matches and not to the e-graph.
        path.unlink(missing_ok=True)
        mode = bindings.CSVPrintFunctionMode()
        self._run(bindings.PrintFunction(_SPAN, "matched", None, str(path), mode))
        with path.open(newline="") as file:
            matches = [tuple(map(int, row[1:-1])) for row in csv.reader(file) if row]
        self._schedule(["clear"])
        return matches

    def _schedule(self, steps: Sequence[str]) -> None:
        self._run(*self.database.parse_program(f"(run-schedule {' '.join(steps)})"))

    def _run(self, *commands: Any) -> None:
        try:
            self.database.run_program(*commands)
        except BaseException as error:
            self.is_reusable = False
            if type(error).__name__ != "PanicException":
                raise
            raise EgglogError(f"egglog panicked: {error}") from None
