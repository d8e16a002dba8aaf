"""What convolutions, pools, pads and interpolations share: they map an image to pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from eqsat_fx.rewrites.conditions import Refusal, require
from eqsat_fx.rewrites.terms.axes import Axis, among, fresh, unify, union, without
from eqsat_fx.rewrites.terms.indexed import Labelled, Opened
from eqsat_fx.rewrites.terms.sizes import Shape, Size, normal


class Window(NamedTuple):
    """Along one side, pixel `i` reads the places `i * stride - padding + tap * dilation`."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, side: Size) -> Size:
        """How many pixels it gives."""
        require(self.stride == 1 or type(side) is int, "a stride divides a symbolic size")
        room = side + 2 * self.padding - self.span
        return normal(room + 1) if self.stride == 1 else room // self.stride + 1


def windows_of(rank: int, *settings: Sequence[Size]) -> tuple[Window, ...]:
    """From ATen's sizes, strides and so on, in each of which one number may stand for all."""
    require(all(type(n) is int for each in settings for n in each), "the window is symbolic")
    return tuple(map(Window, *((list(each) * rank)[:rank] for each in settings)))


@dataclass(frozen=True)
class Spatial(Labelled):
    """The first operand's coupled axes make up `image`, whose last sides become `pixels`."""

    image: Shape
    pixels: Shape

    @property
    def windows(self) -> Sequence[Window]:
        """One for each side, if one window slides along it. Otherwise none."""
        return ()

    @property
    def pads_with_zeros(self) -> bool:
        """What a window sees beyond the image counts as pixels of 0 would."""
        return False

    def sliding(self, windows: Sequence[Window], image: Shape, pixels: Shape) -> Self:
        """The same operator with other windows."""
        raise Refusal("it has no window")

    def split(self, f: Opened) -> None:
        self.dimensions(f)

    def dimensions(self, f: Opened) -> tuple[list[Axis], list[Axis]]:
        """An axis for each dimension of the image, and one for each of the pixels."""
        image, pixels = fresh(self.image), fresh(self.pixels)
        read = union(*(x.axes for x in f.operands))
        unify(among(f.coupled, f.operands[0].axes), image)
        unify(without(f.coupled, read), pixels)
        return image, pixels
