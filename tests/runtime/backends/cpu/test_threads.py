"""The CPU operators' own threads."""

import contextlib
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginebox.runtime import LLM, SamplingParams

from support.checkpoints import random_ids

PROMPTS = [random_ids(length, length) for length in (1, 9, 70, 150)]
PARAMS = SamplingParams(max_tokens=24, seed=0, ignore_eos=True, logprobs=2)


def test_engines_with_any_number_of_threads_run_side_by_side_and_agree(tiny_bundle):
    def generate(threads):
        with LLM(tiny_bundle, threads=threads) as llm:
            return llm.generate(PROMPTS, PARAMS)

    with ThreadPoolExecutor(3) as pool:
        alone, *others = pool.map(generate, (1, 2, 3, 7, 33))
    assert others == [alone] * 4


def team_states():
    states = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            _, name, state, *_ = (task / "stat").read_text().split()
            if name == "(enginebox-team)":
                states.append(state)
    return states


def wait_for_states(expected):
    deadline = time.monotonic() + 30
    while team_states() != expected:
        assert time.monotonic() < deadline, team_states()
        time.sleep(0.01)


def test_threads_sleep_while_there_is_no_work_and_end_with_their_engine(tiny_bundle):
    gc.collect()
    of_other_tests = ["S"] * len(team_states())
    with LLM(tiny_bundle, threads=4, enable_prefix_caching=False) as llm:
        first = llm.generate(PROMPTS, PARAMS)
        wait_for_states(of_other_tests + ["S"] * 3)
        assert llm.generate(PROMPTS, PARAMS) == first
    wait_for_states(of_other_tests)
