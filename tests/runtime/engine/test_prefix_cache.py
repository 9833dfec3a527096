"""What a request may take from the prefix cache, and what the cache gives up first."""

import random

import pytest

from enginebox.runtime import SamplingParams
from enginebox.runtime.bundle.manifest import BLOCK_SIZE
from enginebox.runtime.protocol import Started, Token

from support.toy_model import VOCAB_SIZE, run_to_end, toy_engine

WINDOWS = {"windows": (None, 20, 20)}
RECURRENT = {"state_slots": 8}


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


@pytest.mark.parametrize("layers", [{}, {"windows": (20,)}, WINDOWS, RECURRENT, WINDOWS | RECURRENT])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_the_next_turn_reuses_the_reply_or_if_that_is_rewritten_the_prompt(runs_ahead, layers):
    client = Client(runs_ahead=runs_ahead, **layers)
    prompt = [*prompt_of(2, 2, 2), 5]
    client.send(prompt, max_tokens=6 * BLOCK_SIZE)
    assert client.send(prompt + client.reply + [3, 4]) == 9
    assert client.send(prompt[:-4] + [3] * 30) == 2


def test_a_state_is_kept_where_two_prompts_have_parted():
    client = Client(**RECURRENT)
    assert [client.send(prompt_of(2, 2, 2, user, user)) for user in (3, 4, 5, 6)] == [0, 0, 3, 3]


def test_requests_that_arrive_together_wait_for_the_state_after_their_shared_prefix():
    engine, _, admission = toy_engine(budget=40, state_slots=16)
    for user in range(3, 9):
        engine.add(admission.admit(prompt_of(*[2] * 6, user, user), SamplingParams(max_tokens=1)))
    cached = [event.cached_tokens for event in run_to_end(engine) if isinstance(event, Started)]
    assert cached == [0, 0, 96, 96, 96, 96]


def test_the_snapshot_that_was_used_longest_ago_is_evicted():
    client = Client(state_slots=4)
    reused, stale, *others = (prompt_of(token, token) for token in (2, 3, 4, 5))
    for prompt in (reused, stale, reused, *others):
        client.send(prompt)
    assert [client.send(prompt) for prompt in (reused, stale)] == [1, 0]


def test_blocks_that_are_computed_again_for_want_of_a_state_count_as_just_used():
    client = Client(blocks=16, **RECURRENT)
    client.send(prompt_of(2, 2, 2, 2))
    client.send(prompt_of(3, 3, 3, 3, 3, 3))
    parted = prompt_of(2, 2, 4, 4)
    assert client.send(parted) == 0
    client.send(prompt_of(5, 5, 5, 5, 5, 5, 5, 5))
    assert client.send(parted) == 3


def test_a_long_reply_does_not_flush_the_snapshots():
    client = Client(state_slots=4)
    client.send(prompt_of(2, 2))
    client.send([3], max_tokens=8 * BLOCK_SIZE)
    assert client.send(prompt_of(2, 2)) == 1


def test_the_blocks_that_a_window_has_passed_do_not_flush_the_cache():
    client = Client(blocks=11, budget=16, **WINDOWS)
    client.send(prompt_of(2, 2, 2))
    client.send(
        random.Random(0).choices(range(1, VOCAB_SIZE), k=150)
    )  # 30 of the 33 blocks, were they all kept
    assert client.send(prompt_of(2, 2, 2)) == 3


def test_eviction_starts_at_the_end_of_the_prefix_that_was_used_longest_ago():
    client = Client(blocks=8)
    reused, stale = prompt_of(2, 2, 2), prompt_of(3, 3, 3)
    for prompt in (reused, stale, reused):
        client.send(prompt)
    client.send(prompt_of(4, 4, 4))  # it takes four blocks, and two are empty
    assert [client.send(prompt) for prompt in (reused, stale)] == [3, 1]
