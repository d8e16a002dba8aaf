"""The places of a sort's first or last few elements, exactly as the sort gives them."""

import torch
from torch import Tensor


def _top_places(x: Tensor, count: int, descending: bool, stable: bool, last: bool) -> Tensor:
    """Along the second of three dimensions. Only the sort itself knows its order among ties."""
    length = x.size(1)
    values, places = x.topk(min(count + 1, length), 1, largest=descending != last)
    result = _result(x, count).copy_(places[:, :count].flip(1) if last else places[:, :count])
    tied = ~(values.diff(dim=1).abs() > 0).all((1, 2))  # or with a NaN
    if tied.any():
        places = x[tied].sort(dim=1, descending=descending, stable=stable).indices
        result[tied] = places.narrow(1, length - count if last else 0, count)
    return result


def _result(x: Tensor, count: int, *_: bool) -> Tensor:
    return x.new_empty(x.size(0), count, x.size(2), dtype=torch.int64)


_NAME = "eqsat::top_places"
torch.library.define(_NAME, torch.library.infer_schema(_top_places, mutates_args=()))
torch.library.impl(_NAME, "cpu", _top_places)
torch.library.register_fake(_NAME, _result)
