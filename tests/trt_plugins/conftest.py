import pytest


@pytest.fixture
def real_compiler():
    return True
