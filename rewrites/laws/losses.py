"""The ways in which a law of the reals can fail in floating point. Each rule declares its own."""

from enum import Flag, auto


class Loss(Flag):
    NONE = 0
    CANCELLATION = auto()
    """It rounds values that may be far larger than any that the program rounds."""
    RANGE = auto()
    """It makes products or sums of its own, which may overflow or underflow."""
    HALF_RANGE = auto()
    """It scales a value by a factor that the program applies later. Only float16 has no room."""
    ACCUMULATION = auto()
    """It rounds partial sums or factors that a half-precision kernel holds in float32."""
    GRADIENT_SUM = auto()
    """It moves a gather or a broadcast, whose backward adds up gradients, across an operator."""
    ANY = CANCELLATION | RANGE | HALF_RANGE | ACCUMULATION | GRADIENT_SUM

    def __str__(self) -> str:
        return ", ".join(str(each.name).lower().replace("_", " ") for each in self)
