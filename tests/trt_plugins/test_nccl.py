"""Our declarations of NCCL's functions, and its double's, against the header and the library in NVIDIA's wheel."""

import ctypes
import re
from importlib import metadata
from pathlib import Path

import pytest

from enginebox.trt_plugins import nccl

wheel = next(iter(metadata.distributions(name="nvidia_nccl_cu13")), None)
if wheel is None:
    pytest.skip("needs a TensorRT extra for CUDA 13", allow_module_level=True)

from doubles import nccl as double  # noqa: E402

HEADER = re.sub(
    r"/\*.*?\*/", "", wheel.locate_file("nvidia/nccl/include/nccl.h").read_text(), flags=re.DOTALL
)
C_TYPES = {
    **dict.fromkeys(("int", "ncclResult_t", "ncclDataType_t", "ncclRedOp_t"), ctypes.c_int),
    **dict.fromkeys(("void*", "ncclComm_t", "cudaStream_t"), ctypes.c_void_p),
    "char*": ctypes.c_char_p,
    "size_t": ctypes.c_size_t,
    "ncclComm_t*": ctypes.POINTER(ctypes.c_void_p),
    "ncclUniqueId": nccl.UniqueId,
    "ncclUniqueId*": ctypes.POINTER(nccl.UniqueId),
}


def declaration(source, name):
    """The types of the result and the parameters, and the parameters' names."""
    result, listed = re.search(rf"^([\w *]+?) *\b{name}\((.*?)\)", source, re.MULTILINE | re.DOTALL).groups()
    kinds, names = zip(
        *(re.fullmatch(r"(.*?)(\w+)", each, re.DOTALL).groups() for each in listed.split(",")), strict=True
    )
    result_type, *types = (C_TYPES[re.sub(r"const|\s", "", kind)] for kind in (result, *kinds))
    return (result_type, types), names


def constant(name):
    return int(re.search(rf"\b{name}\s+=?\s*(\d+)", HEADER)[1])


@pytest.mark.parametrize("name", nccl.SIGNATURES)
def test_a_function_is_declared_as_in_the_header_and_is_in_the_library(name):
    declared, _ = declaration(HEADER, name)
    in_double, _ = declaration(Path(double.__file__).with_name("libnccl.c").read_text(), name)
    assert nccl.SIGNATURES[name] == in_double == declared
    assert hasattr(ctypes.CDLL(str(wheel.locate_file("nvidia/nccl/lib/libnccl.so.2"))), name)


def test_parameters_of_one_type_are_in_the_order_that_we_and_the_double_assume():
    assert declaration(HEADER, "ncclCommInitRank")[1] == ("comm", "nranks", "commId", "rank")
    assert declaration(HEADER, "ncclAllReduce")[1] == (
        "sendbuff",
        "recvbuff",
        "count",
        "datatype",
        "op",
        "comm",
        "stream",
    )


def test_the_constants_are_the_header_s():
    for module in (nccl, double):
        assert list(map(constant, ("ncclSum", "ncclFloat16", "ncclBfloat16"))) == [
            module.SUM,
            module.FLOAT16,
            module.BFLOAT16,
        ]
    assert constant("ncclSuccess") == nccl.SUCCESS
    assert constant("NCCL_UNIQUE_ID_BYTES") == ctypes.sizeof(nccl.UniqueId)
