"""How far a call has come, and a status line that shows it."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """Bytes of tensor data moved so far and in all, and the seconds since the call was accepted."""

    sent: int
    to_send: int
    received: int
    to_receive: int
    seconds: float

    @property
    def fraction(self) -> float:
        """From 0 to 1. Each direction counts for half, however many bytes it has."""
        up = self.sent / self.to_send if self.to_send else 1
        down = self.received / self.to_receive if self.to_receive else 1
        return (up + down) / 2

    @property
    def seconds_left(self) -> float | None:
        """Estimated from the pace of the results, so None until the first arrives."""
        return self.seconds * (self.to_receive / self.received - 1) if self.received else None


class StatusLine:
    """Rewrites one line of standard error, five times a second at most."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shown_at: float | None = None

    def __call__(self, progress: Progress) -> None:
        recent = self._shown_at is not None and 0 <= progress.seconds - self._shown_at < 0.2
        if recent and progress.fraction < 1:
            return
        self._shown_at = progress.seconds
        left = "" if progress.seconds_left is None else f", {progress.seconds_left:.0f} s left"
        line = f"{self._name}: {progress.fraction:.0%}{left}"
        print(f"\r{line:<{len(self._name) + 24}}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._shown_at is not None:
            self._shown_at = None
            print(file=sys.stderr)
