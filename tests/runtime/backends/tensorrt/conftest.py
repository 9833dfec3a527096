import pytest

from support import gpus


@pytest.fixture(params=gpus.MACHINES)
def machine(request, tmp_path_factory):
    with gpus.machine(tmp_path_factory, request.param) as made:
        yield made
