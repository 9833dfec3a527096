"""What a request may take from the prefix cache, and what the cache gives up first."""

import pytest

from enginebox.runtime import SamplingParams
from enginebox.runtime.bundle.manifest import BLOCK_SIZE
from enginebox.runtime.protocol import Token

from support.toy_model import run_to_end, toy_engine


def prompt_of(*blocks):
    """A full block of each of these tokens, and one token more, since a prompt's last is always computed."""
    return [token for token in blocks for _ in range(BLOCK_SIZE)] + [1]


class Client:
    def __init__(self, **options):
        self._engine, _, self._admission = toy_engine(**options)

    def send(self, prompt, **fields):
        """Returns how many blocks were cached, and keeps the reply."""
        params = SamplingParams(**{"max_tokens": 1, "ignore_eos": True, "seed": 0, **fields})
        self._engine.add(self._admission.admit(prompt, params))
        started, *events = run_to_end(self._engine)
        self.reply = [event.token_id for event in events if isinstance(event, Token)]
        return started.cached_tokens / BLOCK_SIZE


def test_a_block_is_shared_only_after_the_same_prefix():
    client = Client()
    prompts = [(2, 3), (4, 5), (2, 5), (3, 2), (2, 2), (2, 3)]
    assert [client.send(prompt_of(*blocks)) for blocks in prompts] == [0, 0, 1, 0, 1, 2]


def test_a_salt_covers_every_block():
    client = Client()
    client.send(prompt_of(2, 3), cache_salt="a")
    assert client.send(prompt_of(2), cache_salt="b") == 0
    assert client.send(prompt_of(2, 3), cache_salt="b") == 1


def test_nothing_is_shared_with_prefix_caching_off():
    client = Client(enable_prefix_caching=False)
    assert [client.send(prompt_of(2, 3)) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_the_next_turn_reuses_the_blocks_of_the_reply(runs_ahead):
    client = Client(runs_ahead=runs_ahead)
    client.send(prompt_of(2), max_tokens=2 * BLOCK_SIZE)
    assert client.send(prompt_of(2) + client.reply + [3, 4]) == 3


def test_eviction_starts_at_the_end_of_the_prefix_that_was_used_longest_ago():
    client = Client(blocks=8)
    reused, stale = prompt_of(2, 2, 2), prompt_of(3, 3, 3)
    for prompt in (reused, stale, reused):
        client.send(prompt)
    client.send(prompt_of(4, 4, 4))  # it takes four blocks, and two are empty
    assert [client.send(prompt) for prompt in (reused, stale)] == [3, 1]
