"""The hand-over to Inductor. Its settings are patched for one compile, never for the process."""

import gc
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx

from eqsat_fx import internals
from eqsat_fx.backend import patterns
from eqsat_fx.backend.barriers import add_barriers
from eqsat_fx.backend.decompositions import shielded
from eqsat_fx.backend.fold_barriers import add_fold_barriers
from eqsat_fx.backend.generation import BeforeGeneration
from eqsat_fx.backend.lone_results import unwrap_lone_results
from eqsat_fx.backend.long_sums import add_up_as_computed
from eqsat_fx.backend.recomputation import recomputing_pays
from eqsat_fx.backend.unit_sizes import spell_out_unit_sizes
from eqsat_fx.fx.values import is_outermost
from eqsat_fx.internals import inductor
from eqsat_fx.internals.inductor import (
    CustomGraphPass,
    InferenceAware,
    config,
    should_bundle_autograd_cache,
)
from eqsat_fx.internals.lowering import mended
from eqsat_fx.internals.regions import keeping_examples
from eqsat_fx.sharing.aliases import expose_aliases
from eqsat_fx.sharing.backward import flat_on_failure
from eqsat_fx.warning import MOVED

Run = Callable[[fx.Graph], Any]


class Pass(CustomGraphPass):
    """Runs the user's passes, which may be none or several, and then ours.

    Inductor caches a compile under the identities of its passes, unless one is None. It asks for
    them before each graph that it lowers, and AOTAutograd stores only what Inductor has stored.
    """

    def __init__(self, theirs: Any, ours: Run, identity: Callable[[], str | None]) -> None:
        self.theirs = (
            theirs if isinstance(theirs, list | tuple) else [theirs] * (theirs is not None)
        )
        self.ours, self.identity = ours, identity

    def __call__(self, graph: fx.Graph, **context: bool) -> None:
        module = owner(graph)
        for each in self.theirs:
            each(module.graph, **(context if isinstance(each, InferenceAware) else {}))
        self.ours(module.graph)

    def uuid(self) -> str | None:
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        identities = [*theirs, self.identity()]
        return None if None in identities else repr(identities)

    def __reduce__(self) -> Any:
        """Inductor pickles its settings into cache keys."""
        return Pass, (None, len, partial(str, self.uuid()))


class _PostGradPass(Pass, InferenceAware):
    """Inductor tells it whether the graph is for inference."""


class Moved(Exception):
    """One of our passes needs a private name that this torch lacks. The cause says which."""


class _CompileAgain(Exception):
    pass


def owner(graph: fx.Graph) -> fx.GraphModule:
    assert graph.owning_module is not None
    return graph.owning_module


def is_handed_over(patches: Mapping[str, Any]) -> bool:
    """True for a call of Inductor that has our passes: ours, or one that it makes of itself."""
    hook = "joint_custom_pre_pass"
    return isinstance(patches.get(hook, getattr(config, hook, None)), Pass)


def multiplies(graph: fx.Graph) -> bool:
    aten = torch.ops.aten
    products = aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution
    return any(graph.find_nodes(op="call_function", target=op.default) for op in products)


def _writes_to_attribute(graph: fx.Graph) -> bool:
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return any(write.all_input_nodes[0].op == "get_attr" for write in writes)


class Handover:
    """One compile, and whether its result may be cached."""

    def __init__(self, identity: str | None, missed: Callable[[str, Exception], None]) -> None:
        """`missed` is told what the compile goes without because a name has moved, and why."""
        self.identity, self.missed = identity, missed
        self.cacheable = True
        self._cause: Exception | None = None
        self._module: fx.GraphModule | None = None
        self._settings = ExitStack()
        """Those that a pass has changed for the rest of the compile."""

    def keep_out_of_caches(self) -> None:
        """For a result that is worse than another attempt's may be. A pass calls this."""
        self.cacheable = False
        if self.identity is not None and should_bundle_autograd_cache():
            # That cache stores whatever is compiled, under a key that it has taken already.
            self.identity, self._cause = None, _CompileAgain()
            raise self._cause

    def prepared(
        self,
        settings: Mapping[str, Any],
        given: Mapping[str, Any],
        *,
        forward: Run,
        joint: Run,
        accurate: bool,
        keeps_buffers: bool,
    ) -> Callable[[fx.GraphModule, Sequence[Any]], Any]:
        """The compiler. Whatever it needs of torch before our passes run is looked up here.

        `given` holds the keywords of a call that was meant for Inductor itself.
        """
        compile_fx = inductor.compiler()
        # Its folding of uniform tensors turns `x * 0` into 0, and `x + 0` into an alias of `x`.
        patches = {"joint_graph_constant_folding": False, **settings}
        patches |= given.get("config_patches") or {}
        matching = patches.get("pattern_matcher", config.pattern_matcher)

        def before_patterns(graph: fx.Graph) -> None:
            module = owner(graph)
            if config.freezing and _writes_to_attribute(graph):
                # AOTInductor would fold the buffer's first value into the graph.
                patches["freezing"], self._cause = False, _CompileAgain()
                raise self._cause
            with self._indispensable():
                expose_aliases(graph)
            if recomputing_pays(graph, self._module.graph if self._module else None):
                self._recompute()
            joint(graph)
            with self._indispensable():
                add_barriers(module.graph)

        def joint_patterns(graph: fx.Graph) -> None:
            if matching:
                self._apply(patterns.joint, graph)
                # When these run, Inductor has decided to cache the graph already.
                self._found(partial(patterns.post_grad, complete=False), graph)
            with self._indispensable():
                if config.freezing:
                    weights = internals.frozen_inputs() if is_outermost(graph) else None
                    add_fold_barriers(graph, weights, accurate=accurate)

        def before_lowering(graph: fx.Graph) -> None:
            with self._indispensable():
                if config.cpp_wrapper:
                    unwrap_lone_results(graph)
                spell_out_unit_sizes(graph)
                add_up_as_computed(graph)

        hooks: dict[str, tuple[type[Pass], Run]] = {
            "pre_grad_custom_pass": (Pass, forward),
            "joint_custom_pre_pass": (Pass, before_patterns),
            "joint_custom_post_pass": (Pass, joint_patterns),
            "post_grad_custom_post_pass": (_PostGradPass, before_lowering),
        }
        if matching:
            post_grad = partial(self._apply, partial(patterns.post_grad, accurate=accurate))
            hooks["post_grad_custom_pre_pass"] = _PostGradPass, post_grad
        patches |= {"pattern_matcher": False, "enable_linear_binary_folding": False}
        for hook, (kind, ours) in hooks.items():
            theirs = patches.get(hook, getattr(config, hook))
            # Inductor decides when to run the first pass by whether it has an identity.
            patches[hook] = kind(theirs, ours, partial(self._identity, lasting=ours is forward))
        if keeps_buffers and getattr(config, inductor.SCHEDULER_HOOK, "absent") is None:
            patches.setdefault(inductor.SCHEDULER_HOOK, BeforeGeneration())
        with config.patch(patches):
            table = decompositions(given.get("decompositions"))
        keywords = {**given, "config_patches": patches, "decompositions": table}
        # The backward is lowered later, outside of `_compile`.
        lower = given.get("inner_compile") or inductor.lowering_compiler()
        lower = flat_on_failure(mended(keeping_examples(lower)))
        keywords["inner_compile"] = _collecting_seldom()(lower)
        inspect.signature(compile_fx).bind(None, None, **keywords)
        return partial(self._compile, partial(compile_fx, **keywords))

    def _compile(self, compiler: Callable[..., Any], *arguments: Any) -> Any:
        self._module = arguments[0]
        try:
            with self._settings, _collecting_seldom():
                return compiler(*arguments)
        except Exception:  # Inductor may have wrapped ours in one of its own
            cause, self._cause = self._cause, None
            if cause is None:
                raise
        if isinstance(cause, _CompileAgain):
            return self._compile(compiler, *arguments)
        raise Moved from cause

    def _recompute(self) -> None:
        try:
            self._settings.enter_context(inductor.recomputing_operands())
        except MOVED as error:
            self.missed("recomputing activations", error)
            self.keep_out_of_caches()

    def _identity(self, lasting: bool) -> str | None:
        return self.identity if self.cacheable or lasting else None

    def _apply(self, find: Callable[[fx.Graph], Sequence[Run]], graph: fx.Graph) -> None:
        for each in self._found(find, graph):
            each(graph)

    def _found(self, find: Callable[[fx.Graph], Sequence[Run]], graph: fx.Graph) -> Sequence[Run]:
        try:
            return find(graph)
        except MOVED as error:
            self.missed("Inductor's patterns", error)
            self.keep_out_of_caches()
            return ()

    @contextmanager
    def _indispensable(self) -> Iterator[None]:
        try:
            yield
        except MOVED as error:
            self._cause = error
            raise


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A compile makes millions of objects that stay, and full collections would take 8% of it."""
    usual = young, middle, _ = gc.get_threshold()
    gc.set_threshold(young and max(young, 50_000), middle, 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def decompositions(
    given: Mapping[Any, Callable[..., Any]] | None = None,
) -> dict[Any, Callable[..., Any]]:
    """A caller's own table is a plain one, so that it still keys the caches."""
    return shielded(internals.inductor_decompositions()) if given is None else {**shielded(given)}
