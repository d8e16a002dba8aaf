"""Small `transformers` architectures with random weights, against eager, under `strict`.

python -m bench.architectures [NAME ...] [--training] [--results FILE]

The rebuilt graph runs as it is, with no Inductor compile. Each result is appended to a file, and a
second run goes on where the first stopped.
"""

import argparse
import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers as hf
from torch.utils._pytree import tree_leaves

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
SIZES = {
    64: "hidden_size d_model embedding_size true_hidden_size intra_bottleneck_size "
    "input_embedding_size output_embedding_size pooler_hidden_size",
    96: "intermediate_size d_ff dff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner",
    1: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads",
    2: "num_key_value_heads",
    16: "head_dim d_kv",
    8: "rotary_dim patch_size",
    88: "image_size",
    300: "vocab_size",
}
"""Each size, and the names that configurations have for it."""
SPECIAL = {
    "big_bird": {"attention_type": "original_full"},
    "gpt_neo": {"attention_types": [[["global"], 1]]},
    "gpt_bigcode": {"num_key_value_heads": 1},
}


def small(name):
    default = hf.AutoConfig.for_model(name)
    stored, renamed = default.to_dict(), default.attribute_map
    sizes = {renamed.get(key, key): size for size, keys in SIZES.items() for key in keys.split()}
    sizes = {key: size for key, size in sizes.items() if key in stored}
    sizes |= {key: 1 for key in stored if key.endswith("_token_id")}
    sizes |= {"use_cache": False} if "use_cache" in stored else {}
    config = hf.AutoConfig.for_model(name, **sizes | SPECIAL.get(name, {}))
    return hf.AutoModel.from_config(config, attn_implementation="eager").eval()


def inputs_for(name, config):
    if name in VISION:
        return {"pixel_values": torch.randn(BATCH, 3, config.image_size, config.image_size)}
    tokens = torch.randint(5, 300, (BATCH, LENGTH))
    mask = torch.ones_like(tokens)
    mask[0, LENGTH * 3 // 4 :] = 0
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run these again; by default, all that are left")
    parser.add_argument("--training", action="store_true", help="compare gradients too")
    parser.add_argument("--results", type=Path, default=Path("build/architectures.jsonl"))
    given = parser.parse_args()
    if unknown := set(given.names) - set(NAMES):
        parser.error(f"unknown architectures {sorted(unknown)}. Choose from {', '.join(NAMES)}")
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    given.results.parent.mkdir(parents=True, exist_ok=True)
    given.results.touch()
    rows = map(json.loads, given.results.read_text().splitlines())
    done = {row["name"]: row for row in rows if row["training"] == given.training}
    for name in given.names or [name for name in NAMES if name not in done]:
        done[name] = {"name": name, "training": given.training, **examine(name, given.training)}
        with given.results.open("a") as file:
            print(json.dumps(done[name]), file=file)
        print(done[name], flush=True)
    total = Counter()
    for row in done.values():
        total.update({key: row.get(key, 0) for key in ("equal", "attention", "fused")})
    print(f"{total['equal']} of {len(done)} architectures equal eager")
    print(f"{total['fused']} of their {total['attention']} attention layers are fused")
    return total["equal"] < len(done)


if __name__ == "__main__":
    sys.exit(main())
