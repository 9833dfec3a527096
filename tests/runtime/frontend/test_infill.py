import pytest
import tokenizers

from enginebox.runtime import RequestError, SamplingParams
from enginebox.runtime.bundle.bundle import TOKENIZER, Bundle
from enginebox.runtime.frontend.infill import filling_the_middle
from enginebox.runtime.frontend.request import CompletionRequest
from enginebox.runtime.text.tokenizer import Tokenizer


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (
            "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>",
            "<|fim_prefix|>a = {<|fim_suffix|>}\n<|fim_middle|>",
        ),
        ("[PREFIX] [SUFFIX]", "[SUFFIX]}\n[PREFIX]a = {"),
    ],
)
def test_the_vocabulary_decides_the_form_and_where_the_middle_ends(tiny_bundle, tmp_path, markers, prompt):
    vocabulary = tokenizers.Tokenizer.from_file(str(tiny_bundle / TOKENIZER))
    vocabulary.add_special_tokens([*markers.split(), "<|file_sep|>"])
    vocabulary.save(str(tmp_path / TOKENIZER))
    tokenizer = Tokenizer(Bundle(tmp_path, Bundle.read(tiny_bundle).manifest))

    plain = filling_the_middle(CompletionRequest(["a = {"], SamplingParams(), suffix="}\n"), tokenizer)
    assert plain.prompts == [prompt]
    assert vocabulary.token_to_id("<|file_sep|>") in plain.params.stop_token_ids
    for prompts, params in (([[5]], SamplingParams()), (["a"], SamplingParams(echo=True))):
        with pytest.raises(RequestError, match="suffix cannot be used"):
            filling_the_middle(CompletionRequest(prompts, params, suffix="b"), tokenizer)
