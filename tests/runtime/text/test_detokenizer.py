"""Text made token by token is the text that the tokenizer's maker decodes."""

import random

import pytest

pytest.importorskip("transformers", reason="these tokenizers are made by export")

from enginebox.runtime import SamplingParams
from enginebox.runtime.text.detokenizer import Detokenizer

from support.checkpoints import tiny_tokenizer
from support.vocabularies import TEXTS, export_vocabulary, exported_mistral_file, official_tokenizer

SENTENCEPIECE = "tokenizer.model.v3"


@pytest.fixture(scope="module", params=[SENTENCEPIECE, "tekken.json", "tokenizer.json"])
def kind(request, tmp_path_factory):
    """Our tokenizer, and the maker's function that decodes."""
    if request.param != "tokenizer.json":
        return exported_mistral_file(request.param).tokenizer, official_tokenizer(request.param).decode
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny_tokenizer().save_pretrained(folder)
    return export_vocabulary(folder).tokenizer, tiny_tokenizer().backend_tokenizer.decode


@pytest.fixture(scope="module")
def marking():
    return exported_mistral_file(SENTENCEPIECE).tokenizer


def pieces_of(tokenizer, token_ids, starts_text=True, is_reply=False, streamed=True, **params):
    detokenizer = Detokenizer(tokenizer, SamplingParams(**params), starts_text, is_reply)
    pieces = []
    for token_id in token_ids:
        if detokenizer.push(token_id):
            break
        if streamed:
            pieces.append(detokenizer.take())
    detokenizer.end()
    return [*pieces, detokenizer.take()]


def text_of(*arguments, **options):
    return "".join(pieces_of(*arguments, **options))


def test_text_comes_back_in_whole_characters(kind):
    tokenizer, decode = kind
    for text in TEXTS:
        token_ids = tokenizer.encode(text)
        assert text_of(tokenizer, token_ids) == decode(token_ids) == text


def test_any_sequence_of_words_reads_as_the_maker_decodes_it(kind):
    tokenizer, decode = kind
    generator = random.Random(0)
    # Libraries differ in how many replacement characters a broken one is worth.
    whole = [token_id for token_id in range(4000) if tokenizer.token_bytes(token_id).isascii()]
    words = [
        token_id for token_id in whole if tokenizer.token_bytes(token_id) and tokenizer.has_text([token_id])
    ]
    for _ in range(300):
        token_ids = generator.choices(words, k=6)
        assert text_of(tokenizer, token_ids) == decode(token_ids)


def test_a_prompt_and_its_completion_read_as_one_text(kind):
    tokenizer, _ = kind
    code = "def f(x):\n    if x:\n        return  x + 1\n  # It ended. The end"
    token_ids = tokenizer.encode(code, add_special_tokens=False)
    for cut in range(1, len(token_ids)):
        assert (
            text_of(tokenizer, token_ids[:cut]) + text_of(tokenizer, token_ids[cut:], starts_text=False)
            == code
        )


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    "encoded, reply",
    [
        ("The end", "The end"),
        ("12", "12"),
        ("    pass", "    pass"),
        ("\n a", "\n a"),
        (" Sure, I", "Sure, I"),
    ],
)
def test_a_reply_has_no_word_marker_but_keeps_its_indent(marking, encoded, reply, streamed):
    assert text_of(marking, marking.encode(encoded), is_reply=True, streamed=streamed) == reply


def test_ids_beyond_the_tokenizer_are_empty(kind):
    tokenizer, _ = kind
    first, *rest = tokenizer.encode("The boats go out", add_special_tokens=False)
    assert text_of(tokenizer, [200_000, first, 2**32, -1, 2**70, *rest]) == "The boats go out"


def test_control_tokens_show_only_when_asked_for(marking):
    token_ids = marking.encode("[TOOL_CALLS]Yes</s>", add_special_tokens=False)
    assert text_of(marking, token_ids) == "Yes"
    assert text_of(marking, token_ids, skip_special_tokens=False) == "[TOOL_CALLS]Yes</s>"


def test_an_unfinished_character_is_replaced_at_the_end(marking):
    token_ids = marking.encode("a🫠")[:-1]
    assert pieces_of(marking, token_ids)[-1] == "\ufffd"
    assert text_of(marking, token_ids, stop=["a\ufffd"]) == ""


def test_a_stream_holds_back_only_what_could_begin_a_stop_string(marking):
    assert pieces_of(
        marking, marking.encode("The end is near", add_special_tokens=False), stop=["nd of"]
    ) == [
        "The",
        " e",
        "nd is",
        " near",
        "",
    ]


def test_stop_strings_never_leak_and_a_stream_equals_the_whole(kind):
    tokenizer, _ = kind
    generator = random.Random(0)
    alphabet = ["a", "b", "ab", "the", " ", "\n", "港", "🫠"]
    stopped = 0
    for _ in range(1500):
        text = "".join(generator.choices(alphabet, k=14))
        stops = ["".join(generator.choices(alphabet, k=generator.randint(1, 3))) for _ in range(2)]
        token_ids = tokenizer.encode(text)
        cut = text_of(tokenizer, token_ids, stop=stops)
        kept = text_of(tokenizer, token_ids, stop=stops, include_stop_str_in_output=True)
        assert cut == text_of(tokenizer, token_ids, streamed=False, stop=stops)
        assert not any(stop in cut for stop in stops)
        if any(stop in text for stop in stops):
            stopped += 1
            assert text.startswith(kept) and kept in [cut + stop for stop in stops]
        else:
            assert cut == kept == text
    assert 300 < stopped < 1400
