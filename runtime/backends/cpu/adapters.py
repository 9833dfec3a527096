"""All the adapters' weights, laid out as ops/matmul/adapters.h reads them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import numpy as np

from ...bundle.adapter_sites import AdapterSites
from ...bundle.bundle import ADAPTER_SITES, Bundle
from ...lora.fitting import fitted
from ...options import Adapter
from ..step import ADAPTER_IDS_NAME, ADAPTER_STRIP_WIDTH, ADAPTER_TABLE_NAME, ADAPTER_WEIGHTS_NAME, Step

if TYPE_CHECKING:
    from numpy.typing import NDArray


class HostAdapters:
    """They are all in memory at once, so a step's ids need no translation into slots."""

    def __init__(self, bundle: Bundle, adapters: Sequence[Adapter]) -> None:
        graph = AdapterSites.read(bundle.file(ADAPTER_SITES))
        self._table = np.zeros((len(adapters), len(graph.sites), 2), np.int32)
        strips = [np.zeros((0, ADAPTER_STRIP_WIDTH), np.float32)]
        end = 0
        for index, adapter in enumerate(adapters):
            for site, (a, b) in enumerate(fitted(adapter, graph)):
                self._table[index, site] = len(a), end
                strips += [_in_strips(a), _in_strips(b)]
                end += len(strips[-2]) + len(strips[-1])
        self._weights = np.concatenate(strips)
        self.size = self._weights.nbytes

    def inputs(self, step: Step) -> dict[str, NDArray[Any]]:
        return {
            ADAPTER_IDS_NAME: step.adapter_of_each_token,
            ADAPTER_TABLE_NAME: self._table,
            ADAPTER_WEIGHTS_NAME: self._weights,
        }


def _in_strips(matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    """From [outputs, inputs] to [strips * inputs, 16]."""
    width = ADAPTER_STRIP_WIDTH
    padded = np.pad(matrix, ((0, -len(matrix) % width), (0, 0)))
    return padded.reshape(len(padded) // width, width, matrix.shape[1]).swapaxes(1, 2).reshape(-1, width)
