"""What import-linter cannot see of the source tree."""

import ast
import re
from pathlib import Path

import eqsat_fx

ROOT = Path(__file__).parents[1]
SOURCES = [x for name in ("eqsat_fx", "rewrites", "extract") for x in (ROOT / name).rglob("*.py")]
PRIVATE = re.compile(r"torch(?!\.ops\b)(\.\w+)*\._(?!_)")


def names_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_private_torch_names_stand_in_one_package():
    homes = {path.parent.name for path in SOURCES if any(map(PRIVATE.match, names_in(path)))}
    assert homes == {"internals"}


def test_no_module_hides_a_public_name():
    modules = {path.stem for path in (ROOT / "eqsat_fx").iterdir()}
    assert modules.isdisjoint(eqsat_fx.__all__)
