"""Layers on a padded batch run on its real tokens."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import eqsat_fx
from eqsat_fx import internals
from eqsat_fx.choose import limits
from tests.checking import NewReports
from tests.oracle import differences
from tests.rebuilt import Rebuilt
from tests.rewrites.liveness.padded import (
    ATTENTIONS,
    BATCH,
    LEAST,
    LENGTH,
    WIDTH,
    encoder,
    inputs,
    masks,
    matmul_rows,
    pooled,
)

aten = torch.ops.aten


def on_every_mask(function, grad=True, given=None, arguments=inputs, **options):
    """Compiled once, on a batch that is full."""
    rebuilt = Rebuilt(**options)
    compiled = rebuilt(function)
    for name, mask in (given or masks()).items():
        assert not differences(
            lambda mask=mask: (function, arguments(mask, grad)), lambda _: compiled, grad
        ), name
    assert rebuilt.compiles == 1
    return rebuilt


@pytest.mark.parametrize(
    ("attention", "causal", "grad", "kernel"),
    [
        ("sdpa", False, True, "trained_attention"),
        ("sdpa", True, True, "sequence_attention"),
        ("filled", True, True, "sequence_attention"),
        ("added", False, False, "sequence_attention"),
        ("added", True, False, "attention"),
        ("filled", False, True, "trained_attention"),
    ],
)
def test_a_pooled_stack_runs_packed_for_any_mask(attention, causal, grad, kernel, request):
    if kernel == "sequence_attention":
        request.getfixturevalue("without_native")
    rebuilt = on_every_mask(partial(pooled, attend=ATTENTIONS[attention], causal=causal), grad)
    assert all(matmul_rows(rebuilt))
    assert rebuilt.operators[kernel] == 2


def test_inductor_is_told_how_many_rows_to_expect():
    """It orders its kernels by the sizes of their buffers."""
    rebuilt = on_every_mask(pooled, True, {"right": masks()["right"]})
    (found,) = rebuilt.graphs[0].graph.find_nodes(op="call_function", target=aten.nonzero.default)
    count = found.meta["val"].size(0).node
    assert count.shape_env.var_to_hint_override[count.expr] == round(0.6 * masks()["full"].numel())


def test_a_row_of_minus_infinity_gives_nan_only_where_it_is_read():
    def first_tokens(*args):
        return encoder(*args, attend=ATTENTIONS["infinite"])[:, :2] * 2

    given = {name: mask for name, mask in masks().items() if name != "none"}
    assert on_every_mask(first_tokens, False, given).operators["nonzero"]


def test_every_reduction_of_a_row_runs_on_any_number_of_rows():
    def function(x, mask, w, _):
        h = F.linear(x, w)
        steps = h.logsumexp(-1), h.amax(-1), h.max(-1)[0], h.var(-1), h.norm(dim=-1), h.mean(-1)
        return (sum(steps) + h.log_softmax(-1)[..., 0]) * mask, x.cumsum(-1) @ w.T * mask[..., None]

    def products(operation):
        return operation.flops * (operation.name == "contract")

    given = {name: masks()[name] for name in ("holes", "none")}
    rebuilt = on_every_mask(function, True, given, partial(inputs, layers=1), cost=products)
    assert all(matmul_rows(rebuilt))


def test_masks_that_differ_only_in_spelling_are_one():
    def function(x, mask, *weights):
        batch, length = mask.shape
        built = mask.bool()[torch.arange(batch)[:, None], torch.arange(length) + 0]
        return encoder(x, built, *weights).masked_fill(~(mask != 0)[..., None], 0).sum(1) + (
            encoder(x, built, *weights) * mask[..., None].float()
        ).amax(1)

    rebuilt = on_every_mask(function, given={"right": masks()["right"]})
    assert rebuilt.operators["nonzero"] == 1
    assert all(matmul_rows(rebuilt))


def test_one_compile_serves_every_batch_and_length():
    given = {size: masks(*size)["holes"] for size in ((5, 48), (2, 9), (7, 70))}

    def arguments(mask, grad):
        x, mask, *weights = inputs(mask, grad)
        for tensor in (x, mask):
            torch._dynamo.mark_dynamic(tensor, (0, 1))
        return x, mask, *weights

    assert all(matmul_rows(on_every_mask(pooled, True, given, arguments)))


def test_labels_with_sizes_of_their_own_are_still_followed():
    def loss(x, labels, w):
        return F.cross_entropy(F.linear(x, w).flatten(0, 1), labels.flatten())

    def arguments(mask, grad):
        x, w = inputs(mask, grad)[0], (torch.randn(2000, WIDTH) / 12).requires_grad_()
        labels = torch.where(mask > 0, 7, -100)
        for tensor in (x, labels):
            torch._dynamo.mark_dynamic(tensor, (0, 1))
        return x, labels, w

    given = {size: masks(*size)["holes"] for size in ((5, 48), (2, 9))}
    assert all(matmul_rows(on_every_mask(loss, True, given, arguments)))


@pytest.mark.parametrize("shifted", [False, True])
def test_ignored_labels_and_padding_join(shifted):
    def loss(x, mask, *weights):
        logits = F.linear(encoder(x, mask, *weights, causal=True), weights[0])
        labels = torch.where(x.detach()[..., 0] > 0, x.detach()[..., 1].gt(0).long(), -100)
        if shifted:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    assert all(matmul_rows(on_every_mask(loss)))


def test_an_output_keeps_its_padded_rows_and_the_report_says_what_that_costs():
    reports = NewReports()
    rebuilt = on_every_mask(encoder, grad=False)
    assert not matmul_rows(rebuilt)[-1]
    (report,) = reports
    (output,) = report.blocked.outputs
    assert "F.layer_norm" in output.source
    assert 0.2 < report.blocked.saving / report.before.seconds <= 0.4
    assert 'padding="zero" would save' in str(report)
    assert "Blocked" in report._repr_html_()
    assert report.to_dict()["blocked"]["outputs"][0]["type"] == "f32[3, 96, 128]"


@pytest.mark.parametrize("grad", [False, True])
def test_padding_zero_zeroes_padded_rows_and_nothing_else(grad):
    def written(x, mask, *weights):
        hidden = encoder(x, mask, *weights, causal=True)
        return hidden, hidden[:, 0].tanh(), x.sum(1)

    def wanted(x, mask, *weights):
        hidden, *others = written(x, mask, *weights)
        return hidden * mask[..., None], *others

    rebuilt, reports = Rebuilt(padding="zero"), NewReports()
    compiled = rebuilt(written)
    for mask in masks().values():
        assert not differences(
            lambda mask=mask: (wanted, inputs(mask, grad)), lambda f: compiled, grad
        )
    assert all(matmul_rows(rebuilt))
    assert not any(report.blocked for report in reports)


def test_padding_zero_spares_a_token_that_only_causality_hides():
    def strictly_past(q, k, v, seen):
        return F.scaled_dot_product_attention(q, k, v, seen.tril(-1))

    function = partial(encoder, attend=strictly_past, causal=True)
    on_every_mask(function, False, {"full": masks()["full"]}, padding="zero")


def test_padding_zero_spares_a_token_that_a_mask_of_pairs_hides():
    def function(x, mask, *weights):
        return encoder(
            x, mask, *weights, attend=lambda q, k, v, _: ATTENTIONS["sdpa"](q, k, v, seen)
        )

    seen = torch.ones(BATCH, 1, LENGTH, LENGTH, dtype=torch.bool).tril(-1)
    seen[..., 0, 0] = True
    on_every_mask(function, False, {"full": masks()["full"]}, padding="zero")


def broken_after(*args):
    hidden = encoder(*args)
    torch._dynamo.graph_break()
    return hidden.mean(1)


def broken_around(*args):
    def inner():
        torch._dynamo.graph_break()
        return encoder(*args)

    return inner().mean(1)


@pytest.mark.parametrize("function", [broken_after, broken_around])
def test_padding_zero_spares_what_a_later_graph_reads(function):
    def make():
        return function, inputs(masks()["right"], False)

    assert not differences(make, Rebuilt(padding="zero"), False)


def test_verify_allows_the_zeros():
    args = inputs(masks()["right"])
    result = eqsat_fx.optimize(encoder, args, padding="zero", verify=True, strict=True)
    assert result.check.mismatch is None
    assert not result.module(*args)[0, 1:].any()


def test_a_portable_result_is_padded_again_for_attention_and_can_be_saved(tmp_path):
    result = eqsat_fx.optimize(pooled, inputs(masks()["full"], False), strict=True)
    targets = {str(node.target) for node in result.program.graph.nodes}
    assert "aten.nonzero.default" in targets
    assert not any("eqsat" in target for target in targets)
    torch.export.save(result.program, tmp_path / "packed.pt2")
    loaded = torch.export.load(tmp_path / "packed.pt2")
    for module in (loaded.module(), eqsat_fx.optimize(loaded, strict=True).module):
        for mask in masks().values():
            args = inputs(mask, False)
            torch.testing.assert_close(module(*args), pooled(*args), rtol=1e-4, atol=1e-4)


def optimized_on_every_mask(function, arguments, grad, **options):
    result = eqsat_fx.optimize(function, arguments(masks()["full"], grad), strict=True, **options)
    for name, mask in masks().items():
        assert not differences(
            lambda mask=mask: (function, arguments(mask, grad)), lambda _: result.module, grad
        ), name
    return result.program.graph.nodes


@pytest.mark.parametrize("attention", ["sdpa", "added"])
def test_the_first_token_is_the_last_layers_only_query(attention):
    def attend(q, k, v, seen):  # a mask of pairs, as transformers builds it
        return ATTENTIONS[attention](q, k, v, seen & (torch.arange(LENGTH) >= 0)[:, None])

    def first_token(*args):
        return encoder(*args, attend=attend)[:, 0].sin()

    nodes = optimized_on_every_mask(first_token, partial(inputs, layers=3), False)
    assert any(x.target is aten.nonzero.default for x in nodes)
    rows = [x.args[0].meta["val"].size(2) for x in nodes if "flash_attention" in str(x.target)]
    assert LENGTH in rows and rows[2:] in ([], [1])


def test_hidden_keys_are_skipped_beside_a_learned_bias(without_native):
    def attended(x, mask, qkv, out, bias):
        def attend(q, k, v, seen):
            return (q @ k.mT / 8 + bias + (1 - seen.float()) * LEAST).softmax(-1) @ v

        return encoder(x, mask, qkv, out, attend=attend)

    def arguments(mask, grad):
        return *inputs(mask, grad, layers=1), torch.randn(LENGTH, LENGTH, requires_grad=True)

    def cost(operation):
        return operation.flops * ("gradient" not in operation.name)

    nodes = optimized_on_every_mask(attended, arguments, True, custom_ops=True, cost=cost)
    assert {"with_attention_gradient", "sequence_attention"} <= {
        str(x.target).split(".")[1] for x in nodes if str(x.target).startswith("eqsat.")
    }


def test_nothing_is_packed_if_a_full_batch_would_suffer(monkeypatch):
    monkeypatch.setattr(limits, "FULL_TOLERANCE", 1.0)
    rebuilt = on_every_mask(pooled, False, {"right": masks()["right"]})
    assert not rebuilt.operators["nonzero"]


def test_measured_costs_run_no_kernel_on_a_made_up_mask(tmp_path, monkeypatch):
    monkeypatch.setenv("EQSAT_FX_CACHE", str(tmp_path))
    rebuilt = on_every_mask(pooled, True, {"right": masks()["right"]}, cost="measured")
    assert rebuilt.compiles == 1


def test_exact_numerics_pack_nothing():
    rebuilt = on_every_mask(pooled, False, {"right": masks()["right"]}, numerics="exact")
    assert not rebuilt.operators["nonzero"]


def test_cuda_graphs_rule_out_a_size_that_depends_on_data(without_native, monkeypatch):
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        assert internals.records_cuda_graphs(torch.device("cuda"))
        assert not internals.records_cuda_graphs(torch.device("cpu"))
    monkeypatch.setattr(internals, "records_cuda_graphs", lambda device: True)
    rebuilt = on_every_mask(pooled, False, {"right": masks()["right"]})
    assert not rebuilt.operators["nonzero"] + rebuilt.operators["sequence_attention"]


def test_a_nan_in_a_discarded_row_reaches_nothing():
    x, mask, *weights = inputs(masks()["right"], False)
    spoilt = x.masked_fill(mask[..., None] == 0, torch.nan)
    torch.testing.assert_close(
        Rebuilt()(pooled)(spoilt, mask, *weights), pooled(x, mask, *weights), rtol=1e-4, atol=1e-4
    )


def test_the_backward_skips_rows_whose_gradient_is_zero():
    pool = torch.compiler.disable(lambda hidden, mask: hidden * mask[..., None])

    def function(x, mask, *weights):
        return pool(encoder(x, mask, *weights), mask)

    given = {name: mask.repeat(4, 1) for name, mask in masks().items()}
    assert on_every_mask(function, True, given).operators["matmul_skipping_zeros"] >= 4


def test_the_range_test_of_an_embeddings_backward_is_no_mask():
    def function(ids, table, w):
        return F.linear(F.embedding(ids, table), w).tanh()

    rebuilt, (table, w) = Rebuilt(), (torch.randn(512, 512, requires_grad=True) for _ in "tw")
    rebuilt(function)(torch.arange(256), table, w).sum().backward()
    assert (rebuilt.operators["mm"], rebuilt.operators["matmul_skipping_zeros"]) == (3, 0)


def test_a_cache_is_read_up_to_its_last_live_key():
    def step(q, k, v, position):
        return F.scaled_dot_product_attention(q, k, v, (torch.arange(2048) <= position)[None])

    rebuilt, (k, v) = Rebuilt(), torch.randn(2, 2, 4, 2048, 64)
    compiled, q = rebuilt(step), torch.randn(2, 4, 1, 64, requires_grad=True)
    for position in map(torch.tensor, (2047, 100, 0)):
        unfilled = (torch.arange(2048) > position)[:, None]
        got = compiled(q, *(x.masked_fill(unfilled, torch.nan) for x in (k, v)), position)
        want = step(q, k, v, position)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (got, want)))
    assert rebuilt.compiles == 1


def test_through_inductor():
    def function(x, mask, *weights):
        """Inductor's test for adding a row to a matmul cannot be decided on packed rows."""
        return pooled(x @ weights[1] + weights[0][:1], mask, *weights, causal=True)

    compiled = torch.compile(function, backend="eqsat", options={"strict": True})
    for i, mask in enumerate(masks().values()):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert not differences(
                lambda mask=mask: (function, inputs(mask, layers=1)), lambda _: compiled, True
            )


def test_padding_zero_beside_an_output_that_is_rewritten_and_has_no_padding():
    def written(x, mask, *weights):
        return encoder(x, mask, *weights)[:, 0], (x @ weights[0].flatten()[:128]) * 1 + 0, x * 1

    args = inputs(masks()["full"], False)
    torch.testing.assert_close(Rebuilt(padding="zero")(written)(*args), written(*args))
