"""The adapters' term in a TensorRT graph: two products, whose matrices are inputs of the engine.

All slots lie side by side in A and B. A row is multiplied by all of A, and keeps only its own slot's columns. So a
batch can mix adapters, and the shapes never change.
"""

from __future__ import annotations

import numpy as np

from ...runtime.backends.step import adapter_matrix_names
from ..graph.adapter_room import AdapterRoom
from ..graph.target import Target
from ..model.matrix import Matrix
from .tensorrt_products import Products


def adapter_term(target: Target, products: Products, room: AdapterRoom, x: str, matrix: Matrix) -> str:
    """(x A') B', with each row's own adapter, or zeros."""
    writer, index = target.writer, room.add_site(matrix)
    site = room.sites[index]
    owners = np.repeat(np.arange(room.limits.max_loras), site.slot_rank(room.limits.max_rank))
    a_name, b_name = adapter_matrix_names(index)
    a = writer.input(a_name, target.activation_type, [len(owners), site.inputs])
    b = writer.input(b_name, target.activation_type, [site.outputs, len(owners)])
    is_own = writer.op("Equal", writer.reshape(room.ids, -1, 1), writer.constant([owners], np.int32))
    # Not a multiplication by the mask, which would turn an overflow in another adapter's columns into NaN.
    projected = writer.op("Where", is_own, products.gemm(x, a), target.scalar(0))
    return products.gemm(projected, b)
