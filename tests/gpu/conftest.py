import contextlib

import pytest

from support import gpus


@pytest.fixture(params=gpus.MACHINES)
def machine(request, tmp_path_factory):
    with gpus.machine(tmp_path_factory, request.param) as made:
        yield made


@pytest.fixture
def plug_in(tmp_path_factory):
    """Makes a machine of doubles, in place of the one before."""
    with contextlib.ExitStack() as stack:

        def replace(**description):
            stack.close()
            return stack.enter_context(gpus.machine(tmp_path_factory, **description))

        yield replace
