"""What a compiled program really runs, read from the profiler."""

import math
import re

import torch

FUSED = re.compile(
    r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention\w*"
    r"|eqsat::(trained_|sequence_)?attention(_backward)?"
)


def count_kernels(call):
    """Fused attention calls and library FLOPs of `call`, which must already have compiled."""
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    events = profile.events()
    fused = [event.name for event in events if FUSED.fullmatch(event.name)]
    backward = sum(name.endswith("backward") for name in fused)
    return {
        "fused_forward": len(fused) - backward,
        "fused_backward": backward,
        "flops": sum(outermost_flops(event) for event in events if event.cpu_parent is None),
    }


def outermost_flops(event):
    return flops(event) or sum(map(outermost_flops, event.cpu_children))


def flops(event):
    shapes, values = event.input_shapes, event.concrete_inputs
    match event.name.removeprefix("aten::"):
        case "mm" | "bmm" | "eqsat::onednn_matmul":
            return 2 * math.prod(shapes[0]) * shapes[1][-1]
        case "eqsat::wide_matmul" | "eqsat::trained_wide_matmul":
            return 2 * math.prod(shapes[0]) * shapes[1][-1]
        case "eqsat::fused_matmul":
            columns = values[4] or event.structured_input_shapes[1][0][-1]
            return 2 * math.prod(shapes[0]) * columns * len(event.structured_input_shapes[1])
        case "eqsat::fused_convolution":
            window = values[4]
            sides = zip(shapes[0][2:], (window[::2], window[1::2]))
            made = [
                (n + 2 * pad - gap * (taps - 1) - 1) // step + 1
                for n, (taps, step, pad, gap) in sides
            ]
            return 2 * shapes[0][0] * math.prod(made) * math.prod(shapes[1])
        case "addmm" | "baddbmm":
            return 2 * math.prod(shapes[1]) * shapes[2][-1]
        case "convolution":
            image, weight = (torch.empty(shape, device="meta") for shape in shapes[:2])
            output = torch.convolution(image, weight, None, *values[3:9])
            return 2 * (image if values[6] else output).numel() * weight[0].numel()
        case "convolution_backward":
            positions = math.prod(shapes[1] if values[7] else shapes[0])
            return 2 * positions * math.prod(shapes[2][1:]) * sum(values[10][:2])
        case "_scaled_dot_product_flash_attention_for_cpu":
            return 2 * product_flops(shapes[0], shapes[1], causal=values[4])
        case "_scaled_dot_product_flash_attention_for_cpu_backward":
            return 5 * product_flops(shapes[1], shapes[2], causal=values[7])
        case "eqsat::attention" | "eqsat::trained_attention":
            return 2 * native_flops(shapes, causal=values[13])
        case "eqsat::attention_backward":
            return 5 * native_flops(shapes[2:], causal=values[15])
    return 0


def native_flops(shapes, causal):
    """Packed keys are shared out evenly among the sequences."""
    query, (*_, keys, width), flags = shapes[0], shapes[1], shapes[6]
    return product_flops(query, (keys // flags[0] if flags else keys, width), causal)


def product_flops(query, key, causal):
    return 2 * math.prod(query) * key[-2] // (2 if causal else 1)
