from types import SimpleNamespace

import pytest

from enginebox.export import export

from support.images import save_mistral3


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """A model that takes images, and has fewer KV heads than ranks. Not to be changed."""
    folder = tmp_path_factory.mktemp("two-ranks")
    model = save_mistral3(folder / "checkpoint")
    bundle = export(folder / "checkpoint", folder / "bundle", target="cpu", tensor_parallel_size=2)
    return SimpleNamespace(checkpoint=folder / "checkpoint", model=model, bundle=bundle)
