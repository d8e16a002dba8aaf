"""Lays the three source folders out as they are installed, in build/staged.

Static tools find a module by its path, so they need that. mypy loads this file as a plugin.
"""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]
STAGED = ROOT / "build" / "staged"


def stage():
    package = STAGED / "eqsat_fx"
    shutil.rmtree(package, ignore_errors=True)
    for source, target in (("eqsat_fx", ""), ("rewrites", "rewrites"), ("extract", "extract")):
        shutil.copytree(ROOT / source, package / target, ignore=shutil.ignore_patterns("*.pyc"))


def plugin(version):
    from mypy.plugin import Plugin

    class EveryModule(Plugin):
        """Rules and operators are found at run time, so no import leads mypy to them."""

        def get_additional_deps(self, file):
            paths = STAGED.rglob("[!_]*.py") if file.fullname == "eqsat_fx.__main__" else ()
            return [(10, ".".join(x.relative_to(STAGED).with_suffix("").parts), -1) for x in paths]

        def report_config_data(self, ctx):
            """Or its cache would remember a module that has been deleted."""
            paths = STAGED.rglob("*.py") if ctx.id == "eqsat_fx.__main__" else ()
            return sorted(str(x.relative_to(STAGED)) for x in paths)

    stage()
    return EveryModule


if __name__ == "__main__":
    stage()
