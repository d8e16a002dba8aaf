"""A random program as a layer, of which several copies follow each other."""

import re
from dataclasses import replace

from tests.soundness import motifs

COPIES = 4
_APART = 1000
"""The numbers in the names of two copies."""
_NAME = re.compile(r"\b([iv])(\d+)\b")
_LINKS = (
    "{x} + {y}.tanh()",
    "({x} * {y}.sigmoid()).sin()",
    "({y}.tanh() - {x}.cos()).clone()",
    "torch.cat([{x}[None], {y}[None]]).tanh().cumsum(0)[1]",
)
_ENDS = ("{x}", "{x}", "{x}.clone()", "{x}[None][..., -1:] * 2", "{x}.sum()")


def draw(rng, hostile):
    layer = motifs.draw(rng, hostile)
    floats = [name for name, (_, x) in layer.inputs.items() if x.dtype.is_floating_point]
    if not floats:
        return layer
    carried, link = rng.choice(floats), rng.choice(_LINKS)
    own = [name for name in layer.inputs if name != carried and rng.random() < 0.6]
    escaping = [name for name in layer.outputs if rng.random() < 0.3]
    kept = rng.choice([None, None, "{x}", "{x}.clone()"])
    inputs, lines, outputs, x = dict(layer.inputs), [], [], carried
    for k in range(COPIES):
        names = {name: name for name in layer.inputs if name not in own} | {carried: x}

        def renamed(text, k=k, names=names):
            return _NAME.sub(lambda m: names.get(m[0], f"{m[1]}{int(m[2]) + _APART * k}"), text)

        inputs |= {renamed(name): (inputs[name][0] + k, inputs[name][1]) for name in own}
        lines += map(renamed, layer.lines)
        outputs += map(renamed, escaping)
        for i, result in enumerate(map(renamed, layer.outputs), _APART * (k + 1) - 100):
            places = f"torch.arange({x}.numel()) % {result}.numel()"
            y = f"{result}.reshape(-1)[{places}].view({x}.shape).to({x}.dtype)"
            lines.append(f"v{i} = {link.format(x=x, y=y)}")
            x = f"v{i}"
        if kept:
            outputs.append(name := f"v{_APART * (k + 1) - 1}")
            lines.append(f"{name} = {kept.format(x=x)}")
    lines.append(f"v{_APART * COPIES} = {rng.choice(_ENDS).format(x=x)}")
    outputs.append(f"v{_APART * COPIES}")
    return replace(layer, inputs=inputs, lines=tuple(lines), outputs=tuple(dict.fromkeys(outputs)))
