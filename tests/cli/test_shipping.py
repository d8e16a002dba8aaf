"""What `optimize` writes is run where it is going to be used: in a process with torch alone."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from torch.export import Dim, export

from bench.workloads.applications import Recommender
from tests.api.models import calls, tagger_inputs
from tests.cli import factories

CONSUMER = """
import sys
from pathlib import Path

sys.modules["eqsat_fx"] = sys.modules["transformers"] = None  # so that importing them fails
import torch

torch.set_num_threads(1)
for path in sorted(Path().glob("*.cases")):
    program = torch.export.load(path.with_suffix(".pt2"))
    modules = [program.module()]
    if path.stem == "recommender":
        package = torch._inductor.aoti_compile_and_package(
            program,
            package_path="package.pt2",
            inductor_configs={"aot_inductor.compile_wrapper_opt_level": "O0"},
        )
        modules.append(torch._inductor.aoti_load_package(package))
    for args, kwargs, expected in torch.load(path):
        for module in modules:
            torch.testing.assert_close(module(*args, **kwargs), expected, rtol=1e-4, atol=1e-4)
    print(path.stem)
"""
SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


class Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask, use_cache=False).last_hidden_state


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, : length // 3] = 0
    return (), {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}


def items(batch):
    return (torch.randn(batch, 13), torch.randint(20, (batch, 3, 4))), {}


def expect(name, model, *inputs):
    with torch.no_grad():
        cases = [(args, kwargs, model(*args, **kwargs)) for args, kwargs in inputs]
    torch.save(cases, f"{name}.cases")


@pytest.mark.long
def test_results_run_at_other_sizes_with_torch_alone(cli):
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    settings = {**SMALL, "num_attention_heads": 4, "attn_implementation": "eager"}
    bert = transformers.BertModel(transformers.BertConfig(**settings))
    llama = transformers.LlamaModel(transformers.LlamaConfig(**settings, num_key_value_heads=2))
    for name, inner, flags in (("bert", bert, ["--freeze"]), ("llama", llama, [])):
        model = Hidden(inner).eval()
        torch.export.save(export(model, *text(2, 256), dynamic_shapes=(sizes, sizes)), "in.pt2")
        cli("optimize", "in.pt2", "-o", f"{name}.pt2", "--strict", *flags)
        assert calls(torch.export.load(f"{name}.pt2"), "scaled_dot_product") == 1
        expect(name, model, text(3, 17), text(1, 40), text(2, 1))

    model, batch = Recommender(3, 20, 8).eval(), Dim("batch", max=4096)
    torch.export.save(export(model, *items(64), dynamic_shapes=({0: batch}, {0: batch})), "in.pt2")
    cli("optimize", "in.pt2", "-o", "recommender.pt2", "--strict", "--freeze")
    expect("recommender", model, items(5), items(200))

    cli("optimize", "tests.cli.factories:tagger", "-o", "tagger.pt2", "--strict")
    expect("tagger", factories.tagger()[0], tagger_inputs(3, 6), tagger_inputs(2, 9))

    config = transformers.LlamaConfig(**SMALL, num_attention_heads=4, tie_word_embeddings=True)
    published = transformers.LlamaForCausalLM(config).eval()
    published.save_pretrained("my model")
    said = cli("optimize", "hf:my model", "--length", 16, "-o", "hub.pt2", "--json", "--strict")
    assert json.loads(said.stdout)["check"]["gradient_error"] is not None
    assert torch.export.load("hub.pt2").state_dict.keys() == published.state_dict().keys()
    expect("hub", lambda **inputs: {"logits": published(**inputs).logits}, text(3, 7))

    ran = subprocess.run([sys.executable, "-c", CONSUMER], capture_output=True, text=True)
    assert ran.stdout.split() == ["bert", "hub", "llama", "recommender", "tagger"], ran.stderr
