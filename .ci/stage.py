"""Lays the three source folders out as they are installed, in build/staged.

Static tools find a module by its path, so they need that. mypy loads this file as a plugin.
"""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]


def stage():
    package = ROOT / "build" / "staged" / "eqsat_fx"
    shutil.rmtree(package, ignore_errors=True)
    for source, target in (("eqsat_fx", ""), ("rewrites", "rewrites"), ("extract", "extract")):
        shutil.copytree(ROOT / source, package / target, ignore=shutil.ignore_patterns("*.pyc"))


def plugin(version):
    from mypy.plugin import Plugin

    stage()
    return Plugin


if __name__ == "__main__":
    stage()
