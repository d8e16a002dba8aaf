"""Memory and time of a language model's training step that returns only the loss."""

import argparse
import statistics

import torch
import transformers as hf

from bench.isolated import EAGER_FREE, in_fresh_process, usage
from bench.peers import ABLATIONS, PEERS, own_frame, use_threads
from bench.results import markdown
from bench.timing import interleave, speedup

CONTENDERS = PEERS | ABLATIONS


def set_up(args):
    use_threads(args.threads)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, use_cache=False)
    # Left to choose, transformers logs a warning, at which stock torch.compile breaks the graph.
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(model.config.vocab_size, (args.batch, args.length))
    return model.train(args.dropout), tokens


def stepper(name, model, tokens):
    """A step, already compiled. It leaves the gradients in the model."""

    def loss(tokens):
        return model(input_ids=tokens, labels=tokens).loss

    peer = CONTENDERS[name]
    if peer.backend != "eager":
        options = peer.options or None
        loss = torch.compile(own_frame(loss), backend=peer.backend, options=options, dynamic=False)

    def step():
        model.zero_grad()
        loss(tokens).backward()

    step()
    return step


def megabytes(name, args):
    """The peak of a step, above the weights and their gradients."""
    model, tokens = set_up(args)
    step = stepper(name, model, tokens)
    with usage() as used:
        step()
    return used["megabytes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--dropout", action="store_true", help="put the model in training mode")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="+", default=["no-loss", "eqsat"], choices=CONTENDERS)
    args = parser.parse_args()
    names = list(dict.fromkeys(["inductor", *args.peers]))
    peaks = {name: in_fresh_process(megabytes, name, args, env=EAGER_FREE) for name in names}
    model, tokens = set_up(args)
    samples = interleave({name: stepper(name, model, tokens) for name in names}, args.rounds)
    rows = [
        {
            "peer": name,
            "peak MB": round(peaks[name]),
            "share of Inductor's": f"{peaks[name] / peaks['inductor']:.2f}",
            "seconds": f"{statistics.median(samples[name]):.2f}",
            "speed over Inductor's": f"{speedup(samples[name], samples['inductor'])['median']:.2f}",
        }
        for name in names
    ]
    print(markdown(rows))


if __name__ == "__main__":
    main()
