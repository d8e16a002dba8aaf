"""No result is much slower at any size, or much larger, than the program as written."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import eqsat_fx
from eqsat_fx.rebuild.branches import is_branch
from eqsat_fx.rewrites.target import calibration
from tests.rebuilt import FUSED, Rebuilt, operators
from tests.targets import rates_with

FAST = {"numerics": "fast"}


def conds(graphs):
    target = torch.ops.higher_order.cond
    return [x for g in graphs for x in g.graph.find_nodes(op="call_function", target=target)]


def taken(graph, *args):
    """The multiplications of one call of `graph`, in the branches that it takes."""

    class Following(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is torch.ops.higher_order.cond:
                return Following(args[1] if args[0] else args[2]).run(*args[3])
            return super().call_function(target, args, kwargs)

    with FlopCounterMode(display=False) as counter:
        Following(graph).run(*args)
    return counter.get_total_flops()


def flops(fn, *args):
    with FlopCounterMode(display=False) as counter:
        fn(*args)
    return counter.get_total_flops()


def largest(graphs):
    values = [x.meta.get("val") for graph in graphs for x in graph.graph.nodes]
    return max(x.numel() for x in values if isinstance(x, torch.Tensor))


def growing(x, *dims):
    for dim in dims or (0,):
        torch._dynamo.maybe_mark_dynamic(x, dim)
    return x


def chain(x, a, b):
    return x @ a @ b


def weights(*shapes):
    return [torch.randn(shape) / shape[0] ** 0.5 for shape in shapes]


def optimized(fn, args, rows):
    shapes = [{0: rows}] + [None] * (len(args) - 1)
    return eqsat_fx.optimize(fn, args, dynamic_shapes=shapes, strict=True, **FAST)


def test_each_form_runs_at_the_sizes_where_it_wins():
    a, b = weights((256, 256), (256, 256))
    result = optimized(chain, (torch.randn(2048, 256), a, b), Dim("rows"))
    graph = result.program.graph_module
    for rows, share in ((2, 1), (100, 1), (2048, 0.6), (8192, 0.6)):
        x = torch.randn(rows, 256)
        assert taken(graph, x, a, b) <= share * flops(chain, x, a, b)
        torch.testing.assert_close(result.module(x, a, b), chain(x, a, b), atol=1e-4, rtol=1e-4)


def test_a_result_with_two_forms_is_saved_and_loaded(tmp_path):
    a, b = weights((256, 256), (256, 256))
    result = optimized(chain, (torch.randn(2048, 256), a, b), Dim("rows"))
    torch.export.save(result.program, tmp_path / "chain.pt2")
    loaded = torch.export.load(tmp_path / "chain.pt2")
    assert conds([loaded.graph_module])
    for x in (torch.randn(3, 256), torch.randn(3000, 256)):
        torch.testing.assert_close(loaded.module()(x, a, b), chain(x, a, b), atol=1e-4, rtol=1e-4)


def test_a_range_that_excludes_the_bad_sizes_needs_no_branch():
    a, b = weights((256, 256), (256, 256))
    result = optimized(chain, (torch.randn(2048, 256), a, b), Dim("rows", min=1024))
    assert [x.rule for x in result.report.rewrites] == ["reassociate"]
    assert not conds([result.program.graph_module])


def test_optimize_keeps_the_safe_form_where_a_gradient_is_needed():
    a, b = (w.requires_grad_() for w in weights((256, 256), (256, 256)))
    result = optimized(chain, (torch.randn(2048, 256), a, b), Dim("rows"))
    assert not result.report.rewrites


def test_a_loss_that_is_small_beside_the_whole_program_is_accepted():
    def model(x, a, b, image, w):
        return chain(x, a, b), (image @ w).relu()

    args = torch.randn(2048, 256), *weights((256, 256), (256, 256), (2048, 1024), (1024, 1024))
    result = optimized(model, args, Dim("rows"))
    assert [x.rule for x in result.report.rewrites] == ["reassociate"]
    assert not conds([result.program.graph_module])


def test_linear_attention_stays_linear():
    def attend(qkv):
        q, k, v = qkv.unbind(2)
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        return q @ (k.mT @ v)

    result = optimized(attend, (torch.randn(16, 8, 3, 64),), Dim("length"))
    long = torch.randn(2048, 8, 3, 64)
    assert taken(result.program.graph_module, long) <= flops(attend, long)


def messages(h, w, src, dst):
    return F.linear(torch.cat([h[src], h[dst]], 1), w).relu()


def test_two_symbols_decide_together_and_add_no_guard():
    backend, w = Rebuilt(**FAST), torch.randn(64, 128) / 8
    compiled = backend(messages)
    for nodes, edges in ((500, 9000), (9000, 5), (3, 700), (40, 50)):
        ends = (growing(torch.randint(nodes, (edges,))) for _ in range(2))
        args = growing(torch.randn(nodes, 64)), w, *ends
        torch.testing.assert_close(compiled(*args), messages(*args), atol=1e-4, rtol=1e-4)
    (cond,) = conds(backend.graphs)
    assert backend.compiles == 1 and len(cond.args[0].meta["val"].node.expr.free_symbols) == 2


@pytest.mark.parametrize("autocast", [False, True])
def test_both_forms_train_and_no_later_stage_undoes_them(autocast):
    def model(x, a, b):
        with torch.autocast("cpu", enabled=autocast):
            return F.linear(F.linear(x, a), b).tanh()

    backend = Rebuilt(**FAST)
    compiled = backend(model)
    a, b = weights((256, 256), (256, 256))
    a.requires_grad_()
    for rows in (2048, 3):
        x = growing(torch.randn(rows, 256, requires_grad=True))
        found = []
        for fn in (compiled, model):
            y = fn(x, a, b)
            found.append([y, *torch.autograd.grad(y.float().sin().sum(), (x, a))])
        for ours, eager in zip(*found, strict=True):
            assert (ours - eager).norm() <= (2e-2 if autocast else 1e-5) * eager.norm()
    forward, backward = conds(backend.graphs)
    assert backend.compiles == 1 and len(backward.meta["val"]) == 2  # none for the frozen `b`
    branches = [getattr(backend.graphs[0], x.target) for x in forward.args[1:3]]
    assert all(map(is_branch, [x.graph for x in branches]))


def test_inductor_compiles_both_forms_of_inputs_that_share_memory():
    a, b = torch.randn(2, 256, 256) / 16
    torch.compiler.reset()
    before = len(eqsat_fx.reports())
    # A function for a cost model turns Inductor's caches off, so that both stages run.
    options = {"strict": True, "cost": lambda op: op.seconds, **FAST}
    compiled = torch.compile(chain, backend="eqsat", options=options)
    for rows, stance in ((2048, "default"), (2, "fail_on_recompile"), (5000, "fail_on_recompile")):
        x = growing(torch.randn(rows, 256))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x, a.T, b), chain(x, a.T, b), atol=1e-4, rtol=1e-4)
    rules = [x.rule for report in eqsat_fx.reports()[before:] for x in report.rewrites]
    assert rules == ["reassociate"]


def test_attention_is_fused_and_narrowed_at_all_sizes():
    def model(x, w):
        q, k, v = (x @ w).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        mixed = ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return mixed, (mixed @ w).tanh()[:, -1]

    backend = Rebuilt()
    backend(model)(growing(torch.randn(3, 256, 64), 0, 1), *weights((64, 192)))
    assert backend.operators[FUSED] == 1 and not conds(backend.graphs)
    assert "select_earlier" in {x.rule for x in eqsat_fx.reports()[-1].rewrites}


def chunked(rows, vocabulary, wrap=lambda loss, *args: loss(*args), training=False, **stages):
    """The most rows of logits at once in a loss of four chunks, if only kernels cost."""

    def loss(x, w):
        return (x @ w).logsumexp(1).sum()

    def model(x, w):
        return sum(wrap(loss, chunk, w) for chunk in x.chunk(4))

    backend = Rebuilt(cost=lambda op: op.kernels, **stages)
    backend(model)(torch.randn(rows, 2), torch.randn(2, vocabulary, requires_grad=training))
    return largest(backend.graphs[:1]) // vocabulary


@pytest.mark.parametrize("training", [False, True])
def test_chunks_are_batched_only_where_memory_allows(training):
    how = {"training": training, "stages": ["forward" if training else "joint"]}
    assert chunked(256, 64, **how) == 256
    assert chunked(2048, 8192, **how) == 512


def test_checkpointed_chunks_stay_apart():
    assert chunked(2048, 8192, lambda *args: checkpoint(*args, use_reentrant=False), True) == 512


def most_alive(module, numel):
    """How many storages of `numel` elements or more are in use at once."""
    spans, nodes = {}, module.graph.nodes
    for now, node in enumerate(nodes):
        for x in tree_leaves([n.meta.get("val") for n in (node, *node.all_input_nodes)]):
            if isinstance(x, torch.Tensor) and x.numel() >= numel:
                spans.setdefault(x.untyped_storage()._cdata, []).append(now)
    return max(sum(x[0] <= now <= x[-1] for x in spans.values()) for now in range(len(nodes)))


@pytest.mark.parametrize("nested", [False, True])
def test_checkpointed_chunks_are_recomputed_one_at_a_time(nested):
    """A batch of their rows' sums would have the backward compute all the logits first."""
    chunks, rows, vocabulary = 16, 128, 16384

    def loss(x, w, labels):
        return F.cross_entropy(x @ w, labels, reduction="sum")

    def model(x, w, labels):
        pieces = zip(x.split(rows), labels.split(rows))
        return sum(checkpoint(loss, a, w, b, use_reentrant=False) for a, b in pieces)

    x, w = torch.randn(chunks * rows, 2), torch.randn(2, vocabulary, requires_grad=True)
    backend = Rebuilt(cost=lambda op: op.kernels + op.bytes * 1e-9)
    whole = (lambda *args: checkpoint(model, *args, use_reentrant=False)) if nested else model
    backend(whole)(x, w, torch.randint(vocabulary, [len(x)])).backward()
    assert most_alive(backend.graphs[1], rows * vocabulary) < chunks // 2


def appending(x, w):
    c = x[:1]
    for i in range(len(x)):
        c = torch.cat([c, (c[-1:] @ w + x[i : i + 1]).tanh()])
    return c


def sliding(x, w):
    for _ in range(len(x)):
        x = torch.cat([x[1:], (x[-1:] @ w).tanh()])
    return x


def closing_each_link(x, w):
    c, total = x[:1], 0
    for _ in range(len(x)):
        c = torch.cat([c, (c[-1:] @ w).tanh()])
        total = total + torch.cat([c, w]).amax(0)
    return total


def reading_each_prefix(x, w):
    c = torch.cat([row[None].cumsum(1) if i % 2 else row[None] @ w for i, row in enumerate(x)])
    return sum(c[: i + 1].amax(0) for i in range(len(x)))


@pytest.mark.parametrize("fn", [appending, sliding, closing_each_link, reading_each_prefix])
def test_a_chain_of_concats_grows_the_egraph_in_proportion(fn):
    def operands(steps):
        args = torch.randn(steps, 4), torch.randn(4, 4) / 4
        with eqsat_fx.explore(make_fx(fn)(*args), *args, options={"strict": True}) as egraph:
            egraph.saturate()
            return egraph.to_networkx().number_of_edges()

    assert operands(60) < 2.3 * operands(30)


def test_the_end_of_a_chain_of_concats_takes_all_its_pieces():
    args = torch.randn(30, 4), torch.randn(4, 4) / 4
    result = eqsat_fx.optimize(make_fx(appending)(*args), args, strict=True)
    assert operators(result.module)["cat"] == 1
    torch.testing.assert_close(result.module(*args), appending(*args))


@pytest.mark.parametrize("instructions", [False, True])
def test_a_half_product_becomes_a_matmul_only_with_the_instructions(instructions, monkeypatch):
    monkeypatch.setattr(calibration, "rates", rates_with(float16=8e10 if instructions else 2e9))
    backend = Rebuilt(**FAST)
    backend(lambda a, b: (a[:, None] * b).sum(-1))(*torch.randn(2, 128, 256).half())
    (graph,) = backend.graphs
    products = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert any(x.meta["val"].dtype == torch.float16 for x in products) == instructions


def test_chunks_that_share_a_buffer_are_not_each_packed_to_their_own_count():
    def loss(x, w, labels):
        chunks = zip(x.split(512), labels.split(512))
        return sum(F.cross_entropy(rows @ w.T, t, reduction="sum") for rows, t in chunks)

    args = torch.randn(2048, 32), torch.randn(16384, 32), torch.randint(16384, (2048,))
    rebuilt = Rebuilt(skip=["loss"])
    torch.testing.assert_close(rebuilt(loss)(*args), loss(*args))
    assert rebuilt.operators["nonzero"] <= 1
