"""Everything that needs a GPU, in one run with a deadline and one JSON file.

The checks run side by side. The timings then have the device to themselves. Each part is a process
that writes its rows as it goes, so a crash or the deadline loses only what was still to come.
`--device cpu` goes through the same steps at small sizes; its timings mean nothing.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parent.parent
CHECKS, TIMINGS = ("tests", "attention", "rows", "spellings", "traps"), ("kernels", "models")
NEEDED = ("egglog", "highspy", "diskcache", "platformdirs", "pytest")
GATED_TARGET = 1.1
PYTEST_RAN = 0, 1, 5
"""Its statuses when tests pass, when some fail, and when all are skipped or deselected."""


class Part:
    """One process of a section."""

    def __init__(self, section, name, arguments, folder):
        self.section, self.rows, self.log = section, folder / name, folder / f"{name}.log"
        output = "--junitxml" if section == "tests" else "--output"
        # Fresh tunings, so that none was timed beside another process.
        env = os.environ | {"EQSAT_FX_CACHE": str(folder / f"{name}.cache")}
        if section == "attention":
            env |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # deterministic algorithms ask for it
        if section in CHECKS:
            env |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with self.log.open("w") as log:
            command = [sys.executable, "-m", *arguments, output, str(self.rows)]
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0
            )

    def finish(self, deadline):
        """Its rows, and one more if it did not get to the end."""
        try:
            self.process.wait(max(deadline - time.monotonic(), 0))
            crashed = self.process.returncode not in (
                PYTEST_RAN if self.section == "tests" else (0,)
            )
            last = [{"error": self.log.read_text()[-2000:]}] * (crashed or not self.rows.exists())
        except subprocess.TimeoutExpired:
            self.stop()
            last = [{"unfinished": True}]
        if not self.rows.exists():
            return last
        if self.section == "tests":
            return junit_rows(self.rows) + last
        return [json.loads(line) for line in self.rows.read_text().splitlines()] + last

    def stop(self):
        """An interrupt first, on which pytest still writes its report."""
        for stop in (signal.SIGINT, signal.SIGKILL):
            if self.process.poll() is None:
                os.killpg(self.process.pid, stop)
                try:
                    self.process.wait(3)
                except subprocess.TimeoutExpired:
                    continue


def junit_rows(path):
    rows = []
    for case in ElementTree.parse(path).iter("testcase"):
        faults = [x.get("message") for x in case if x.tag in ("failure", "error")]
        if case.get("name") and case.find("skipped") is None:
            rows.append({"case": case.get("name"), "differences": faults})
    return rows


def commands(section, args):
    if section == "tests":
        files = sorted((ROOT / "tests/kernels").glob("test_*.py"))
        only = ["-k", " or ".join(args.cases)] if args.cases else []
        pytest = ["pytest", "-q", "-p", "no:cacheprovider", *only]
        return (
            [[*pytest, str(file)] for file in files] if not only else [[*pytest, *map(str, files)]]
        )
    shards = max(1, (args.jobs - 5) // 3) if section in CHECKS else 1
    common = ["bench.gpu_sections", section, "--device", args.device, "--cases", *args.cases]
    return [[*common, "--shard", str(i), str(shards)] for i in range(shards)]


def run(args, folder):
    start, results = time.monotonic(), {section: [] for section in args.sections}
    stages = [(CHECKS, 0.4), (("kernels",), 0.7), (("models",), 1.0)]
    for sections, share in stages:
        parts = [
            Part(section, f"{section}-{i}", command, folder)
            for section in sections
            if section in args.sections
            for i, command in enumerate(commands(section, args))
        ]
        try:
            for part in parts:
                results[part.section] += part.finish(start + share * args.seconds)
        finally:
            for part in parts:
                part.stop()
    return results


def is_wrong(row):
    return bool("error" in row or row.get("differences"))


def summary(results):
    found = {
        section: {
            "rows": sum("case" in row for row in rows),
            "wrong": sum(map(is_wrong, rows)),
            "finished": not any("unfinished" in row for row in rows),
        }
        for section, rows in results.items()
    }
    for section in found.keys() & {"attention", "spellings"}:
        found[section]["fused"] = sum(row.get("fused", 0) for row in results[section])
    timed = [row for section in TIMINGS for row in results.get(section, ()) if "over" in row]
    chosen = [kernel for row in timed for kernel in row["kernels"] if kernel["chosen"]]
    gated = {
        row["mode"]: row["over"]["inductor"]["median"]
        for row in timed
        if row["case"] == "gated_mlp"
    }
    return found | {
        "gated_mlp_over_inductor": gated | {"target": GATED_TARGET},
        "chosen_kernels": len(chosen),
        "chosen_but_slower_when_timed_again": sum(k["again_over_library"] < 1 for k in chosen),
    }


def machine(device):
    has_triton = importlib.util.find_spec("triton") is not None
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "torch": torch.__version__,
        "triton": importlib.import_module("triton").__version__ if has_triton else None,
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--sections", nargs="+", choices=CHECKS + TIMINGS, default=CHECKS + TIMINGS)
    add("--cases", nargs="+", default=[], metavar="WORD", help="only names with one of these")
    add("--seconds", type=float, default=540, help="the deadline for the whole run")
    add("--jobs", type=int, default=min(os.cpu_count(), 16), help="cores for the checks")
    add("--output", type=Path, default=ROOT / "results/gpu.json")
    args = parser.parse_args(argv)
    needed = NEEDED + ("triton",) * (args.device == "cuda")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device; --device cpu rehearses")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        results = run(args, Path(folder))
    report = {"machine": machine(args.device), "summary": summary(results), **results}
    args.output.write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report["summary"], indent=1), f"Wrote {args.output}", sep="\n")
    return int(any(is_wrong(row) for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
