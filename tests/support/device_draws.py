"""Runs the sampler's kernel beside the host's definition. benchmarks/gpu_check.py uses this too."""

import numpy as np
import torch

from enginebox.runtime.sampling.draws import (
    CANDIDATES,
    DRAW,
    EDIT,
    NO_TOKEN,
    RANKED,
    SCORE,
    UNSEEN,
    Draw,
    Drawn,
    Draws,
    mask_bytes,
)
from enginebox.runtime.sampling.host_draws import HostDraws

from .kernels import download, upload

PADDING_IDS = 7
_MASS_ROUNDING = 1e-5
FILTERS = [
    {},
    {"temperature": 1},
    {"temperature": 2, "top_k": 1},
    {"temperature": 3, "top_k": 40},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 2, "min_p": 0.05},
    {"temperature": 5, "top_k": 50, "top_p": 0.5, "min_p": 0.01},
    {"temperature": 1e-5, "top_p": 1e-9, "min_p": 1},
]
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.15}


def awkward_logits(vocab_size):
    token_count = vocab_size - PADDING_IDS
    logits = (4 * np.random.default_rng(0).standard_normal((5, vocab_size))).astype(np.float32)
    logits[0, -1] = 30  # a padding id, which counts for logprobs only
    logits[1] = np.round(logits[1])  # ties
    logits[1, [token_count - 1, 50]] = logits[1].max() + 1
    logits[1, 50::4096] = logits[1, 50]  # and ties that one of the kernel's lanes holds together
    logits[2, 9:] = -np.inf
    logits[3, token_count // 2] = np.nan
    logits[4] = -np.inf
    return logits


class DrawList:
    """Builds draws whose edits and masks change which tokens are best."""

    def __init__(self, logits, token_count):
        self._logits, self._token_count = logits, token_count
        self._random = np.random.default_rng(1)
        self._records, self._edits, self._masks = [], b"", []

    def add(self, row, edit_count=0, allowed_share=None, **fields):
        fields = {"uniform": self._random.random(), "wants_logprob": True} | fields
        fields |= {"first_edit": len(self._edits) // EDIT.itemsize, "edit_count": edit_count}
        edits = np.zeros(edit_count, EDIT)
        best_first = np.argsort(-self._logits[row, : self._token_count])
        edits["token_id"] = self._random.permutation(best_first[:edit_count])
        edits["count"] = self._random.integers(UNSEEN, 4, edit_count)
        edits["bias"] = self._random.choice([0, 0, 1.5, -2, -np.inf], edit_count)
        self._edits += edits.tobytes()
        if allowed_share is not None:
            fields["mask"] = len(self._masks)
            allowed = self._random.random(8 * mask_bytes(self._token_count)) < allowed_share
            self._masks.append(np.packbits(allowed, bitorder="little").tobytes())
        self._records.append(Draw(row, **fields))

    def draws(self):
        most_ranked = max(draw.top_count for draw in self._records)
        return Draws(np.array(self._records, DRAW), self._edits, b"".join(self._masks), most_ranked)


def every_kind_of_draw(logits, token_count):
    wanted = DrawList(logits, token_count)
    for row in range(3):
        for filters in FILTERS:
            wanted.add(row, **filters)
        wanted.add(row, kind=SCORE, token_id=token_count + row - 1, top_count=12)
        wanted.add(row, 30, kind=CANDIDATES, top_count=6, **PENALTIES)
    for index, filters in enumerate(FILTERS):
        wanted.add(index % 2, 60, top_count=index % 3, **PENALTIES, **filters)
        wanted.add(index % 2, 20 * (index % 3), 0.3, wants_logprob=False, **PENALTIES, **filters)
    wanted.add(0, token_count, temperature=1, **PENALTIES)
    wanted.add(0, temperature=9, top_k=token_count * 2 // 3, top_p=0.99)
    wanted.add(0, allowed_share=0)
    for uniform in (0, 1 - 2**-24):
        wanted.add(2, temperature=1, uniform=uniform)
    for row in (3, 4):
        wanted.add(row, wants_logprob=False)
        wanted.add(row, temperature=1, top_count=2)
        wanted.add(row, kind=SCORE, token_id=1)
        wanted.add(row, kind=CANDIDATES, top_count=2)
    return wanted.draws()


def draw_on_device(device, cubins, logits, draws, token_count, programs=3):
    count = len(draws.records)
    arguments = {
        "logits": upload(device, logits),
        "draws": upload(device, draws.records.view(np.int32)),
        "edits": upload(device, np.frombuffer(bytearray(draws.edits or 4), np.int32)),
        "masks": upload(device, np.frombuffer(bytearray(draws.masks or 4), np.int32)),
        "scratch": device.allocate(programs * 12 * token_count),
        "results": device.allocate(8 * count),
        "ranked": device.allocate(count * max(draws.most_ranked, 1) * RANKED.itemsize),
        "first_draw": 0,
        "end_draw": count,
        "most_ranked": draws.most_ranked,
        "vocab_size": logits.shape[1],
        "token_count": token_count,
    }
    cubins.load("draw_tokens").launch((programs, 1, 1), device.stream, arguments)
    results = download(device, arguments["results"], (count, 2), torch.int32).numpy()
    ranked = download(device, arguments["ranked"], (count, 3 * max(draws.most_ranked, 1)), torch.int32)
    return Drawn(results[:, 0].tolist(), results[:, 1].view(np.float32).tolist(), ranked.numpy().view(RANKED))


def assert_same_answers(draws, drawn, expected, excused=()):
    for index, draw in enumerate(map(Draw._make, draws.records.tolist())):
        if index in excused:
            continue
        assert drawn.token_ids[index] == expected.token_ids[index], draw
        if drawn.token_ids[index] == NO_TOKEN:
            continue
        assert abs(drawn.logprobs[index] - expected.logprobs[index]) < 1e-4, draw
        ranked, wanted = (each.ranked[index, : draw.top_count] for each in (drawn, expected))
        assert ranked["token_id"].tolist() == wanted["token_id"].tolist(), draw
        for field in ("logprob", "score"):
            np.testing.assert_allclose(ranked[field], wanted[field], rtol=1e-6, atol=1e-4, err_msg=str(draw))


def _host_answers(draws, logits, token_count, shift=0.0):
    records = draws.records.copy()
    records["uniform"] = np.clip(records["uniform"] + shift, 0, 1 - 2**-24)
    with np.errstate(invalid="ignore"):
        return HostDraws(draws._replace(records=records), logits.__getitem__, token_count).answer_all()


def check_draws(device, cubins, vocab_size):
    """The kernel sums in float32, so among very light tokens it may take a neighbour of the host's."""
    logits, token_count = awkward_logits(vocab_size), vocab_size - PADDING_IDS
    draws = every_kind_of_draw(logits, token_count)
    drawn = draw_on_device(device, cubins, logits, draws, token_count)
    lowest, expected, highest = (
        _host_answers(draws, logits, token_count, shift) for shift in (-_MASS_ROUNDING, 0, _MASS_ROUNDING)
    )
    neighbours = [
        index
        for index, token in enumerate(drawn.token_ids)
        if token != expected.token_ids[index] and lowest.token_ids[index] <= token <= highest.token_ids[index]
    ]
    assert len(neighbours) <= 2, neighbours
    assert_same_answers(draws, drawn, expected, excused=neighbours)
