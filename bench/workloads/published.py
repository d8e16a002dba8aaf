"""Published checkpoints at full depth, downloaded by name. Entries are like those of `models`."""

import transformers as hf

from bench.workloads.models import text


def load(name, kind=hf.AutoModel, **config):
    return kind.from_pretrained(name, **config).eval()


def all_mpnet_base_v2():
    return load("sentence-transformers/all-mpnet-base-v2"), text(2, 384), 12


def bert_base(attention="eager"):
    return load("google-bert/bert-base-uncased", attn_implementation=attention), text(2, 384), 12


def gpt2_small(attention="eager"):
    model = load("openai-community/gpt2", attn_implementation=attention, use_cache=False)
    return model, text(1, 512, padded=False), 12


def gpt2_small_sdpa():
    return gpt2_small("sdpa")


def ms_marco_minilm():
    model = load("cross-encoder/ms-marco-MiniLM-L6-v2", hf.AutoModelForSequenceClassification)
    return model, text(4, 256), 6


def default_smollm2():
    """A Llama, in bfloat16."""
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM)
    return model, text(1, 128, padded=False), 30


def default_bert():
    return load("google-bert/bert-base-uncased"), text(2, 128), 12


def default_gpt2():
    return load("openai-community/gpt2", hf.AutoModelForCausalLM), text(1, 128, padded=False), 12


UNFUSED = {make.__name__: make for make in (all_mpnet_base_v2, bert_base, gpt2_small)}
TUNED = {make.__name__: make for make in (gpt2_small_sdpa, ms_marco_minilm)}
DEEP = {make.__name__: make for make in (default_smollm2, default_bert, default_gpt2)}
