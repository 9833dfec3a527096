"""One matrix at a time: what integer arithmetic costs in precision, and that it never overflows."""

import ml_dtypes
import numpy as np
import pytest

from enginebox.export.graph.onnx_writer import OnnxWriter
from enginebox.export.model.matrix import Matrix, Scaling
from enginebox.export.targets.cpu import CpuTarget
from enginebox.runtime.backends.cpu.library import supported_instruction_sets
from enginebox.runtime.backends.cpu.session import Session

pytestmark = pytest.mark.parametrize("instruction_set", supported_instruction_sets())

CODES = {ml_dtypes.bfloat16: "bf12-pairs", np.float16: "int16-pairs"}

random = np.random.default_rng(0)


@pytest.fixture
def compiled(tmp_path, instruction_set):
    """Makes a matrix a function: `linear` of rows of floats, or `embedding` of ids."""

    def compile_(kind, matrix, code):
        with (tmp_path / "weights").open("wb") as weights:
            writer = OnnxWriter(weights)
            declared = (np.float32, ["rows", "inputs"]) if kind == "linear" else (np.int32, ["rows"])
            getattr(CpuTarget(writer, None, is_float32=False), kind)(writer.input("x", *declared), matrix)
        writer.save(tmp_path / "graph.onnx", "y", ["rows", "width"])
        assert code.encode() in (tmp_path / "graph.onnx").read_bytes()
        session = Session(tmp_path / "graph.onnx", tmp_path / "weights", instruction_set, threads=2)
        return lambda x: session.run({"x": np.asarray(x, declared[0])})

    return compile_


@pytest.fixture(params=CODES)
def dtype(request):
    return request.param


def matrix_of(values, dtype):
    return Matrix("w", np.asarray(values).astype(dtype))


def test_weights_are_exact_unless_they_are_small_for_their_group(compiled, dtype):
    values = random.normal(size=(70, 272)) * np.logspace(-6, 2, 70)[:, None]
    values[3], values[4, :128], values[5, :3] = 0, 0, [-0.0, 1e-30, 1e-40]
    matrix = matrix_of(values, dtype)
    weights = matrix.values.astype(np.float32)
    stored = compiled("embedding", matrix, CODES[dtype])(range(70))
    assert (stored == weights).mean() > (0.75 if dtype == np.float16 else 0.97)
    for start in (0, 128, 256):
        group = slice(start, start + 128)
        largest = np.abs(weights[:, group]).max(1, keepdims=True)
        assert (np.abs(stored - weights)[:, group] <= largest * 2.0**-13).all()


@pytest.mark.parametrize("inputs", [16, 144, 768, 1680])
def test_products_are_finer_than_float16_and_alike_in_any_batch(compiled, dtype, inputs):
    matrix = matrix_of(random.normal(size=(75, inputs)), dtype)
    linear = compiled("linear", matrix, CODES[dtype])
    x = (random.normal(size=(230, inputs)) * np.logspace(-9, 9, 230)[:, None]).astype(np.float32)
    expected = x.astype(float) @ matrix.values.astype(float).T
    together = linear(x)
    assert (np.linalg.norm(together - expected, axis=1) < 2.0**-12 * np.linalg.norm(expected, axis=1)).all()
    for rows in range(1, 27):
        np.testing.assert_array_equal(linear(x[:rows]), together[:rows])


def test_inputs_that_line_up_with_their_weights_do_not_overflow(compiled, dtype):
    # Every magnitude of a binade, in groups that are filled to any extent.
    filled = np.arange(256) % 128 < random.integers(1, 129, (1024, 1))
    matrix = matrix_of((np.arange(1024)[:, None] % 128 + 128) * filled * random.choice([-1, 1], 256), dtype)
    weights = matrix.values.astype(float)
    products = compiled("linear", matrix, CODES[dtype])(weights)
    np.testing.assert_allclose(products, weights @ weights.T, rtol=1e-3)


@pytest.mark.parametrize("group_size", [16, 48, 256, 1584])
def test_the_largest_int8_codes_do_not_overflow_in_any_group(compiled, group_size):
    codes = random.choice(np.int8([127, 127, 127, -128]), (40, 1584))
    scales = random.uniform(1, 2, (40, -(-1584 // group_size))).astype(np.float32)
    matrix = Matrix("w", codes, scaling=Scaling(scales, group_size))
    linear = compiled("linear", matrix, "int8-pairs")
    x = random.uniform(1, 1.1, (30, 1584)).astype(np.float32)
    np.testing.assert_allclose(linear(x), x @ matrix.widened("float32").values.T, rtol=1e-3)
    np.testing.assert_array_equal(linear(x[:1]), linear(x)[:1])


@pytest.mark.parametrize("group_size", [16, 32])
def test_fp4_weights_are_exact_and_alike_in_any_batch(compiled, group_size):
    codes = random.integers(0, 16, (75, 608), np.uint8).view(ml_dtypes.float4_e2m1fn)
    scales = np.float32(2) ** random.integers(-12, 3, (75, 608 // group_size), np.int8)
    matrix = Matrix("w", codes, scaling=Scaling(scales, group_size))
    weights = matrix.widened("float32").values
    np.testing.assert_array_equal(compiled("embedding", matrix, "fp4-pairs")(range(75)), weights)
    linear = compiled("linear", matrix, "fp4-pairs")
    x = random.normal(size=(30, 608)).astype(np.float32)
    np.testing.assert_allclose(linear(x), x @ weights.T, rtol=0, atol=0.05)
    np.testing.assert_array_equal(linear(x[:1]), linear(x)[:1])


def in_quads(codes, zeros):
    scales = random.uniform(1, 2, zeros.shape).astype(np.float32)
    scaling = Scaling(scales, 32, zeros.astype(np.int8), rounds_inputs=True)
    return Matrix("w", codes.astype(ml_dtypes.int4), scaling=scaling)


@pytest.mark.parametrize("inputs", [32, 1568])
def test_int4_weights_times_bytes_are_exact_and_alike_in_any_batch(compiled, inputs):
    codes, zeros = random.integers(-8, 8, (75, inputs)), random.integers(-8, 8, (75, inputs // 32))
    codes[0], codes[1] = 7, -8
    matrix = in_quads(codes, zeros)
    linear = compiled("linear", matrix, "int4-quads")
    # Each group holds 127 times its scale, so rounding gives back these bytes.
    exact = random.integers(-127, 128, (230, inputs // 32, 32))
    exact[..., 5], exact[0], exact[1] = 127, 127, -127
    noise = random.uniform(-0.4, 0.4, exact.shape) * (np.abs(exact) < 127)
    scales = random.uniform(0.5, 2, (230, inputs // 32, 1))
    x = ((exact + noise) * scales).reshape(230, -1)
    expected = (exact * scales).reshape(230, -1) @ matrix.widened("float32").values.T
    together = linear(x)
    np.testing.assert_allclose(together, expected, rtol=1e-5, atol=1)
    for rows in range(1, 27):
        np.testing.assert_array_equal(linear(x[:rows]), together[:rows])


@pytest.mark.parametrize("code", ["bf12-pairs", "int4-quads"])
def test_a_row_of_zeros_gives_zeros_and_one_that_is_not_finite_spoils_only_itself(compiled, code):
    x = np.zeros((4, 160))
    x[1, 7], x[2, 150], x[3] = np.nan, np.inf, 1
    ones = np.ones((32, 160))
    matrix = in_quads(ones, 0 * ones[:, :5]) if code == "int4-quads" else matrix_of(ones, ml_dtypes.bfloat16)
    products = compiled("linear", matrix, code)(x)
    assert not products[0].any() and np.isnan(products[1:3]).all()
    np.testing.assert_allclose(products[3], matrix.widened("float32").values.sum(1), rtol=1e-3)


@pytest.mark.parametrize("kind", ["scattered", "huge", "nan", "odd width"])
def test_weights_that_integers_would_not_suit_stay_as_they_are(compiled, kind):
    values = random.normal(size=(40, 72 if kind == "odd width" else 64))
    if kind == "scattered":
        values *= 0.5 ** random.integers(0, 20, values.shape)
    values[-1, -1] = {"huge": 1e30, "nan": np.nan}.get(kind, 1)
    matrix = matrix_of(values, ml_dtypes.bfloat16)
    stored = compiled("embedding", matrix, "none")(range(40))
    np.testing.assert_array_equal(stored, matrix.values.astype(np.float32))
