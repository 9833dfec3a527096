"""Logits that stay on the device. Draws are answered there, and only the answers are copied back."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Callable, Iterator

import numpy as np

from ....trt_plugins.cubins import Cubins
from ....trt_plugins.driver import Device
from ...sampling.draws import DRAW, EDIT, RANKED, Drawn, Draws, mask_bytes, most_draws
from ...sampling.params import MAX_CHOICES, MAX_LOGPROBS
from ..step import FIRST_PLACEHOLDER
from .errors import translated
from .staging import Mirror

if TYPE_CHECKING:
    from numpy.typing import NDArray

_RESULT = np.dtype([("token_id", "<i4"), ("logprob", "<f4")])
_SCRATCH_ROWS = 3
# Room for this many distinct tokens in the average context. A step with more takes several launches.
_EDITS_PER_ROW = 8192


class DeviceLogits:
    def __init__(
        self,
        device: Device,
        cubins: Cubins,
        vocab_size: int,
        token_count: int,
        max_rows: int,
        output_rows: int = 0,
    ) -> None:
        """At most `max_rows` are drawn from. A model that pools may write more, up to `output_rows`."""
        self._device = device
        self._draw_tokens = cubins.load("draw_tokens")
        self._feed_tokens = cubins.load("feed_tokens")
        self._host_rows = self._pinned(1, vocab_size)
        self._output_rows = output_rows or max_rows
        self.address = device.allocate(self._output_rows * self._host_rows.nbytes)

        draws = most_draws(max_rows)
        self._records = Mirror(device, draws, DRAW)
        self._edits = Mirror(device, max(token_count, max_rows * min(token_count, _EDITS_PER_ROW)), EDIT)
        self._masks = Mirror(device, max_rows * mask_bytes(token_count), np.uint8)
        self._results = Mirror(device, draws, _RESULT)
        self._ranked = Mirror(device, draws * max(MAX_CHOICES, MAX_LOGPROBS), RANKED)
        self._answered = device.create_event()
        # One program fills a multiprocessor, so any more would only need more scratch.
        self._programs = min(draws, device.multiprocessors)
        self._arguments: dict[str, float] = {
            "logits": self.address,
            "draws": self._records.address,
            "edits": self._edits.address,
            "masks": self._masks.address,
            "scratch": device.allocate(self._programs * _SCRATCH_ROWS * 4 * token_count),
            "results": self._results.address,
            "ranked": self._ranked.address,
            "vocab_size": vocab_size,
            "token_count": token_count,
            "first_placeholder": FIRST_PLACEHOLDER,
        }

    def draw(self, draws: Draws) -> Callable[[], Drawn]:
        count = len(draws.records)
        with translated(self._device):
            self._masks.send(np.frombuffer(draws.masks, np.uint8))
            for first, end in self._launches(draws.records):
                if first:
                    self._device.synchronize()  # the last launch's buffers are about to be written again
                self._launch(draws, first, end)
            self._results.download(count)
            if draws.most_ranked:
                self._ranked.download(count * draws.most_ranked)
            self._device.record(self._answered)
        return partial(self._wait, count, draws.most_ranked)

    def row(self, index: int) -> NDArray[np.float32]:
        return self._download(index, 1)[0]

    def rows(self, count: int) -> NDArray[np.float32]:
        if count > len(self._host_rows):
            self._host_rows = self._pinned(self._output_rows, self._host_rows.shape[1])
        return self._download(0, count) if count else self._host_rows[:0]

    def feed(self, token_ids: int, tokens: int) -> None:
        """Replaces the placeholders at the address `token_ids` by the last draws' tokens."""
        programs = -(-tokens // self._feed_tokens.constants["CHUNK"])
        arguments = {**self._arguments, "token_ids": token_ids, "tokens": tokens}
        self._feed_tokens.launch((programs, 1, 1), self._device.stream, arguments)

    def _pinned(self, rows: int, width: int) -> NDArray[np.float32]:
        with translated(self._device):
            return np.frombuffer(self._device.allocate_pinned(4 * rows * width), np.float32).reshape(
                rows, width
            )

    def _download(self, first: int, count: int) -> NDArray[np.float32]:
        rows = self._host_rows[:count]
        with translated(self._device):
            self._device.download(rows.ctypes.data, self.address + first * rows[0].nbytes, rows.nbytes)
            self._device.synchronize()
        return rows

    def _launches(self, records: NDArray[np.void]) -> Iterator[tuple[int, int]]:
        """Runs of draws whose edits fit in the buffer together."""
        ends = records["first_edit"] + records["edit_count"]
        first = 0
        while first < len(records):
            end = int(ends.searchsorted(records["first_edit"][first] + len(self._edits.host), side="right"))
            yield first, end
            first = end

    def _launch(self, draws: Draws, first: int, end: int) -> None:
        records = draws.records[:end].copy()
        skipped = int(records["first_edit"][first])
        records["first_edit"] -= skipped
        self._records.send(records)
        edit_count = int(records["first_edit"][-1] + records["edit_count"][-1])
        self._edits.send(np.frombuffer(draws.edits, EDIT)[skipped : skipped + edit_count])
        arguments = {
            **self._arguments,
            "first_draw": first,
            "end_draw": end,
            "most_ranked": draws.most_ranked,
        }
        self._draw_tokens.launch((min(end - first, self._programs), 1, 1), self._device.stream, arguments)

    def _wait(self, count: int, most_ranked: int) -> Drawn:
        with translated(self._device):
            self._device.make_current()
            self._device.wait(self._answered)
        results = self._results.host[:count]
        ranked = self._ranked.host[: count * most_ranked].reshape(count, most_ranked).copy()
        return Drawn(results["token_id"].tolist(), results["logprob"].tolist(), ranked)
