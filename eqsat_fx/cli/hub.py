"""`hf:NAME`: a `transformers` model from the Hugging Face hub or a folder, with made-up inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from eqsat_fx.cli.model import Model
from eqsat_fx.cli.terminal import Failure, brief


def load(name: str, batch_size: int, length: int) -> Model:
    try:
        import transformers
    except ImportError as error:
        raise Failure(f"{name}: needs transformers. Install 'eqsat-fx[models]'.") from error
    transformers.logging.disable_progress_bar()
    source = name.removeprefix("hf:")
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        saved_as = next(iter(config.architectures or ()), "AutoModel")
        model = getattr(transformers, saved_as, transformers.AutoModel).from_pretrained(source)
    except (OSError, ValueError) as error:
        raise Failure(
            f"{name}: cannot be loaded ({brief(error)}). Check the name, or give a model's folder."
        ) from error
    model.eval().config.use_cache = False
    model.register_forward_hook(_plain_output)
    inputs = _inputs(name, model, batch_size, length)
    free = torch.export.Dim.AUTO
    sizes = {key: {0: free} if x.dim() > 2 else {0: free, 1: free} for key, x in inputs.items()}
    return Model(name, model, ((), inputs), sizes)


def _plain_output(
    module: nn.Module, args: object, output: Mapping[str, object]
) -> dict[str, Tensor]:
    """A program that returns one of `transformers`' own types does not load without it."""
    return {key: x for key, x in output.items() if isinstance(x, Tensor)}


def _inputs(name: str, model: Any, batch_size: int, length: int) -> dict[str, Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        shape = (batch_size, getattr(config, "num_channels", 3), *sides)
        return {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}
    if model.main_input_name != "input_ids" or not hasattr(config, "vocab_size"):
        raise Failure(f"{name}: takes neither text alone nor images. Write a factory for it.")
    if length > getattr(config, "max_position_embeddings", length) > 0:
        raise Failure(
            f"{name}: takes at most {config.max_position_embeddings} tokens. Lower --length."
        )

    def tokens() -> Tensor:
        return torch.randint(config.vocab_size, (batch_size, length), generator=generator)

    mask = torch.ones(batch_size, length, dtype=torch.long)
    mask[-1, length - length // 4 :] = 0  # so that the check sees padding
    inputs = {"input_ids": tokens(), "attention_mask": mask}
    return inputs | ({"decoder_input_ids": tokens()} if config.is_encoder_decoder else {})
