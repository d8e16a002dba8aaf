"""The results file, and its tables.

A row is one peer on one case, in one mode, at one thread count. Its `time`, `compile` and `memory`
parts are measured apart, and a new measurement replaces only its own part.
"""

import json
import os
import platform
import re
import statistics
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import torch

from bench.measure import BASELINES
from bench.peers import RUNTIMES

KEY = ("group", "mode", "threads", "case", "peer")
PARTS = ("time", "compile", "memory")


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "torch": torch.__version__,
        "transformers": version("transformers"),
    }


def load(path):
    return json.loads(path.read_text()) if path.exists() else {"rows": []}


def merge(path, rows, **header):
    """Adds rows to the file, and returns all that it now holds."""
    saved = load(path)
    merged = {}
    for row in saved["rows"] + rows:
        merged.setdefault(tuple(row[k] for k in KEY), {}).update(row)
    saved |= header | {"rows": list(merged.values())}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")  # an interrupted run leaves the old file whole
    draft.write_text(json.dumps(saved, indent=1) + "\n")
    draft.replace(path)
    return saved


def problem(row):
    for part in (row[name] for name in PARTS if name in row):
        if "error" in part:
            return part["error"]
        if not part.get("matches", True):
            errors = part["output_error"], part["gradient_error"]
            return "differs from eager: output {:.0e}, gradients {:.0e}".format(*errors)
    return None


def ratio(row, baseline):
    """A row's speedup over a baseline, if both ran together and the row equals eager."""
    time = row.get("time", {})
    return time.get("over", {}).get(baseline) if time.get("matches") else None


def grouped(rows, *keys):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[k] for k in keys)].append(row)
    return groups


def cells(row, inductor):
    """The columns that a row has figures for; `inductor` is Inductor's row for the same work."""
    time, shown = row.get("time", {}), {"case": row["case"], "peer": row["peer"]}
    if "seconds" in time:
        shown["ms"] = f"{time['seconds'] * 1e3:.2f}"
        if over := time["over"].get("inductor"):
            shown["x inductor (quartiles)"] = "{median:.2f} ({low:.2f}-{high:.2f})".format(**over)
        if over := time["over"].get("reference"):
            shown["x reference"] = f"{over['median']:.2f}"
        if "floor_seconds" in time:
            shown["floor ms"] = f"{time['floor_seconds'] * 1e3:.2f}"
        if row["peer"] not in RUNTIMES:
            shown["fused fwd/bwd"] = f"{time['fused_forward']}/{time['fused_backward']}"
    for title, part, field in (
        ("cold s", "compile", "cold"),
        ("warm s", "compile", "warm"),
        ("first s", "compile", "first"),
        ("peak MB", "memory", "megabytes"),
    ):
        if (value := row.get(part, {}).get(field)) is not None:
            base = inductor.get(part, {}).get("cold" if field == "first" else field)
            share = f" ({value / base:.2f}x)" if base and row["peer"] != "inductor" else ""
            shown[title] = f"{value:.1f}{share}"
    if problem(row):
        shown["problem"] = problem(row).replace("|", "/")
    return shown


def markdown(lines):
    """A table of dicts, with a column for each key that any of them has."""
    fullest_first = sorted(lines, key=len, reverse=True)
    titles = list(dict.fromkeys(title for line in fullest_first for title in line))
    body = [[str(line.get(title, "")) for title in titles] for line in lines]
    widths = [max(map(len, column)) for column in zip(titles, *body)]
    table = [titles, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in table)


def detail(rows):
    lines = []
    for peers in grouped(rows, "case").values():
        inductor = next((row for row in peers if row["peer"] == "inductor"), {})
        lines += [cells(row, inductor) for row in peers]
    return markdown(lines)


def summary(rows):
    """Geometric means of one group's rows, each with its case count and its worst case."""
    lines = []
    for (peer,), own in grouped(rows, "peer").items():
        line = {"peer": peer}
        for baseline in BASELINES:
            found = {r["case"]: x["median"] for r in own if (x := ratio(r, baseline))}
            ours = peer.startswith(("eqsat", "no-"))
            if found and peer != baseline and (ours or baseline == "inductor"):
                worst = min(found, key=found.get)
                mean = statistics.geometric_mean(found.values())
                line[f"x {baseline} (cases; worst)"] = (
                    f"{mean:.2f} ({len(found)}; {worst} {found[worst]:.2f})"
                )
        if failed := [row["case"] for row in own if problem(row)]:
            line["failed"] = " ".join(failed)
        if len(line) > 1:
            lines.append(line)
    return markdown(lines) if lines else ""


def heading(group, mode, threads):
    return f"{group}, {mode}, {threads} thread{'s' * (threads > 1)}"


def document(rows, *tables):
    sections = []
    for key, members in grouped(rows, "group", "mode", "threads").items():
        if texts := [text for table in tables if (text := table(members))]:
            sections += [f"## {heading(*key)}", *texts]
    return "\n\n".join(sections) + "\n"
