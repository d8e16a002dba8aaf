"""Embeds two passages with all-mpnet-base-v2, under eqsat and under stock Inductor.

MPNet adds a position bias and a padding mask to its scores, and `transformers` has no fused
attention for it. Needs `pip install ".[models]"`; the first run downloads the model.
"""

import argparse
import re
import statistics
import time

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-mpnet-base-v2"
PASSAGES = [
    """A compiler improves a program by rewriting it, one small step after another. Each step
    replaces a piece of the program with something that computes the same result at less cost.
    The trouble is that a rewrite destroys what it replaces. A step that looks good now may hide a
    much better one that would have applied later, and a step that looks useless may be the only
    way to reach it. Compiler writers call this the phase ordering problem, and they spend a great
    deal of effort arranging their passes by hand. Equality saturation takes another road. It
    keeps every version of the program at once, in a structure called an e-graph, which groups
    equal expressions into classes and shares their common parts. A rule never removes anything.
    It only records that two expressions are equal, so the order in which the rules run no longer
    matters. When no rule has anything left to add, or when the budget runs out, the compiler
    chooses the cheapest program that the structure contains. That choice is a hard problem in
    its own right, because work that is shared should be paid for only once, and because the
    chosen expressions must not depend on each other in a circle. A greedy method gives a quick
    answer, and an integer program gives the best one when there is time. Neural networks suit
    this approach well. Their graphs are large but regular, their operators obey simple laws of
    algebra, and the same layer can be written in dozens of ways. One author scales the queries,
    another scales the scores, and a third writes the whole product as a single summation. A
    fixed list of patterns recognises only the spellings that somebody thought of in advance. A
    few laws that compose can bring all of them to the same form, and from there to one fast
    kernel. The people who wrote the model never need to know that any of this took place.""",
    """A loaf of sourdough begins a week before it is baked, with flour and water left in a jar.
    Wild yeasts and bacteria settle in the paste, and daily feeding lets the strongest of them
    take over. Once the starter doubles within a few hours, it is ready to raise bread. The baker
    mixes it with more flour, water and salt, then folds the dough every half hour until it holds
    its shape. Time does most of the work. A cool night in a basket deepens the flavour and makes
    the surface easier to cut. In the morning the loaf goes into a very hot covered pot, where
    trapped steam keeps the crust soft long enough for the crumb to open. The lid comes off for
    the last twenty minutes, and the crust turns dark and begins to crackle. The hardest part is
    waiting for it to cool before the first slice.""",
]


def embed(model, tokens):
    mask = tokens["attention_mask"][..., None]
    return F.normalize((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))


def fused_layers(model, tokens):
    with torch.profiler.profile() as profile:
        embed(model, tokens)
    fused = r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention"
    return sum(bool(re.match(fused, event.name)) for event in profile.events())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(
        PASSAGES, padding="max_length", truncation=True, max_length=384, return_tensors="pt"
    )
    model = AutoModel.from_pretrained(MODEL).eval()
    compiled = {
        "inductor": torch.compile(model),
        "eqsat": torch.compile(model, backend="eqsat", options={"strict": True}),
    }

    expected = embed(model, tokens)
    print(f"{MODEL}, 2 x 384 tokens, {torch.get_num_threads()} thread(s)")
    print(f"similarity of the two passages: {expected[0] @ expected[1]:.3f}")
    for name, candidate in compiled.items():
        embeddings = embed(candidate, tokens)
        torch.testing.assert_close(embeddings, expected)
        print(
            f"{name}: {fused_layers(candidate, tokens)} of {model.config.num_hidden_layers} "
            f"attention layers fused, within {(embeddings - expected).abs().max():.0e} of eager"
        )

    times = {name: [] for name in compiled}
    for _ in range(rounds):
        for name, candidate in compiled.items():
            start = time.perf_counter()
            embed(candidate, tokens)
            times[name].append(time.perf_counter() - start)
    for name, samples in times.items():
        print(f"{name}: {statistics.median(samples) * 1e3:.0f} ms")
    speedup = statistics.median(a / b for a, b in zip(times["inductor"], times["eqsat"]))
    print(f"eqsat is {speedup:.2f}x as fast as Inductor (median of {rounds} interleaved rounds)")


if __name__ == "__main__":
    main()
