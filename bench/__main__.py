"""Compares eqsat with its peers. With no selection, runs a quick subset in inference.

    python -m bench --all
    python -m bench --groups unfused --modes inference training --peers eqsat reference
    python -m bench --cases feature_towers --modes training --peers eqsat --measure cold
    python -m bench --cases bert --peers eqsat no-attention --variant exact '{"numerics": "exact"}'

Stock Inductor runs beside every timed peer. `reference` is the rewritten fragment, or the model's
sdpa variant, under Inductor. Rows merge into the JSON file, and a Markdown table and a chart are
written beside it. Exits with 1 if an eqsat row fails or differs from eager.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

from bench import chart, results
from bench.catalogue import GROUP_OF, GROUPS, build
from bench.measure import measure_compile, measure_memory, measure_time, recording_failure
from bench.peers import ABLATIONS, PEERS, eqsat, use_threads
from bench.timing import matmul_flops_per_second

QUICK_CASES = ["grouped_query_decode", "edge_messages", "linear_attention", "bert", "llama_sdpa"]
QUICK_PEERS = ["eager", "eqsat", "reference", "onnxruntime"]
MODES = ["inference", "training"]
MEASURES = ["time", "cold", "warm", "first", "memory"]


def parse(argv):
    listing = "\n".join(f"  {group}: {' '.join(cases)}" for group, (cases, _) in GROUPS.items())
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=f"groups and their cases:\n{listing}\n\npeers: {' '.join(PEERS | ABLATIONS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--all", action="store_true", help="default to every case, mode and peer, 1 and 2 threads")
    add("--cases", nargs="+", default=[], choices=GROUP_OF, metavar="CASE")
    add("--groups", nargs="+", default=[], choices=GROUPS, metavar="GROUP")
    add("--modes", nargs="+", choices=MODES)
    add("--peers", nargs="+", choices=PEERS | ABLATIONS, metavar="PEER")
    add("--ablate", action="store_true", help="add eqsat with each rule family off in turn")
    add("--variant", nargs=2, action="append", default=[], metavar=("NAME", "JSON"),
        help="add eqsat with these options, as the peer eqsat-NAME")  # fmt: skip
    add("--threads", nargs="+", type=int)
    add("--rounds", type=int, default=9, help="interleaved rounds (default: 9)")
    add("--compiles", type=int, default=1, help="repeats of each compile time (default: 1)")
    add("--measure", nargs="+", default=["time"], choices=MEASURES,
        help="all but time take a process for each peer; warm and first include cold")  # fmt: skip
    add("--output", type=Path, default=Path("results/bench.json"), help="default: %(default)s")
    add("--report", action="store_true", help="measure nothing; redo the table and the chart")
    args = parser.parse_args(argv)
    if args.rounds < 2:
        parser.error("--rounds must be at least 2, for a spread")
    if args.compiles < 1:
        parser.error("--compiles must be at least 1")
    if args.report and not args.output.exists():
        parser.error(f"nothing to report: {args.output} does not exist")

    chosen = args.cases + [case for case, group in GROUP_OF.items() if group in args.groups]
    args.cases = list(dict.fromkeys(chosen or (GROUP_OF if args.all else QUICK_CASES)))
    args.modes = args.modes or (MODES if args.all else MODES[:1])
    args.threads = args.threads or ([1, 2] if args.all else [1])
    names = args.peers or (list(PEERS) if args.all else QUICK_PEERS)
    names = names + (["eqsat", *ABLATIONS] if args.ablate else [])
    args.peers = {name: (PEERS | ABLATIONS)[name] for name in names}
    for name, options in args.variant:
        try:
            args.peers[f"eqsat-{name}"] = eqsat(**json.loads(options))
        except (TypeError, ValueError):
            parser.error(f"--variant {name}: expected a JSON object, got {options!r}")
    return args


def measure(args, case, mode, threads, flops_per_second):
    """Returns a row for each peer that applies."""
    program, training = build(case), mode == "training"
    peers = {name: peer for name, peer in args.peers.items() if peer.applies(program, training)}
    parts = {}
    if "time" in args.measure:
        timed = {"inductor": PEERS["inductor"]} | peers
        parts["time"] = measure_time(program, timed, training, args.rounds, flops_per_second)
    if {"cold", "warm", "first"} & set(args.measure):
        parts["compile"] = measure_compile(
            case, peers, training, threads, args.measure, args.compiles
        )
    if "memory" in args.measure:
        parts["memory"] = measure_memory(case, peers, training, threads)
    key = {"group": GROUP_OF[case], "mode": mode, "threads": threads, "case": case}
    rows = {}
    for part, by_peer in parts.items():
        for peer, figures in by_peer.items():
            rows.setdefault(peer, key | {"peer": peer})[part] = figures
    return list(rows.values())


def run(args):
    """Measures, prints and saves a case at a time. Returns whether all of ours succeeded."""
    unbuilt, wrong = {}, []
    for threads in args.threads:
        use_threads(threads)
        rate = matmul_flops_per_second()
        print(f"matmul on {threads} thread(s): {rate / 1e9:.1f} GFLOP/s\n")
        for case, mode in itertools.product(args.cases, args.modes):
            with recording_failure(unbuilt, f"{case}, {mode}"):
                rows = measure(args, case, mode, threads, rate)
                results.merge(args.output, rows, machine=results.machine())
                print(results.document(rows, results.detail), flush=True)
                ours = [name for name, peer in args.peers.items() if peer.backend == "eqsat"]
                wrong += [row for row in rows if row["peer"] in ours and results.problem(row)]
    for name, failure in unbuilt.items():
        print(f"not measured: {name}: {failure['error']}", file=sys.stderr)
    return not unbuilt and not wrong


def main(argv=None):
    args = parse(argv)
    succeeded = args.report or run(args)
    if rows := results.load(args.output)["rows"]:
        table = results.document(rows, results.summary, results.detail)
        args.output.with_suffix(".md").write_text(table)
        chart.draw(rows, args.output.with_suffix(".png"))
        print(f"# Geometric means over {args.output}\n\n{results.document(rows, results.summary)}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
