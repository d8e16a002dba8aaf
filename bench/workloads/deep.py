"""Narrow models at full depth, with random weights. Compiling them takes far longer than a call."""

import torch
import transformers as hf

from bench.workloads.models import entry, text

CASES = {}
NARROW = {"vocab_size": 1000, "hidden_size": 256, "num_attention_heads": 4}
GROUPED = NARROW | {"intermediate_size": 688, "num_key_value_heads": 2, "use_cache": False}


@entry(CASES)
def deep_llama(layers=30):
    config = hf.LlamaConfig(**GROUPED, num_hidden_layers=layers)
    return hf.LlamaForCausalLM(config).eval(), text(1, 128, padded=False), layers


@entry(CASES)
def deep_bert(layers=12):
    config = hf.BertConfig(**NARROW, intermediate_size=1024, num_hidden_layers=layers)
    return hf.BertModel(config).eval(), text(2, 128), layers


@entry(CASES)
def deep_gpt2(layers=12):
    tokens = {"bos_token_id": 1, "eos_token_id": 1}
    config = hf.GPT2Config(**NARROW, **tokens, num_hidden_layers=layers, use_cache=False)
    return hf.GPT2LMHeadModel(config).eval(), text(1, 128, padded=False), layers


@entry(CASES)
def deep_gemma2(layers=26):
    """Its layers take two masks in turn."""
    config = hf.Gemma2Config(**GROUPED, head_dim=64, sliding_window=64, num_hidden_layers=layers)
    return hf.Gemma2ForCausalLM(config).eval(), text(1, 128, padded=False), layers


@entry(CASES)
def deep_vit(layers=12):
    config = hf.ViTConfig(**NARROW, intermediate_size=1024, num_hidden_layers=layers)
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    return hf.ViTForImageClassification(config).eval(), inputs, layers
