"""The engines of all the served models, for the parts of the server that do not know a request's model."""

from __future__ import annotations

from typing import Sequence

from .client import EngineClient


class EngineGroup:
    """The server stands or falls as one, so that whatever restarts it sees any engine's failure."""

    def __init__(self, engines: Sequence[EngineClient]) -> None:
        self._engines = engines

    async def connect(self) -> None:
        for engine in self._engines:
            await engine.connect()

    def close(self) -> None:
        for engine in self._engines:
            engine.close()

    @property
    def failure(self) -> str | None:
        return next((engine.failure for engine in self._engines if engine.failure), None)

    @property
    def stalled_seconds(self) -> float:
        """The longest silence that is past its engine's --step-timeout, or 0."""
        return max((engine.silent_seconds for engine in self._engines if engine.is_stalled), default=0)

    @property
    def room(self) -> int:
        """How many more jobs may run or wait. One full queue takes no room from the others."""
        return sum(max(engine.room, 0) for engine in self._engines)

    def check_for_hang(self) -> None:
        for engine in self._engines:
            engine.check_for_hang()

    def fail_all(self, message: str) -> None:
        for engine in self._engines:
            engine.fail_all(engine.failure or message)
