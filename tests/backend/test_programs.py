"""What real training code does around its arithmetic, through both stages."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils import checkpoint

from tests.checking import NewReports, attend, block, block_inputs, check
from tests.oracle import differences
from tests.rebuilt import FUSED, Rebuilt, operators
from tests.soundness.costs import random_costs


@pytest.mark.parametrize("grad", [False, True])
def test_dynamic_sizes_need_one_compile(grad):
    def causal(x, a, b):
        n = x.shape[1]
        scores = (x @ x.mT).masked_fill(torch.ones(n, n, dtype=torch.bool).triu(1), -torch.inf)
        halves = [half.tanh() for half in (scores.softmax(-1) @ x).chunk(2, -1)]
        return (torch.cat(halves, -1) @ a @ b)[:, 1:]

    rebuilt = Rebuilt(dynamic=True, extraction="greedy")
    compiled = rebuilt(causal)
    with random_costs(0, favoured="fuse_attention"):
        for length in (9, 5, 32, 70):
            case = lambda length=length: (causal, block_inputs(length))  # noqa: E731
            assert not differences(case, lambda _: compiled, grad)
    assert rebuilt.compiles == 1 and rebuilt.operators[f"{FUSED}_backward"] == grad
    # Where fusing is free, the second stage may leave the first one's call to the backward.
    assert operators(rebuilt.graphs[0])[FUSED] == 1


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_data():
    def routed(x, a, b):
        y = block(x, a, b)
        chosen = y[0].index_select(0, (x[0, :, 0] > 0).nonzero()[:, 0])
        count = (x[0, :, 1] > 0).sum().item()
        return (chosen * 1).sin(), y[0] + torch.ones(count).sum()

    assert check(routed).compiles == 1


def test_rewrites_beside_a_jagged_tensor_are_checked():
    def ragged(x, w):
        return F.linear(x, w.sin()[:8]).relu().values().sum()

    x = torch.nested.nested_tensor([torch.randn(n, 16) for n in (3, 5, 2)], layout=torch.jagged)
    w, reports = torch.randn(256, 16, requires_grad=True), NewReports()
    got, want = (torch.autograd.grad(f(x, w), w) for f in (Rebuilt()(ragged), ragged))
    torch.testing.assert_close(got, want)
    assert next(iter(reports)).checks.checked


def test_graph_breaks():
    def broken(x, a, b):
        y = block(x, a, b).transpose(0, 1) * 1
        torch._dynamo.graph_break()
        y.mul_(0.5)
        return block(y.transpose(0, 1), a, b)

    assert check(broken).compiles == 2


@pytest.mark.parametrize("where", ["outside", "inside", "switched off inside"])
def test_autocast(where):
    def mixed(x, a, b):
        with torch.autocast("cpu", enabled=where == "inside"):
            y = block(x, a, b)
        return y, attend(x, x, x) @ a

    def inputs():
        return [x.detach().mul(0.25).requires_grad_() for x in block_inputs(16, 8)]

    with torch.autocast("cpu", enabled=where != "inside"):
        check(block if where == "outside" else mixed, inputs)


def test_regions_without_gradients():
    def teacher_and_student(x, a, b):
        early = x @ a @ b
        with torch.no_grad():
            target = x @ a @ b * 1
            again = block(x, a, b)
        return block(x, a, b) - again, early * target, target, (x @ a @ b).detach() * early

    check(teacher_and_student)


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing_saves_no_more_than_without_us(selective):
    def save_matmuls():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def layers(x, a, b):
        policy = {"context_fn": save_matmuls} if selective else {}
        for _ in range(2):
            x = checkpoint.checkpoint(block, x, a, b, use_reentrant=False, **policy)
        return x

    def saved(rebuilt):
        outputs = rebuilt.graphs[0].graph.output_node().all_input_nodes
        values = [x.meta["val"] for x in outputs]
        return sum(x.numel() for x in values if x.is_floating_point() and x.dim())

    plain = Rebuilt(stages=())
    plain(layers)(*block_inputs(128))
    ours, reports = Rebuilt(), NewReports()
    assert not differences(lambda: (layers, block_inputs(128)), ours, grad=True)
    assert "fuse_attention" in reports.rules
    assert saved(ours) <= saved(plain)


def test_autograd_function_keeps_its_own_backward():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return -2 * gradient

    check(lambda x, a, b: block(Reverse.apply(x), a, b) + Reverse.apply(x @ a) @ b)


def test_tensor_hooks_see_their_own_gradient_only():
    def hooked(x, a, b):
        x.register_hook(lambda gradient: gradient * 3)
        return block(x, a, b) + x * 1

    check(hooked)


def test_hook_on_an_intermediate():
    def hooked(x, a, b):
        y, twin = x @ a, x @ a
        y.register_hook(lambda gradient: gradient * 3)
        return y @ b + twin @ b + block(x, a, b)

    check(hooked)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 16, padding_idx=0)
        self.mix, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(24)
        self.head = nn.Linear(16, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.mix.register_forward_hook(lambda module, inputs, result: result * 0.5)

    def forward(self, tokens):
        x = self.norm(self.mix(self.embedding(tokens)))
        return self.head(attend(x, x, self.mix(x))).tanh().sum(1)


def test_training_with_tied_weights_module_hooks_and_running_statistics():
    eager = Tied().double()
    ours = copy.deepcopy(eager)
    rebuilt, tokens = Rebuilt(extraction="greedy"), torch.randint(0, 11, (3, 4, 24))
    with random_costs(2, favoured="fuse_attention"):
        for model, run in ((eager, eager), (ours, rebuilt(ours))):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for batch in tokens:
                optimizer.zero_grad()
                F.cross_entropy(run(batch), batch[:, 0]).backward()
                optimizer.step()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert rebuilt.operators[FUSED] == 1


def test_weight_that_no_output_needs_still_gets_a_gradient_of_zero():
    def first_half(x, used, unused):
        return torch.cat([x @ used, x @ unused], -1)[:, :4].sin()

    x, used, unused = (torch.randn(4, 4, requires_grad=True) for _ in range(3))
    reports = NewReports()
    Rebuilt()(first_half)(x, used, unused).sum().backward()
    assert reports.rules and torch.equal(unused.grad, torch.zeros(4, 4))


@pytest.mark.parametrize("grad", [False, True])
def test_cond(grad):
    def branching(x, a, b):
        y = block(x, a, b)
        return torch.cond(y.sum() > 0, lambda y: y @ a @ b, lambda y: (y * 1).sin(), [y])

    check(branching, grad=grad)


calls = []


@torch.library.custom_op("eqsat_tests::first_stride", mutates_args=())
def first_stride(x: torch.Tensor) -> torch.Tensor:
    return x * x.stride(0)


@torch.library.custom_op("eqsat_tests::count", mutates_args=["counter"])
def count(counter: torch.Tensor, step: int) -> None:
    calls.append(step)
    counter.mul_(2).add_(step)


first_stride.register_fake(torch.empty_like)
first_stride.register_autograd(lambda ctx, gradient: gradient)


@pytest.mark.parametrize("grad", [False, True])
def test_custom_operators_get_their_strides_and_run_in_order(grad):
    def custom(x, a, b, counter):
        before = counter.sin()
        count(counter, 1)
        y = first_stride(block(x, a, b).mT.contiguous().permute(2, 0, 1))
        count(counter, 1)
        count(counter, 2)
        return y * 1, before + counter.sin()

    calls.clear()
    check(custom, lambda: [*block_inputs(), torch.ones(3)], grad)
    assert calls == [1, 1, 2] * 2


def test_random_numbers_are_drawn_as_without_us():
    def noisy(x, a, b):
        y = block(x, a, b)
        return F.dropout(y)[:, :1] - F.dropout(y)[:, :1], torch.rand(5) - torch.rand(5)

    results = []
    for stages in ((), ("forward", "joint")):
        with torch._inductor.config.patch(fallback_random=True), random_costs(0, "select_earlier"):
            torch._inductor.decomposition.fast_random_decomps.cache_clear()
            torch.manual_seed(0)
            results.append(Rebuilt(stages)(noisy)(*block_inputs()))
    torch.testing.assert_close(*results)
    assert all(difference.any() for difference in results[1])


@pytest.mark.parametrize("grad", [False, True])
def test_channels_last(grad):
    def inputs():
        shapes = (2, 8, 6, 6), (8, 8, 3, 3), (4, 8, 1, 1), (4, 8, 1, 1)
        tensors = [
            (torch.randn(shape) / 4).to(memory_format=torch.channels_last) for shape in shapes
        ]
        return [x.requires_grad_() for x in tensors]

    def branches(x, w, left, right):
        y = F.conv2d(x, w, padding=1)
        return torch.cat([F.conv2d(y, left).tanh(), F.conv2d(y, right).tanh()], 1), y * 1

    check(branches, inputs, grad, fires="batch_concatenated")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_kv_cache(cache):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, attn_implementation="eager"
    )
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 50, (2, 6))
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    how = {"max_new_tokens": 2, "do_sample": False, "cache_implementation": cache}
    how |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    want = model.generate(tokens, attention_mask=mask, **how)
    rebuilt = Rebuilt(extraction="greedy")
    model.forward = rebuilt(model.forward)
    with random_costs(0, favoured="fuse_attention"):
        got = model.generate(tokens, attention_mask=mask, **how)
    torch.testing.assert_close((got.sequences, got.logits), (want.sequences, want.logits))
    assert rebuilt.operators[FUSED] == rebuilt.compiles
