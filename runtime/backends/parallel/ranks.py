"""What a rank's backend knows of the other ranks while it loads."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, TypeVar

Value = TypeVar("Value")


class Ranks:
    """This class is the only rank of a model that is not split. `Leader` and `Follower` are for one that is.

    `exchange`, `first` and `led` are collective: every rank must call them, in the same order.
    """

    rank = 0
    size = 1
    memory_file: int | None = None
    """The descriptor of a file in memory that all ranks have open. It starts empty, and has no name to clean up."""

    def exchange(self, value: Value) -> list[Value]:
        """Every rank's value, in the order of the ranks."""
        return [value]

    def first(self, value: Value) -> Value:
        """Rank 0's value."""
        return self.exchange(value)[0]

    def led(self, decide: Callable[[Callable[..., Any]], Value], work: Callable[..., Any]) -> Value:
        """Rank 0's `decide(work)`. Each call that it makes to `work` is made on every rank."""
        return decide(work)

    def on_end(self, stop_waiting: Callable[[], None]) -> None:
        """If the other ranks go, this is called from any thread, to free a call that waits for them."""

    @contextlib.contextmanager
    def limited(self, seconds: float, message: str) -> Iterator[None]:
        """If rank 0 stays inside for longer, all ranks are ended, and it raises a DeviceError with the message."""
        yield


ALONE = Ranks()
