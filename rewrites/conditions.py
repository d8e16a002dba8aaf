"""How a rule declines, and for which of three reasons.

Each message completes the sentence "Not applied because ...", and users see it.
"""

REFUSED = 'it could lose accuracy, which numerics="fast" allows'


class Refusal(Exception):  # noqa: N818
    """A condition failed."""


class Miss(Refusal):
    """A user's pattern differs from the program at `term`, after `progress` places that agree."""

    def __init__(self, reason: str, term: object, progress: int) -> None:
        super().__init__(reason)
        self.term, self.progress = term, progress


class Unprofitable(Refusal):
    """The law holds here, but extraction would not choose its result."""


def require(condition: object, otherwise: str) -> None:
    """A term can be built, or a call translated, only under this condition."""
    if not condition:
        raise Refusal(otherwise)


def where(condition: object, otherwise: str) -> None:
    """The law is true only under this condition."""
    require(condition, otherwise)


def worth(condition: object, otherwise: str) -> None:
    """The law can pay only under this condition, which may read size hints and the target."""
    if not condition:
        _pass_over(otherwise)


def bounded(condition: object, otherwise: str) -> None:
    """Without this condition the law would feed on its own results, or list too many."""
    require(condition, otherwise)


def _pass_over(reason: str) -> None:
    """The tests do without this, which shows that no law's truth rests on `worth`."""
    raise Unprofitable(reason)
