"""How a law says that its condition does not hold."""


class Refusal(Exception):  # noqa: N818
    """A condition failed. The message completes the sentence "Not applied because ..."."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)
