"""Real tokenizer files from the mistral-common package, and exporting a tokenizer with no weights."""

import functools
import json
import random
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import mistral_common

from enginebox.export.checkpoint.config import read_config
from enginebox.export.tokenizer.convert import export_tokenizer
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.frontend.chat import ChatEncoder
from enginebox.runtime.text.tokenizer import Tokenizer

_DATA = Path(mistral_common.__file__).parent / "data"
MISTRAL_FILES = {
    "tokenizer.model.v1": _DATA / "tokenizer.model.v1",
    "tokenizer.model.v2": _DATA / "mistral_instruct_tokenizer_240216.model.v2",
    "tokenizer.model.v3": _DATA / "mistral_instruct_tokenizer_240323.model.v3",
    "tokenizer.model.v7": _DATA / "mistral_instruct_tokenizer_241114.model.v7",
    "tekken.json": _DATA / "tekken_240911.json",
}

_PASSAGES = [
    "The ferry's late; we'll wait, WON'T we?",
    " one leading space",
    "   three, and  two  between, and two after  ",
    "def area(r):\n    if r < 0:\n\t\traise ValueError(r)\r\n\n    return 3.14159 * r**2  # m²\n",
    "In 2024,  1234567 of them paid €0.50\n\n1. first",
    "Grüße aus Köln, café, cafe\u0301, İstanbul, Ελλάδα, Привет, мир",
    "港口的早晨很安静。\u3000こんにちは 안녕하세요 สวัสดี नमस्ते مرحبا שלום",
    "👩‍👩‍👧 🇳🇴 🫠 \U00020bb7 \x00 \x7f \xa0 ﬁ",
    "a/b//c\n/d <0x41> http://x.test/?q=1",
    "",
    "\n",
]


def _shuffled_passages():
    generator = random.Random(0)
    parts = [passage[start : start + 7] for passage in _PASSAGES for start in range(0, len(passage), 3)]
    return ["".join(generator.choices(parts, k=8)) for _ in range(200)]


TEXTS = [*_PASSAGES, *(f"x{' ' * count}y" for count in range(50)), " " * 33, *_shuffled_passages()]


def write_json(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))


def export_vocabulary(folder, model_type="mistral", **config):
    """What serving would load from the tokenizer files in `folder`."""
    write_json(folder / "config.json", {"model_type": model_type, "vocab_size": 140000, **config})
    output = Path(tempfile.mkdtemp(dir=folder))
    vocabulary, eos_id = export_tokenizer(folder, read_config(folder), output)
    manifest = SimpleNamespace(vocabulary=vocabulary, files=[file.name for file in output.iterdir()])
    bundle = Bundle(output, manifest)
    tokenizer = Tokenizer(bundle)
    chat = ChatEncoder(bundle, tokenizer, max_model_len=4096)
    return SimpleNamespace(tokenizer=tokenizer, chat=chat, vocabulary=vocabulary, eos_id=eos_id)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def exported_mistral_file(name):
    """Converting takes seconds, so tests share the result."""
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    shutil.copy(MISTRAL_FILES[name], folder / name)
    return export_vocabulary(folder)


@functools.cache
def official_tokenizer(name):
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    return MistralTokenizer.from_file(MISTRAL_FILES[name])


@functools.cache
def _tekken_start():
    tekken = json.loads(MISTRAL_FILES["tekken.json"].read_bytes())
    return tekken["config"], tekken["vocab"][:3000]


def write_small_tekken(folder, version, more_tokens=()):
    """The newer form, which lists its special tokens, with the first words of the real vocabulary."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    config, words = _tekken_start()
    names = [entry["token_str"].value for entry in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    special = [
        {"rank": rank, "token_str": name, "is_control": True}
        for rank, name in enumerate([*names, "[ARGS]", "[CALL_ID]", *more_tokens])
    ]
    sizes = {"default_vocab_size": 2900, "default_num_special_tokens": 30, "version": version}
    write_json(folder / "tekken.json", {"config": config | sizes, "vocab": words, "special_tokens": special})
    return folder / "tekken.json"
