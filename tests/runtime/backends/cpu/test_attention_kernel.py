"""The CPU's PagedAttention alone, beside dense attention in float64."""

from dataclasses import dataclass

import numpy as np
import pytest

from enginebox.export.graph.onnx_writer import OnnxWriter
from enginebox.export.targets.cpu import CpuTarget
from enginebox.runtime.backends.cpu.library import supported_instruction_sets
from enginebox.runtime.backends.cpu.pool import Pools
from enginebox.runtime.backends.cpu.session import Session
from enginebox.runtime.backends.kv_layout import kv_layout
from enginebox.runtime.bundle.manifest import BLOCK_SIZE, Geometry, blocks_for

pytestmark = pytest.mark.parametrize("instruction_set", supported_instruction_sets())

LENGTH = 400  # a piece of two spans, and then a span and part of another
TOLERANCES = {"int16": 1.5e-3, "float16": 4e-3, "float32": 1e-5}
INDICES = {"slots": ["t"], "query_starts": ["s"], "context_lens": ["c"], "block_tables": ["c", "m"]}

random = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int = 0
    alibi: int = 0
    soft_cap: float = 0.0
    sinks: tuple[float, ...] = ()

    @property
    def slopes(self):
        return 0.5 ** np.arange(1, self.num_heads + 1, dtype=np.float32)

    def random_qkv(self):
        return random.normal(size=(LENGTH, self.num_heads + 2 * self.num_kv_heads, self.head_dim))

    def dense(self, qkv):
        queries, *cached = np.split(qkv, [self.num_heads, self.num_heads + self.num_kv_heads], axis=1)
        keys, values = (each.repeat(self.num_heads // self.num_kv_heads, 1).swapaxes(0, 1) for each in cached)
        scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * self.head_dim**-0.5
        if self.soft_cap:
            scores = np.tanh(scores / self.soft_cap) * self.soft_cap
        distances = np.subtract.outer(range(LENGTH), range(LENGTH))
        scores -= self.alibi * self.slopes[:, None, None] * distances
        scores[:, (distances < 0) | (distances >= (self.window or LENGTH))] = -np.inf
        sinks = np.reshape(self.sinks or -np.inf, (-1, 1, 1))
        log_totals = np.logaddexp(np.logaddexp.reduce(scores, -1, keepdims=True), sinks)
        return (np.exp(scores - log_totals) @ values).swapaxes(0, 1).reshape(LENGTH, -1)


@pytest.fixture
def attend(tmp_path, instruction_set):
    """Runs one sequence in chunks of the sizes given, over shuffled blocks that start out full of NaN."""

    def run(case, dtype, qkv, sizes, threads=2):
        with (tmp_path / "weights").open("wb") as weights:
            writer = OnnxWriter(weights)
            inputs = [writer.input("qkv", np.float32, ["t", "w"])]
            inputs += [writer.input(name, np.int32, shape) for name, shape in INDICES.items()]
            fixed = {"layer": 0, "rotary_dim": 0, "rotary_gain": 1.0, "scale": case.head_dim**-0.5}
            target = CpuTarget(writer, None, is_float32=False)
            attributes = {name: value for name, value in vars(case).items() if name != "sinks"}
            sinks = writer.constant(case.sinks, np.float32) if case.sinks else None
            target.attention([*inputs, writer.constant(case.slopes, np.float32)], attributes | fixed, sinks)
        writer.save(tmp_path / "graph.onnx", "y", ["t", "width"])
        session = Session(tmp_path / "graph.onnx", tmp_path / "weights", instruction_set, threads)

        geometry = Geometry(1, case.num_heads, case.num_kv_heads, case.head_dim, 1, LENGTH, cache_groups=True)
        table = random.permutation(blocks_for(LENGTH)).astype(np.int32)
        pools = Pools(geometry, kv_layout(geometry), dtype, len(table), 0)
        pools.kv.view(np.uint8)[...] = 0xFF
        results = []
        for at in np.split(np.arange(LENGTH, dtype=np.int32), np.cumsum(np.resize(sizes, LENGTH))):
            if not len(at):
                break
            feed = {
                "qkv": qkv[at].reshape(len(at), -1).astype(np.float32),
                "slots": table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE,
                "query_starts": np.int32([0, len(at)]),
                "context_lens": at[-1:] + 1,
                "block_tables": table[None],
                **pools.inputs,
            }
            results.append(session.run(feed))
        return np.concatenate(results)

    return run


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "case",
    [
        Case(6, 2, 64),
        Case(2, 2, 8, alibi=1),
        Case(7, 1, 88, window=37),
        Case(2, 1, 512, 150, soft_cap=1.5, sinks=(-2, 6)),
    ],
)
def test_it_equals_dense_attention_in_any_chunks(attend, case, dtype):
    qkv = case.random_qkv()
    whole = attend(case, dtype, qkv, [LENGTH], threads=1)  # only with more is a context split
    np.testing.assert_allclose(whole, case.dense(qkv), rtol=0, atol=TOLERANCES[dtype])
    for sizes in ([1], [2, 3, 127, 5, 17]):
        np.testing.assert_array_equal(attend(case, dtype, qkv, sizes), whole)


@pytest.mark.parametrize("value", [-1e12, 1e-9, 0])
def test_integers_do_not_overflow_where_all_keys_and_values_line_up(attend, value):
    case = Case(2, 1, 512)
    qkv = np.ones_like(case.random_qkv())
    qkv[:, -1] = value
    np.testing.assert_allclose(attend(case, "int16", qkv, [LENGTH]), value, rtol=1e-3)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("head", [1, 2], ids=["key", "value"])
def test_nan_reaches_just_the_rows_that_see_it(attend, dtype, head):
    case = Case(1, 1, 16, window=20)
    qkv = case.random_qkv()
    qkv[:, 0], qkv[200, 1] = 5, -5  # it weighs next to nothing
    qkv[200, head, 3] = np.nan
    for sizes in ([1], [LENGTH]):
        spoilt = np.isnan(attend(case, dtype, qkv, sizes)).any(axis=1)
        assert np.flatnonzero(spoilt).tolist() == list(range(200, 220))
