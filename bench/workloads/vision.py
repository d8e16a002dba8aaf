"""Convolutional models in their published configurations, with random weights.

Each entry returns (model, args). The libraries are imported only for the model that is built.
"""

from importlib.util import find_spec

import torch


class Output(torch.nn.Module):
    """The first output of a model that gives several."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def segformer_b0():
    import transformers as hf

    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150))
    return Output(model).eval(), (torch.randn(1, 3, 512, 512),)


def from_timm(name):
    """Its norms get the statistics of a batch, as training would leave them."""
    import timm

    model, x = timm.create_model(name), torch.randn(4, 3, 224, 224)
    for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
    with torch.no_grad():
        model(x)
    return model.eval(), (x[:1],)


def repvgg_a0():
    return from_timm("repvgg_a0")


def mobileone_s0():
    return from_timm("mobileone_s0")


def vae_decoder():
    """Stable Diffusion's, for an image of 256 x 256."""
    from diffusers import AutoencoderKL

    blocks = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    kinds = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    return AutoencoderKL(**blocks, **kinds).decoder.eval(), (torch.randn(1, 4, 32, 32),)


# timm needs a torchvision that was built for the installed torch, so `make bench` leaves it to you.
_FROM_TIMM = (repvgg_a0, mobileone_s0) if find_spec("timm") else ()
CASES = {make.__name__: make for make in (segformer_b0, vae_decoder, *_FROM_TIMM)}
