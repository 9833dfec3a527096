"""A checkpoint's text files mean the same as Windows editors save them."""

import shutil

import pytest

from enginebox.export import export
from enginebox.runtime import EngineboxError
from enginebox.runtime.bundle.bundle import Bundle, seal
from enginebox.runtime.frontend.chat import ChatEncoder
from enginebox.runtime.text.tokenizer import Tokenizer

from support.checkpoints import CHAT_TEMPLATE, tiny_tokenizer
from support.vocabularies import write_json, write_small_tekken


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama.checkpoint, tmp_path / "checkpoint")


def contents(bundle):
    return {file.name: file.read_bytes() for file in bundle.iterdir()}


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "tekken.json", "merges.txt"])
def test_byte_order_marks_and_crlf_change_nothing(folder, tmp_path, vocabulary):
    if vocabulary != "tokenizer.json":
        (folder / "tokenizer.json").unlink()
        write_json(folder / "tokenizer_config.json", {})
    if vocabulary == "tekken.json":
        write_small_tekken(folder, "v7")
    elif vocabulary == "merges.txt":
        tiny_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("With\ntools")
    clean = export(folder, tmp_path / "clean")

    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jinja", ".txt"):
            file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert contents(export(folder, tmp_path / "saved")) == contents(clean)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_another_encoding_is_refused_by_name(folder, tmp_path, name):
    (folder / name).write_text((folder / name).read_text(encoding="utf-8"), encoding="utf-16")
    with pytest.raises(EngineboxError, match=f"{name} is not UTF-8.*Save it as UTF-8"):
        export(folder, tmp_path / "bundle")


def test_a_mark_that_an_earlier_release_stored_is_no_part_of_the_template(tiny_llama, tmp_path):
    bundle = Bundle.open(shutil.copytree(tiny_llama.bundle, tmp_path / "bundle"))
    (bundle.path / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8-sig")
    (bundle.path / "manifest.json").unlink()
    seal(bundle.path, bundle.manifest)
    assert Bundle.open(bundle.path).chat_template() == CHAT_TEMPLATE


def test_a_template_that_is_given_as_text_loses_its_mark(tiny_llama):
    """As with --chat-template "$(cat template.jinja)"."""
    bundle = Bundle.open(tiny_llama.bundle)
    chat = ChatEncoder(bundle, Tokenizer(bundle), 64, template="\N{BOM}<|turn|>")
    assert chat.encode([{"role": "user", "content": "Hello"}]) == [2]
