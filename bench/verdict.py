"""Sets each gain that `explain` predicts for published checkpoints beside the measured one.

python -m bench.verdict [--cases ...]
"""

import argparse
import ast
import sys
from functools import partial

import torch
import transformers as hf

import eqsat_fx
from bench.catalogue import Program
from bench.peers import PEERS, eqsat, use_threads
from bench.results import markdown
from bench.step import Step
from bench.timing import interleave, speedup
from bench.workloads.in_use import SERVED, TRAINED, Call, tokens

MOST_ERROR = 0.15


def padded_distilbert():
    """It returns its padded rows."""
    model = hf.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    mask = (torch.arange(128) < torch.tensor([[128], [24], [70], [41]])).long()
    call = Call(model, lambda m, ids, mask: m(ids, attention_mask=mask).last_hidden_state)
    return call.eval(), (tokens(4, 128), mask)


CASES = SERVED | {"padded_distilbert": padded_distilbert} | TRAINED


def measured(case, rounds):
    torch.compiler.reset()
    torch.manual_seed(0)
    program = Program(*CASES[case]())
    verdict = eqsat_fx.explain(program.fn, *program.args, options={"strict": True}).verdict
    peers = {"inductor": PEERS["inductor"], "eqsat": eqsat()}
    claims = {"eqsat": (verdict.speedup, "inductor")}
    for unlock in (x for x in verdict.unlocks if x.change.startswith("options=")):
        peers[unlock.name] = eqsat(**ast.literal_eval(unlock.change.removeprefix("options=")))
        claims[unlock.name] = unlock.gain, "eqsat"
    step, calls = Step(program.fn, program.args, case in TRAINED), {}
    for name, peer in peers.items():
        with peer.compiling():
            calls[name] = partial(step, peer.prepare(program))
            calls[name]()
    with torch.compiler.set_stance("fail_on_recompile"):
        samples = interleave(calls, rounds)
    for name, (predicted, baseline) in claims.items():
        gain = speedup(samples[name], samples[baseline])["median"]
        row = {"case": case, "gain": f"{name} over {baseline}", "predicted": predicted}
        yield row | {"measured": gain, "error": predicted / gain - 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=[*CASES], choices=CASES)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    use_threads(1)
    rows, worst = [], 0
    for row in (row for case in args.cases for row in measured(case, args.rounds)):
        worst = max(worst, abs(row["error"]))
        rows.append({k: f"{x:.2f}" if type(x) is float else x for k, x in row.items()})
        print(*rows[-1].values(), flush=True)
    print(f"\n{markdown(rows)}")
    return worst > MOST_ERROR


if __name__ == "__main__":
    sys.exit(main())
