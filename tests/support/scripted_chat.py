"""A frontend with no engine behind it. A test says what the model writes, or lets chance write within the grammar."""

import json
import random
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tokenizers
from msgspec.structs import replace

from enginebox.runtime.bundle.bundle import TOKENIZER, Bundle
from enginebox.runtime.frontend.chat import ChatEncoder
from enginebox.runtime.frontend.chat_dicts import read_messages, read_tool_choice, read_tools
from enginebox.runtime.frontend.deltas import group_parts
from enginebox.runtime.frontend.frontend import Frontend
from enginebox.runtime.frontend.markup import GEMMA_CHANNEL, THINK_TAGS
from enginebox.runtime.frontend.options import FrontendOptions
from enginebox.runtime.frontend.request import ChatRequest, Conversation
from enginebox.runtime.frontend.tool_formats.detection import FORMATS
from enginebox.runtime.grammar.matcher import GrammarCompiler
from enginebox.runtime.options import Capacity
from enginebox.runtime.protocol import Token
from enginebox.runtime.sampling.params import SamplingParams
from enginebox.runtime.text.tokenizer import Tokenizer

_MARKERS = [marker for each in FORMATS for marker in (*each.markers, each.stop_marker or "")]
_MARKERS += [*THINK_TAGS, *GEMMA_CHANNEL]
_TAGS = sorted(set(re.findall(r"<[^<>=]+>", "".join(_MARKERS))) - {"</function>"})
_LENGTH = 8192


def with_markers_as_tokens(bundle_folder, scratch, are_control_tokens):
    """The bundle with a token for each format's tags. Some vocabularies make them control tokens, some do not."""
    bundle = Bundle.read(bundle_folder)
    vocabulary = tokenizers.Tokenizer.from_buffer(bundle.tokenizer_json)
    (vocabulary.add_special_tokens if are_control_tokens else vocabulary.add_tokens)(_TAGS)
    vocabulary.add_tokens(["\n</parameter>"])  # or chance would never end a value
    vocabulary.add_special_tokens(["<|eos|>"])  # the bundle's own, <|end|>, is one of Harmony's markers
    folder = Path(tempfile.mkdtemp(dir=scratch))
    vocabulary.save(str(folder / TOKENIZER))
    manifest, size = bundle.manifest, vocabulary.get_vocab_size()
    changes = {
        "generation": replace(manifest.generation, eos_token_ids=(size - 1,)),
        "vocabulary": replace(manifest.vocabulary, token_count=size),
        "geometry": replace(manifest.geometry, vocab_size=size),
    }
    return Bundle(folder, replace(manifest, **changes))


def _mask(matcher):
    return np.unpackbits(np.frombuffer(matcher.allowed_tokens(), np.uint8), bitorder="little")


class ScriptedChat:
    def __init__(self, bundle, template, reasoning_parser=None, **options):
        self.tokenizer = Tokenizer(bundle)
        encoder = ChatEncoder(bundle, self.tokenizer, _LENGTH, template, reasoning_parser=reasoning_parser)
        self._frontend = Frontend(encoder, Capacity(_LENGTH, 1, _LENGTH, _LENGTH), FrontendOptions(**options))
        self._compiler = GrammarCompiler(bundle)
        self._eos = bundle.manifest.generation.eos_token_ids[0]

    def ask(self, messages=None, tools=(), choice="auto", schema=None, params=None, **conversation):
        messages = read_messages(messages or [{"role": "user", "content": "Go."}])
        asked = Conversation(messages, read_tools(tools), **conversation)
        request = ChatRequest(asked, params or SamplingParams(), read_tool_choice(choice, True), schema)
        return self._frontend.chat(request)

    def prompt(self, *args, **request):
        return self.tokenizer.decode(self.ask(*args, **request).job.prompt)

    def says(self, text, **request):
        """The reply if the model writes `text`, which is the same streamed or whole. None if the grammar forbids it."""
        tokens = [*self.tokenizer.encode(text, False), self._eos]
        if grammar := self.ask(**request).job.grammar:
            matcher = self._compiler.compile(grammar)
            for token in tokens:
                if not _mask(matcher)[token]:
                    return None
                matcher.advance(token)
        whole, streamed = (self._reply(self.ask(**request), tokens, streams) for streams in (False, True))
        assert whole == streamed
        return whole

    def random_replies(self, count, **request):
        """Replies that the request's grammar allows."""
        start = self._compiler.compile(self.ask(**request).job.grammar)
        # Tokens that end something are likelier, so that replies end, and so are those that test the parsers.
        spellings = map(
            self.tokenizer.token_bytes, range(self.tokenizer.bundle.manifest.vocabulary.token_count)
        )
        odds = np.array(
            [40 if re.search(rb'[<>"}\]]', one) else 1 if one.isascii() else 0.01 for one in spellings]
        )
        chance = random.Random(0)
        for _ in range(count):
            matcher, tokens = start.copy(), []
            while self._eos not in tokens[-1:]:
                allowed = np.flatnonzero(_mask(matcher)[: len(odds)])
                tokens += chance.choices(allowed.tolist(), odds[allowed])
                matcher.advance(tokens[-1])
                assert len(tokens) < _LENGTH, self.tokenizer.decode(tokens[:200])
            yield self._reply(self.ask(**request), tokens, streams=True)

    def _reply(self, output, tokens, streams):
        deltas = []
        for number, token in enumerate(tokens, 1):
            is_last = number == len(tokens)
            output.feed(Token(output.job.id, 0, token, 0.0, "stop" if is_last else None))
            deltas += output.take() if streams or is_last else []
        reasoning, content, pieces = group_parts(part for delta in deltas for part in delta.parts)
        arguments = {piece.index: "" for piece in pieces}
        for piece in pieces:
            arguments[piece.index] += piece.arguments
        return SimpleNamespace(
            text="".join(delta.text for delta in deltas),
            reasoning=reasoning,
            content=content,
            calls=[(piece.name, json.loads(arguments[piece.index])) for piece in pieces if piece.id],
            finish_reason=deltas[-1].finish_reason,
            reasoning_tokens=output.reasoning_tokens,
        )
