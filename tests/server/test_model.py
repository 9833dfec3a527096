"""From a completion's body to its jobs, with no engine behind them."""

import asyncio
import shutil

import pytest
import tokenizers

from enginebox.runtime import RequestError
from enginebox.runtime.bundle.bundle import MANIFEST, TOKENIZER, Bundle, seal
from enginebox.runtime.frontend.chat import ChatEncoder
from enginebox.runtime.frontend.frontend import Frontend
from enginebox.runtime.options import Capacity
from enginebox.runtime.text.tokenizer import Tokenizer
from enginebox.server.model import ServedModel
from enginebox.server.openai.schemas import CompletionRequest
from enginebox.server.openai.translate import completion_request
from enginebox.server.options import ServerOptions

BOS = 0
CONTEXT = 10_000


@pytest.fixture(scope="module")
def prompts_of(tiny_bundle, tmp_path_factory):
    """Of a model with a long context, whose tokenizer puts a BOS before a text."""
    folder = shutil.copytree(tiny_bundle, tmp_path_factory.mktemp("bos") / "bundle")
    backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", BOS)]
    )
    backend.save(str(folder / TOKENIZER))
    manifest = Bundle.read(folder).manifest
    (folder / MANIFEST).unlink()
    seal(folder, manifest)

    bundle = Bundle.open(folder)
    encoder = ChatEncoder(bundle, Tokenizer(bundle), CONTEXT)
    frontend = Frontend(encoder, Capacity(CONTEXT, 128, 128, num_blocks=CONTEXT))
    model = ServedModel(ServerOptions(names=["m"]), frontend, engine=None, metrics=None)

    def prompts(**body):
        request = completion_request(CompletionRequest(**body))
        outputs = asyncio.run(model.complete(request, returns_prompt_ids=False))
        return [output.job.prompt for output in outputs]

    return prompts


def test_a_text_gets_a_bos_unless_the_request_says_not_to(prompts_of):
    (bare,) = prompts_of(prompt="The boats", add_special_tokens=False)
    assert prompts_of(prompt="The boats") == [[BOS, *bare]]
    assert prompts_of(prompt=bare) == [bare]


def test_echo_is_limited_over_all_prompts_and_choices(prompts_of):
    body = {"prompt": [[5] * 4100] * 2, "n": 128}
    assert prompts_of(**body) == body["prompt"]
    with pytest.raises(RequestError, match="echo would repeat over 1048576 tokens"):
        prompts_of(**body, echo=True)
