"""Heavy imports stay inside fixtures: the server's tests also run on Python 3.8, which cannot export."""

import contextlib
import gc
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("support")

from support.machine_kinds import MACHINES  # noqa: E402

# With torch and transformers loaded, looking for garbage as often as Python would takes seconds.
gc.set_threshold(20_000)

# These go first, so that no worker is left to finish one of them alone.
LONGEST_FILES = (
    "tests/cli/commands/test_with_a_gpu.py",
    "tests/cli/ray_serve/test_application.py",
    "tests/export/targets/test_real_builder.py",
    "tests/runtime/backends/tensorrt/",
    "tests/trt_plugins/",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST_FILES))


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("ENGINEBOX_", "VLLM_"))]:
            patch.delenv(name)
        patch.setenv("ENGINEBOX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A float32 checkpoint, its transformers model and its CPU bundle. Not to be changed."""
    from enginebox.export import export

    from support.checkpoints import save_checkpoint

    folder = tmp_path_factory.mktemp("llama")
    model = save_checkpoint(folder / "checkpoint")
    bundle = export(folder / "checkpoint", folder / "bundle")
    return SimpleNamespace(checkpoint=folder / "checkpoint", model=model, bundle=bundle)


@pytest.fixture(scope="session")
def tiny_bundle(request):
    given = os.environ.get("TEST_BUNDLE")
    return Path(given) if given else request.getfixturevalue("tiny_llama").bundle


@pytest.fixture(scope="session")
def tiny_retrievers(tmp_path_factory):
    """The CPU bundles of an embedding model and of a reranker."""
    pytest.importorskip("transformers")
    from enginebox.export import export

    from support.encoders import save_encoder, save_reranker

    folder = tmp_path_factory.mktemp("retrievers")
    return SimpleNamespace(
        embedder=export(save_encoder(folder / "encoder"), folder / "embedder"),
        reranker=export(save_reranker(folder / "cross-encoder"), folder / "reranker"),
    )


@pytest.fixture
def real_compiler():
    """Whether the doubles' kernels are really compiled. The tests of the kernels themselves override this."""
    return False


@pytest.fixture(params=MACHINES)
def machine(request, tmp_path_factory, real_compiler):
    from support import gpus

    with gpus.machine(tmp_path_factory, request.param, real_compiler=real_compiler) as made:
        yield made


@pytest.fixture
def plug_in(tmp_path_factory, real_compiler):
    """Makes a machine of test doubles, in place of the one before."""
    from support import gpus

    with contextlib.ExitStack() as stack:

        def replace(**description):
            stack.close()
            machine = gpus.machine(tmp_path_factory, real_compiler=real_compiler, **description)
            return stack.enter_context(machine)

        yield replace
