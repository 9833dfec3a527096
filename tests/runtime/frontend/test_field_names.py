import pytest

from enginebox.runtime import RequestError
from enginebox.runtime.frontend.field_names import renamed_fields

NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "stop": "stop_sequences"}


@pytest.mark.parametrize(
    ("raised", "reported"),
    [
        (
            ("Shorten messages or lower max_tokens.", "messages"),
            ("Shorten input or lower max_output_tokens.", "input"),
        ),
        (("messages[0].stop is bad.", "messages[0].stop"), ("input[0].stop is bad.", "input[0].stop")),
        (("n is too many messages to stop.", "n"), ("n is too many messages to stop.", "n")),
        (("stop_token_ids is bad.", None), ("stop_token_ids is bad.", None)),
    ],
)
def test_fields_are_renamed_and_plain_words_are_not(raised, reported):
    with pytest.raises(RequestError) as refusal, renamed_fields(NAMES):
        raise RequestError(*raised, code="kept")
    assert (str(refusal.value), refusal.value.param, refusal.value.code) == (*reported, "kept")
