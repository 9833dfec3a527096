"""Makes room in a graph for LoRA adapters, and notes which of the checkpoint's modules each product holds."""

from __future__ import annotations

import numpy as np

from ...runtime.backends.step import ADAPTER_IDS_NAME
from ...runtime.bundle.adapter_sites import Site, SiteModule, packed_indices
from ...runtime.bundle.manifest import LoraRoom
from ..model.matrix import Matrix
from ..tensors import Array
from .onnx_writer import OnnxWriter


class AdapterRoom:
    def __init__(self, writer: OnnxWriter, limits: LoraRoom) -> None:
        self.limits = limits
        self.sites: list[Site] = []
        self.shapes: dict[str, tuple[int, int]] = {}
        self.ids = writer.input(ADAPTER_IDS_NAME, np.int32, ["tokens"])
        """The adapter of each row that the graph computes by now."""
        self._writer = writer

    def keep_logit_rows(self) -> None:
        if self.ids == ADAPTER_IDS_NAME:
            self.ids = self._writer.op("Gather", self.ids, "logit_rows", axis=0)

    def add_site(self, matrix: Matrix, rows: Array | None = None) -> int:
        """The site's inputs are those of `Target.columns_for`, and its outputs are these rows of the matrix."""
        rows = np.arange(matrix.outputs) if rows is None else rows
        modules = []
        for origin in matrix.origins:
            columns = origin.columns
            if matrix.sources is not None:
                columns = np.append(-1, columns)[matrix.sources]
            indices = packed_indices(origin.rows[rows]), packed_indices(columns)
            modules.append(SiteModule(origin.module, *indices))
            self.shapes[origin.module] = origin.shape
        self.sites.append(Site(len(rows), matrix.inputs, modules))
        return len(self.sites) - 1
