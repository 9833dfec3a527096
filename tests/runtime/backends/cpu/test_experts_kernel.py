"""The Route and Experts operators by themselves, beside NumPy and beside routing in standard operations."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from enginebox.export.checkpoint.expert_weights import Router
from enginebox.export.graph.onnx_writer import OnnxWriter
from enginebox.export.graph.routing import choose_experts
from enginebox.export.model.matrix import Matrix
from enginebox.export.model.spec import Experts, Routing, SwigluClamp
from enginebox.export.quantization.rounding import Quantizer
from enginebox.export.targets.cpu import CpuTarget
from enginebox.export.verify.reference_experts import mixture
from enginebox.runtime.backends.cpu.library import supported_instruction_sets
from enginebox.runtime.backends.cpu.session import Session

pytestmark = pytest.mark.parametrize("instruction_set", supported_instruction_sets())

WIDTH, SIZE, TOP_K = 80, 48, 3
INPUTS = {"x": np.float32, "ids": np.int32, "gains": np.float32}

random = np.random.default_rng(0)


@pytest.fixture
def compiled(tmp_path, instruction_set):
    """Makes a function of the graph that `emit(target, *inputs)` writes, for the first of INPUTS."""

    def compile_(emit, input_count, threads=2):
        names = list(INPUTS)[:input_count]
        with (tmp_path / "weights").open("wb") as weights:
            writer = OnnxWriter(weights)
            inputs = [writer.input(name, INPUTS[name], ["rows", f"{name}_columns"]) for name in names]
            emit(CpuTarget(writer, None, is_float32=False), *inputs)
        writer.save(tmp_path / "graph.onnx", "y", ["rows", "width"])
        session = Session(tmp_path / "graph.onnx", tmp_path / "weights", instruction_set, threads)
        return lambda *values: session.run(dict(zip(names, values, strict=True)))

    return compile_


def routed(compiled, router, logits, in_standard_operations=False):
    """The chosen experts and their gains."""

    def emit(target, x):
        writer = target.writer
        if in_standard_operations:
            ids, gains = choose_experts(writer, x, router)
        else:
            ids, gains = target.route(x, router, None)
        writer.op("Concat", writer.cast(ids, np.float32), gains, axis=1)

    return np.split(compiled(emit, 1)(logits.astype(np.float32)), 2, axis=1)


def router_of(routing, count):
    """Its logits are its inputs."""
    vector = random.uniform(-1, 1, count).astype(np.float32) if routing.correction_bias else None
    return Router(routing, Matrix("router", np.eye(count, dtype=np.float32)), vector, vector)


@pytest.mark.parametrize(
    ("routing", "count"),
    [
        (Routing(top_k=8), 32),
        (Routing(top_k=5, renormalise=False), 5),
        (Routing(top_k=4, scoring="sigmoid", correction_bias=True, groups=7, top_groups=2), 35),
    ],
)
def test_route_chooses_as_standard_operations_do(compiled, routing, count):
    router, logits = router_of(routing, count), random.normal(size=(50, count))
    logits[0] = 1  # of equals, the lower number wins
    ids, gains = routed(compiled, router, logits)
    expected_ids, expected_gains = routed(compiled, router, logits, in_standard_operations=True)
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(gains, expected_gains, rtol=1e-4)


def test_a_row_of_nan_chooses_experts_that_exist_and_stays_nan(compiled):
    ids, gains = routed(compiled, router_of(Routing(top_k=2), 6), np.full((1, 6), np.nan))
    assert ids.tolist() == [[0, 1]] and np.isnan(gains).all()


def in_each_format(outputs, inputs):
    """One matrix for each expert. The last is NaN, and no row chooses it."""

    def plain(dtype):
        values = random.normal(size=(outputs, inputs)) / np.sqrt(inputs)
        return Matrix("w", values.astype(dtype), random.normal(size=outputs).astype(np.float32))

    quantizers = [Quantizer(code, 16, "float16", False) for code in ("int4", "int8", "fp8")]
    return [
        *map(plain, (np.float32, np.float16, ml_dtypes.bfloat16)),
        *(quantizer.layer(plain(np.float32)) for quantizer in quantizers),
        Matrix("w", np.full((outputs, inputs), np.nan, np.float32)),
    ]


GATE_UP, DOWN = in_each_format(2 * SIZE, WIDTH), in_each_format(WIDTH, SIZE)


def experts_operator(compiled, clamp=None, threads=2):
    experts = Experts(
        count=len(DOWN), size=SIZE, activation="silu", routing=Routing(top_k=TOP_K), clamp=clamp
    )
    weights = SimpleNamespace(
        name="experts", hidden_size=WIDTH, experts=experts, gate_up=GATE_UP.__getitem__, down=DOWN.__getitem__
    )
    return compiled(lambda target, x, ids, gains: target.experts(x, ids, gains, weights, None, x), 3, threads)


def batch(rows):
    ids = np.argsort(random.random((rows, len(DOWN) - 1)))[:, :TOP_K].astype(np.int32)
    return random.normal(size=(rows, WIDTH)).astype(np.float32), ids, random.random(ids.shape, np.float32)


def projection(matrices):
    return lambda expert, x: x @ matrices[expert].widened("float32").values.T + matrices[expert].bias


@pytest.mark.parametrize("clamp", [None, SwigluClamp(limit=1.0, alpha=1.702)])
def test_experts_give_the_sum_of_the_chosen_and_touch_no_other(compiled, clamp):
    operator = experts_operator(compiled, clamp)
    for rows in (0, 1, 70):
        x, ids, gains = batch(rows)
        expected = x + mixture(x, ids, gains, projection(GATE_UP), projection(DOWN), "silu", clamp)
        np.testing.assert_allclose(operator(x, ids, gains), expected, rtol=0, atol=3e-3)


def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(compiled):
    inputs = batch(1100)  # so many that the operator takes them in two parts
    together = experts_operator(compiled, threads=3)(*inputs)
    alone = experts_operator(compiled, threads=1)
    for rows in (slice(0, 1), slice(540, 556), slice(1000, None)):
        np.testing.assert_array_equal(alone(*(each[rows] for each in inputs)), together[rows])


@pytest.mark.parametrize("expert", [-1, len(DOWN)])
def test_an_expert_that_does_not_exist_is_refused(compiled, expert):
    x, ids, gains = batch(2)
    ids[1, 1] = expert
    with pytest.raises(Exception, match="an expert's number is out of range"):
        experts_operator(compiled)(x, ids, gains)
