"""Fits an adapter's matrices to the sites of one rank's graph."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Mapping

import numpy as np

from ..bundle.adapter_sites import AdapterSites, Site, unpacked_indices
from ..errors import EngineboxError
from ..options import Adapter
from ..util.tensor_names import plain_name
from .adapters import about_adapter
from .peft_config import MERGE
from .peft_weights import Factors, read_factors

if TYPE_CHECKING:
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)

# The first that is found in a module's name explains why it has no site.
_REFUSED = {
    r"\bexperts\b|block_sparse_moe\.(input|output)_linear": f"routed experts. {MERGE}",
    r"lm_head|embed_out": f"the LM head. {MERGE}",
    r"vision|multi_modal": f"the vision tower. {MERGE} Or serve only text, with --language-model-only.",
}


def fitted(adapter: Adapter, graph: AdapterSites) -> list[Factors]:
    """For each site. One that the adapter leaves alone gets a rank of 0."""
    with about_adapter(adapter.name):
        factors = {plain_name(name): pair for name, pair in read_factors(Path(adapter.folder)).items()}
        unused = [name for name in factors if re.fullmatch(graph.ignored, f"{name}.weight")]
        if len(unused) == len(factors):
            raise EngineboxError(
                f"It changes only modules that the bundle does not run, such as {unused[0]}."
            )
        _check_modules({name: factors[name] for name in factors if name not in unused}, graph.shapes)
    if unused:
        logger.info(
            "%d modules of the adapter %s, such as %s, have no effect: the bundle does not run them.",
            len(unused),
            adapter.name,
            unused[0],
        )
    return [_for_site(site, factors) for site in graph.sites]


def _check_modules(factors: Mapping[str, Factors], shapes: Mapping[str, tuple[int, int]]) -> None:
    way_out = "Check that it was trained on this model."
    for name, (a, b) in factors.items():
        if name not in shapes:
            for pattern, what in _REFUSED.items():
                if re.search(pattern, name):
                    raise EngineboxError(f"It changes {name}, but an adapter cannot change {what}")
            raise EngineboxError(f"It changes {name}, which is no linear layer of this model. {way_out}")
        shape = b.shape[0], a.shape[1]
        if shape != shapes[name]:
            raise EngineboxError(
                f"Its {name} has shape {shape}, and the model's has {shapes[name]}. {way_out}"
            )


def _for_site(site: Site, factors: Mapping[str, Factors]) -> Factors:
    """The modules' ranks lie side by side, and each one's `b` is zero for the outputs of the others."""
    a = [np.zeros((0, site.inputs), np.float32)]
    b = [np.zeros((site.outputs, 0), np.float32)]
    for module in site.modules:
        if module.name in factors:
            a.append(_rows_or_zeros(factors[module.name].a.T, module.columns).T)
            b.append(_rows_or_zeros(factors[module.name].b, module.rows))
    return Factors(np.concatenate(a), np.concatenate(b, axis=1))


def _rows_or_zeros(matrix: NDArray[np.float32], packed: bytes) -> NDArray[np.float32]:
    indices = unpacked_indices(packed)
    rows = matrix[indices]
    rows[indices < 0] = 0
    return rows
