"""Small `transformers` architectures with random weights, against eager, under `strict`.

python -m bench.architectures [NAME ...] [--training | --whole | --shared] [--shard I/N]

The rebuilt graph runs as it is, with no Inductor compile. With --whole, the model goes through the
whole backend at changing batch sizes and lengths, and a decoder runs `generate` with the dynamic
and the static cache. With --shared, six layers go through the whole backend as calls of one, in
inference and in training. Each result is appended to a file, which shards share, and a second run
goes on where the first stopped.
"""

import argparse
import json
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from torch.utils._pytree import tree_leaves

from bench.whole_backend import LEFT, cheap_compiles, described, verdict
from tests.checking import NewReports
from tests.rebuilt import FUSED, Rebuilt

TEXT = """
    albert bert bert-generation big_bird biogpt bloom camembert codegen cohere convbert ctrl
    data2vec-text deberta deberta-v2 distilbert electra ernie esm falcon gemma gemma2 gemma3_text
    glm gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite helium layoutlm llama megatron-bert mistral
    mobilebert modernbert mpnet mpt nemotron olmo olmo2 openai-gpt opt persimmon phi phi3 qwen2
    qwen3 rembert roberta roberta-prelayernorm roformer smollm3 splinter stablelm starcoder2 xglm
    xlm xlm-roberta xlm-roberta-xl
""".split()
TEXT_TO_TEXT = "bart blenderbot m2m_100 marian mbart mt5 pegasus t5 umt5".split()
VISION = "beit clip_vision_model deit dinov2 ijepa siglip_vision_model vit vit_msn".split()
NAMES = [*TEXT, *TEXT_TO_TEXT, *VISION]

BATCH, LENGTH = 2, 128
CALLS = (2, 11), (3, 21), (5, 7)
"""The batch and length of each call in --whole. They are symbolic from the first."""
SIZES = {
    64: "hidden_size d_model embedding_size true_hidden_size intra_bottleneck_size "
    "input_embedding_size output_embedding_size pooler_hidden_size",
    96: "intermediate_size d_ff dff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads",
    2: "num_key_value_heads",
    16: "head_dim d_kv",
    8: "rotary_dim patch_size",
    88: "image_size",
    300: "vocab_size",
}
"""Each size, and the names that configurations have for it."""
LAYERS = "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers"
SPECIAL = {
    "big_bird": {"attention_type": "original_full"},
    "bert-generation": {"is_decoder": True},
    "gpt_bigcode": {"num_key_value_heads": 1},
}
UNFINISHED = "it has not finished"


def small_config(name, layers=1, use_cache=False):
    default = hf.AutoConfig.for_model(name)
    stored, renamed = default.to_dict(), default.attribute_map
    named = (*SIZES.items(), (layers, LAYERS), (use_cache, "use_cache"))
    sizes = {renamed.get(key, key): size for size, keys in named for key in keys.split()}
    sizes |= {"attention_types": [[["global", "local"][:layers], max(layers // 2, 1)]]}
    sizes = {key: size for key, size in sizes.items() if key in stored}
    sizes |= {key: 1 for key in stored if key.endswith("_token_id")}
    return hf.AutoConfig.for_model(name, **sizes | SPECIAL.get(name, {}))


def small(name, layers=1):
    return hf.AutoModel.from_config(small_config(name, layers), attn_implementation="eager").eval()


def inputs_for(name, config, batch=BATCH, length=LENGTH):
    if name in VISION:
        return {"pixel_values": torch.randn(batch, 3, config.image_size, config.image_size)}
    tokens = torch.randint(5, 300, (batch, length))
    mask = torch.ones_like(tokens)
    mask[0, length * 3 // 4 :] = 0
    decoder = {"decoder_input_ids": tokens.flip(1)} if name in TEXT_TO_TEXT else {}
    return {"input_ids": tokens, "attention_mask": mask, **decoder}


def observed(run, model, inputs, training):
    with torch.set_grad_enabled(training):
        results = [x for x in tree_leaves(run(**inputs)) if isinstance(x, torch.Tensor)]
    if not training:
        return results
    rng = torch.Generator().manual_seed(1)
    seed = torch.randn(results[0].shape, generator=rng) / results[0].numel() ** 0.5
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [*results, *torch.autograd.grad(results[0], weights, seed, materialize_grads=True)]


def examine(name, training):
    """An attention layer is counted where eager takes a softmax over a whole sequence."""
    torch.manual_seed(0)
    model = small(name)
    inputs = inputs_for(name, model.config)
    with torch.profiler.profile(record_shapes=True) as profile:
        want = observed(model, model, inputs, training)
    softmaxes = [x.input_shapes[0] for x in profile.events() if x.name == "aten::_softmax"]
    layers = sum(shape[-1] >= LENGTH // 2 for shape in softmaxes)
    rebuilt = Rebuilt()
    try:
        got = observed(rebuilt(model), model, inputs, training)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=not training)
    except Exception as error:
        return {"equal": False, "error": f"{type(error).__name__}: {error}"[:400]}
    return {"equal": True, "attention": layers, "fused": min(rebuilt.operators[FUSED], layers)}


def examine_shared(name, use):
    torch.manual_seed(0)
    torch.compiler.reset()
    model, training = sharpened(small(name, layers=6)).requires_grad_(), use == "shared training"
    inputs, earlier = inputs_for(name, model.config, length=32), NewReports()
    want = observed(model, model, inputs, training)
    compiled = torch.compile(model, backend="eqsat", options={"strict": True, "share_layers": True})
    try:
        got = observed(compiled, model, inputs, training)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=not training)
    except Exception as error:
        return {"equal": False, "error": described(error)}
    last = [x for x in earlier if x.stage != "forward"]
    copies = [layer.copies for x in last for layer in x.shared]
    return {"equal": True, "copies": copies, "unshared": [x.unshared for x in last if x.unshared]}


def generates(name):
    config = hf.CONFIG_MAPPING[name]
    is_encoder = config in hf.MODEL_FOR_MASKED_LM_MAPPING
    return name in TEXT_TO_TEXT or (config in hf.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder)


def sharpened(model):
    """As initialised, attention is nearly uniform and biases are 0, which would hide faults."""
    for weight in model.requires_grad_(False).parameters():
        is_matrix = weight.dim() > 1
        weight.mul_(not is_matrix).add_(torch.randn_like(weight), alpha=0.1)
    return model.eval()


def generated(model, inputs, cache):
    """The logits of each step, and the keys and values that the last leaves in a dynamic cache.

    That cache has other strides after the second step, so a third would be one more compile.
    """
    mask = inputs["attention_mask"]
    result = model.generate(
        inputs["input_ids"],
        attention_mask=mask if model.config.is_encoder_decoder else mask.flip(1),
        max_new_tokens=2 if cache == "dynamic" else 4,
        eos_token_id=None,
        decoder_start_token_id=1 if model.config.is_encoder_decoder else None,
        do_sample=False,
        num_beams=1,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    layers = list(result.past_key_values or ()) if cache == "dynamic" else []
    return [x for x in tree_leaves([result.logits, layers]) if isinstance(x, torch.Tensor)]


def forward(model, inputs):
    return observed(model, model, inputs, training=False)


def examine_whole(name, use):
    """Two layers, since the last is narrowed to the last token and shares values with the first.

    Attention is the model's default with the dynamic cache, and is written out otherwise.
    """
    torch.manual_seed(0)
    if use == "forward":
        model, run = small(name, layers=2), forward
    else:
        auto = hf.AutoModelForSeq2SeqLM if name in TEXT_TO_TEXT else hf.AutoModelForCausalLM
        config, cache = small_config(name, layers=2, use_cache=True), use.split()[0]
        model = auto.from_config(config, attn_implementation="eager" if cache == "static" else None)
        run = partial(generated, cache=cache)
    calls = {size: partial(run, inputs=inputs_for(name, model.config, *size)) for size in CALLS}
    with cheap_compiles():
        return verdict(sharpened(model), calls)


def jobs_for(names, given):
    """Each job is the start of its row in the file of results."""
    if given.shared:
        uses = "shared inference", "shared training"
        return [{"name": name, "use": use} for name in names for use in uses]
    if not given.whole:
        return [{"name": name, "training": given.training} for name in names]
    # The first step of `generate` is a decoder's forward.
    uses = {True: ("dynamic cache", "static cache"), False: ("forward",)}
    return [{"name": name, "use": use} for name in names for use in uses[generates(name)]]


def latest(job, results):
    rows = map(json.loads, reversed(results.read_text().splitlines()))
    return next((row for row in rows if job.items() <= row.items()), {})


def append(row, results):
    with results.open("a") as file:
        print(json.dumps(row), file=file)


def summarise(rows, given):
    failed = {row["name"] for row in rows if row["equal"] is False}
    names = {row["name"] for row in rows}
    print(f"{len(names - failed)} of {len(names)} architectures equal eager")
    if given.shared:
        flat = [row for row in rows if not row.get("copies")]
        print(f"{len(rows) - len(flat)} of {len(rows)} uses share layers. These do not:")
        print(*flat, sep="\n")
    elif given.whole:
        total = Counter(row["equal"] for row in rows)
        print(f"{total[True]} uses equal eager, {total[False]} do not, eager fails {total[None]}:")
        print(*(row for row in rows if not row["equal"]), sep="\n")
        partial_uses = [row for row in rows if row.get(LEFT)]
        print(f"in {len(partial_uses)}, Dynamo leaves layers to eager:", *partial_uses, sep="\n")
    else:
        fused, layers = (sum(row.get(key, 0) for row in rows) for key in ("fused", "attention"))
        print(f"{fused} of their {layers} attention layers are fused")
    return bool(failed)


def shard(text):
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise argparse.ArgumentTypeError(f"{text} is not one of 1/{count} to {count}/{count}")
    return slice(index - 1, None, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run these again; by default, all that are left")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--training", action="store_true", help="compare gradients too")
    mode.add_argument("--whole", action="store_true", help="Inductor, symbolic sizes, `generate`")
    mode.add_argument("--shared", action="store_true", help="Inductor, six layers, gradients")
    parser.add_argument("--shard", type=shard, default="1/1", help="such as 1/2 and 2/2")
    parser.add_argument("--results", type=Path, default=Path("build/architectures.jsonl"))
    given = parser.parse_args()
    if unknown := set(given.names) - set(NAMES):
        parser.error(f"unknown architectures {sorted(unknown)}. Choose from {', '.join(NAMES)}")
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    given.results.parent.mkdir(parents=True, exist_ok=True)
    given.results.touch()
    jobs = jobs_for((given.names or NAMES)[given.shard], given)
    if not given.names:
        # A job that ended its process is tried again, after the others.
        past = [(job, latest(job, given.results)) for job in jobs]
        jobs = [job for job, row in past if not row]
        jobs += [job for job, row in past if row.get("error") == UNFINISHED]
    examiner = examine_shared if given.shared else examine_whole if given.whole else examine
    for job in jobs:
        append(job | {"equal": False, "error": UNFINISHED}, given.results)
        row = job | examiner(**job)
        append(row, given.results)
        print(row, flush=True)
    rows = [latest(job, given.results) for job in jobs_for(NAMES, given)]
    return summarise(list(filter(None, rows)), given)


if __name__ == "__main__":
    sys.exit(main())
