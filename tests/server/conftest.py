from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def background():
    """`background(function, ...)` starts it on a thread, and returns its future."""
    with ThreadPoolExecutor(32) as pool:
        yield pool.submit
