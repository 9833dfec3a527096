import json
import random

import pytest

from enginebox.server.http.body_limits import MAX_DEPTH, BodyMeter, Refusal


def measure(body, generator):
    meter = BodyMeter()
    while body:
        length = generator.randint(1, 9)
        meter.feed(body[:length])
        body = body[length:]


@pytest.mark.parametrize("seed", range(20))
def test_depth_is_exact_whatever_strings_hold_and_wherever_pieces_end(seed):
    generator = random.Random(seed)

    def text():
        return "".join(generator.choices('\\\\""[]{}:,é\n', k=generator.randrange(8)))

    value = text()
    for _ in range(MAX_DEPTH):
        value = generator.choice([[text(), value, text()], {text(): value}])
    measure(json.dumps(value, ensure_ascii=seed % 2).encode(), generator)
    with pytest.raises(Refusal, match="nested"):
        measure(json.dumps([value]).encode(), generator)


def test_syntax_inside_a_string_counts_for_nothing():
    body = json.dumps({"prompt": '[{"a":1},' * 1_100_000 + "7" * 1000}).encode()
    meter = BodyMeter()
    meter.feed(body)
    assert meter.size == len(body)
