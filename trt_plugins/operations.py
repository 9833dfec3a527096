"""What sets one plugin apart from another. Each takes rows of 16-bit activations first, and returns such rows."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from .delta_net import DeltaNetBatch
from .experts import Routed
from .host import EngineRun
from .interface import (
    ALL_REDUCE_PLUGIN_NAME,
    DELTA_NET_PLUGIN_NAME,
    EXPERTS_PLUGIN_NAME,
    PLUGIN_NAME,
    PRODUCT_PLUGIN_NAME,
    AllReduceAttributes,
    DeltaNetAttributes,
    ExpertsAttributes,
    LayerAttributes,
    ProductAttributes,
)
from .packed_products import Operands
from .paged_attention import Batch

_CONTEXT_LENS, _BLOCK_TABLES, _POSITION_TERMS, _SINKS = 3, 4, 5, 6
_ROW_SCALES = 3
_GAINS = 2
_DELTA_NET_WEIGHTS = 1, 2, 3


class Operation(NamedTuple):
    name: str
    attributes: type
    """A dataclass of integers and floats."""
    float_inputs: tuple[int, ...]
    """Which inputs are float32. Those that are neither these nor activations are int32."""
    width: Callable[[Any], int] | None
    """Of the output, given the attributes. With None it is that of the first input."""
    enqueue: Callable[[EngineRun, Any, Any, list[int], int, int], bool]
    """Returns False, having done nothing, if the run did not lend it what it needs."""
    activation_inputs: tuple[int, ...] = ()
    """Which further inputs have the type of the first."""


def _attend(
    run: EngineRun, layer: LayerAttributes, described: Any, inputs: list[int], output: int, stream: int
) -> bool:
    if run.attention is None:
        return False
    qkv, slots, query_starts, context_lens, block_tables = inputs[:_POSITION_TERMS]
    batch = Batch(
        qkv=qkv,
        slots=slots,
        query_starts=query_starts,
        context_lens=context_lens,
        block_tables=block_tables,
        position_terms=inputs[_POSITION_TERMS] if layer.sinks_input > _POSITION_TERMS else 0,
        output=output,
        tokens=described[0].dims[0],
        sequences=described[_CONTEXT_LENS].dims[0],
        table_width=described[_BLOCK_TABLES].dims[1],
        sinks=inputs[-1] if len(inputs) > layer.sinks_input else 0,
        writes=described[0].dims[1] > layer.num_heads * layer.head_dim,
    )
    run.attention.enqueue(layer, batch, stream)
    run.layers += 1
    return True


def _multiply(
    run: EngineRun, product: ProductAttributes, described: Any, inputs: list[int], output: int, stream: int
) -> bool:
    products = run.launchers.get(PRODUCT_PLUGIN_NAME)
    if products is None:
        return False
    x, codes, scales, row_scales = inputs
    products.enqueue(product, Operands(x, codes, scales, row_scales, output, described[0].dims[0]), stream)
    return True


def _all_reduce(
    run: EngineRun, _: AllReduceAttributes, described: Any, inputs: list[int], output: int, stream: int
) -> bool:
    communicator = run.launchers.get(ALL_REDUCE_PLUGIN_NAME)
    if communicator is None:
        return False
    x = described[0]
    communicator.all_reduce(inputs[0], output, x.dims[0] * x.dims[1], x.type.name == "BF16", stream)
    return True


def _mix_experts(
    run: EngineRun, node: ExpertsAttributes, described: Any, inputs: list[int], output: int, stream: int
) -> bool:
    experts = run.launchers.get(EXPERTS_PLUGIN_NAME)
    if experts is None:
        return False
    x, expert_ids, gains = inputs
    experts.enqueue(node.layer, Routed(x, expert_ids, gains, output, described[0].dims[0]), stream)
    return True


def _recur(
    run: EngineRun, layer: DeltaNetAttributes, described: Any, inputs: list[int], output: int, stream: int
) -> bool:
    step = run.attention
    if step is None:
        return False
    projected, convolution, decay, norm, query_starts, state_slots = inputs
    batch = DeltaNetBatch(
        projected=projected,
        convolution=convolution,
        decay=decay,
        norm=norm,
        query_starts=query_starts,
        state_slots=state_slots,
        states=step.states[layer.layer],
        output=output,
        tokens=described[0].dims[0],
        sequences=step.sequences,
        has_prompts=step.has_prompts,
    )
    run.launchers[DELTA_NET_PLUGIN_NAME].enqueue(layer, batch, stream)
    run.layers += 1
    return True


OPERATIONS = (
    Operation(ALL_REDUCE_PLUGIN_NAME, AllReduceAttributes, (), None, _all_reduce),
    Operation(EXPERTS_PLUGIN_NAME, ExpertsAttributes, (_GAINS,), None, _mix_experts),
    Operation(
        DELTA_NET_PLUGIN_NAME,
        DeltaNetAttributes,
        _DELTA_NET_WEIGHTS,
        lambda layer: layer.output_size,
        _recur,
    ),
    Operation(
        PLUGIN_NAME,
        LayerAttributes,
        (_POSITION_TERMS, _SINKS),
        lambda layer: layer.num_heads * layer.head_dim,
        _attend,
    ),
    Operation(
        PRODUCT_PLUGIN_NAME, ProductAttributes, (_ROW_SCALES,), lambda product: product.output_size, _multiply
    ),
)
