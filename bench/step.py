"""One inference call or one training step, and how far its results are from eager's."""

import torch

TOLERANCE = 1e-4
# Rounding can move a value across the kink of a ReLU or a maximum, where the gradient jumps.
KINKED_GRADIENT_TOLERANCE = 1e-2
KINKS = ("Relu", "MaxPool")


def autograd_nodes(output):
    seen, stack = {}, [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen[node] = None
            stack += [parent for parent, _ in node.next_functions]
    return list(seen)


class Step:
    """Calling it on any version of `fn` gives the output and, in training, every gradient."""

    def __init__(self, fn, args, training):
        self.args, self.training = args, training
        self.tolerance = self.gradient_tolerance = TOLERANCE
        state = torch.get_rng_state()
        with torch.set_grad_enabled(training):
            output = fn(*args)
        self.expected = [output.detach()]
        if training:
            # Fragments close over their weights, so only the autograd graph lists them all.
            nodes = autograd_nodes(output)
            self.leaves = [node.variable for node in nodes if hasattr(node, "variable")]
            is_random = not torch.get_rng_state().equal(state)
            self.seed = torch.randn_like(output)
            self.expected += self.gradients(output)
            if any(node.name().startswith(KINKS) for node in nodes):
                self.gradient_tolerance = KINKED_GRADIENT_TOLERANCE
            if is_random:
                self.allow_for_dropout(fn)

    def allow_for_dropout(self, fn):
        """Each peer draws its own masks, so it can only be as near as eager is to itself."""
        noise = max(map(error, self(fn), self.expected))
        self.tolerance = self.gradient_tolerance = max(4 * noise, self.gradient_tolerance)

    def gradients(self, output):
        return torch.autograd.grad(output, self.leaves, self.seed, materialize_grads=True)

    def __call__(self, fn):
        with torch.set_grad_enabled(self.training):
            output = fn(*self.args)
        return [output, *self.gradients(output)] if self.training else [output]

    def compare(self, results):
        errors = [error(a, b) for a, b in zip(results, self.expected, strict=True)]
        output, gradient = errors[0], max(errors[1:], default=0.0)
        matches = output <= self.tolerance and gradient <= self.gradient_tolerance
        return {"matches": matches, "output_error": output, "gradient_error": gradient}


def error(actual, expected):
    """Root-mean-square error over 1 + the expected magnitude; infinite for a NaN or wrong shape."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return torch.inf
    ratio = rms(actual.detach().double() - expected.double()) / (1 + rms(expected.double()))
    return ratio.nan_to_num(torch.inf, torch.inf).item()


def rms(tensor):
    return tensor.square().mean().sqrt()
