"""Saying so when a run's result is not one device's."""

from typing import Literal

from lightning.pytorch.utilities import rank_zero_warn

Cause = Literal["loss", "batchnorm", "state", "logging", "padding"]


class Differences:
    """What is known so far. Each message is printed once, and the report gets one entry for each cause."""

    def __init__(self) -> None:
        self._messages: dict[Cause, dict[str, str]] = {}

    def note(self, cause: Cause, message: str, about: str = "") -> None:
        """`about` tells apart the messages of one cause, such as those for two logged keys."""
        if about not in (known := self._messages.setdefault(cause, {})):
            known[about] = message
            rank_zero_warn(f"DPX: the result differs from one device's ({cause}). {message}")

    def for_report(self) -> list[dict[str, str]]:
        return [
            {"cause": cause, "message": " ".join(list(known.values())[:8])} for cause, known in self._messages.items()
        ]
