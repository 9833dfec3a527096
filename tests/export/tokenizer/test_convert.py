"""Every kind of tokenizer file gives the ids that its maker's library gives."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

from enginebox.export.tokenizer.convert import _quick_to_load
from enginebox.runtime.errors import EngineboxError, RequestError

from support.checkpoints import tiny_tokenizer
from support.vocabularies import (
    MISTRAL_FILES,
    TEXTS,
    export_vocabulary,
    exported_mistral_file,
    official_tokenizer,
    write_json,
    write_small_tekken,
)

HELLO = [{"role": "user", "content": "Hello"}]


def assert_same_ids(exported, encode, texts=TEXTS):
    for text in texts:
        assert exported.tokenizer.encode(text) == encode(text), repr(text)


def copy_sentencepiece(folder, version="v1"):
    shutil.copy(MISTRAL_FILES[f"tokenizer.model.{version}"], folder / "tokenizer.model")
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"), add_bos=True)


def train_sentencepiece(folder, **options):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS),
            model_writer=file,
            vocab_size=500,
            minloglevel=2,
            num_threads=1,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"), add_bos=True)


def tiny_backend():
    return tokenizers.Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())


@pytest.mark.parametrize("name", MISTRAL_FILES)
def test_mistrals_files_alone(name):
    official = official_tokenizer(name).instruct_tokenizer.tokenizer
    exported = exported_mistral_file(name)
    texts = [*TEXTS, "see[REFERENCE_DOC_1]and [REF] 2[/REF]", "[REFERENCE_DOC_12] says"]
    assert_same_ids(exported, lambda text: official.encode(text, bos=True, eos=False), texts)
    assert (exported.vocabulary.token_count, exported.eos_id) == (official.n_words, official.eos_id)
    assert set(exported.tokenizer.control_tokens) - {0} == set(official.special_ids) - {0}


def test_img_is_one_id_with_or_without_a_list_of_special_tokens(tmp_path):
    official = Tekkenizer.from_file(write_small_tekken(tmp_path, "v11"))
    listed = export_vocabulary(tmp_path)
    assert_same_ids(listed, lambda text: official.encode(text, bos=True, eos=False))
    assert listed.tokenizer.encode("[IMG][ARGS]", add_special_tokens=False) == [10, 20]
    assert exported_mistral_file("tekken.json").tokenizer.encode("[IMG]", add_special_tokens=False) == [10]


def test_sentencepiece_alone_outside_mistral_has_no_chat_template(tmp_path):
    official = copy_sentencepiece(tmp_path)
    exported = export_vocabulary(tmp_path, "llama")
    assert_same_ids(exported, official.encode)
    with pytest.raises(RequestError, match="no chat template"):
        exported.chat.encode(HELLO)


@pytest.mark.parametrize("legacy, bracket", [(True, "▁["), (False, "[")])
def test_sentencepiece_with_its_config(tmp_path, legacy, bracket):
    official = copy_sentencepiece(tmp_path)
    settings = {
        "legacy": legacy,
        "add_bos_token": False,
        "eos_token": {"__type": "AddedToken", "content": "<|done|>", "normalized": True},
        "added_tokens_decoder": {
            "1": {"content": "<s>", "special": True, "normalized": True},
            "32000": {"content": "<|done|>", "special": True, "normalized": True},
        },
        "chat_template": "{{ bos_token }}[{{ messages[0].content }}{{ eos_token }}",
    }
    write_json(tmp_path / "tokenizer_config.json", settings)
    exported = export_vocabulary(tmp_path)
    assert_same_ids(exported, lambda text: official.encode(text)[1:])
    assert exported.chat.encode(HELLO) == [1, *official.piece_to_id([bracket, "Hello"]), 32000]
    assert exported.eos_id == 32000


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram", "byte_fallback": True},
        {"model_type": "bpe"},
        # As Gemma's
        {
            "model_type": "bpe",
            "byte_fallback": True,
            "add_dummy_prefix": False,
            "remove_extra_whitespaces": False,
            "normalization_rule_name": "identity",
            "user_defined_symbols": ["▁▁", "▁▁▁▁", "\n"],
        },
    ],
)
def test_other_sentencepiece_settings(tmp_path, options):
    official = train_sentencepiece(tmp_path, **options)
    assert_same_ids(export_vocabulary(tmp_path, "llama"), official.encode, TEXTS[:62])


@pytest.mark.parametrize("class_name", ["GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizer", None])
def test_tokenizer_json_splits_words_whatever_class_is_named(tmp_path, class_name):
    backend = tiny_backend()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("h", "isolated"), backend.pre_tokenizer]
    )
    expected = {text: backend.encode(text).ids for text in TEXTS}
    backend.enable_truncation(5)
    backend.enable_padding(length=5)
    backend.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": class_name})
    exported = export_vocabulary(tmp_path, "llama", bos_token_id=0, eos_token_id=1)
    assert_same_ids(exported, expected.get)
    assert exported.vocabulary.special_tokens == {"bos_token": "<|begin|>", "eos_token": "<|end|>"}


@pytest.mark.parametrize(
    "model_type, settings",
    [("gpt2", {}), ("qwen2", {}), ("opt", {"add_bos_token": True, "bos_token": "<|begin|>"})],
)
def test_vocab_and_merges(tmp_path, model_type, settings):
    tiny_backend().model.save(str(tmp_path))
    write_json(tmp_path / "tokenizer_config.json", settings)
    exported = export_vocabulary(tmp_path, model_type)
    assert_same_ids(exported, transformers.AutoTokenizer.from_pretrained(tmp_path).encode)
    assert exported.tokenizer.encode("") == ([0] if model_type == "opt" else [])


def test_tekken_is_preferred_to_its_conversion_but_not_to_a_fine_tunes(tmp_path):
    official = Tekkenizer.from_file(write_small_tekken(tmp_path, "v7"))
    converted = tokenizers.Tokenizer.from_file(str(export_vocabulary(tmp_path).tokenizer.file))
    converted.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    converted.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(export_vocabulary(tmp_path), lambda text: official.encode(text, bos=True, eos=False))

    converted.add_special_tokens(["<|new|>"])
    converted.save(str(tmp_path / "tokenizer.json"))
    assert export_vocabulary(tmp_path).tokenizer.encode("<|new|>") == [1, 2900]


def split_as_llama_3(backend):
    pattern = tokenizers.Regex(TikTokenConverter().pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(pattern, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return backend


@pytest.mark.parametrize(
    "model_type, keeps_tekken", [("mistral", False), ("llama", False), ("mistral", True)]
)
def test_mistrals_wrong_pattern_is_corrected(tmp_path, caplog, model_type, keeps_tekken):
    tekken_file = write_small_tekken(tmp_path, "v7")
    official = Tekkenizer.from_file(tekken_file)
    wrong = split_as_llama_3(tokenizers.Tokenizer.from_file(str(export_vocabulary(tmp_path).tokenizer.file)))
    wrong.add_special_tokens(["<|new|>"])
    wrong.save(str(tmp_path / "tokenizer.json"))
    if not keeps_tekken:
        tekken_file.unlink()

    expected = {text: official.encode(text, bos=True, eos=False) for text in [*TEXTS, "'The' 'sea'"]}
    assert any(wrong.encode(text).ids != ids for text, ids in expected.items())
    assert_same_ids(export_vocabulary(tmp_path, model_type), expected.get, expected)
    assert "known to be wrong" in caplog.text


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_that_pattern_stays_with_another_vocabulary(tmp_path, caplog, model_type):
    backend = split_as_llama_3(tiny_backend())
    backend.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(export_vocabulary(tmp_path, model_type), lambda text: backend.encode(text).ids)
    assert ("known to be wrong" in caplog.text) == (model_type == "mistral")


def test_tokenizer_json_is_preferred_to_sentencepiece(tmp_path):
    copy_sentencepiece(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_same_ids(export_vocabulary(tmp_path), tiny_tokenizer().encode)


def test_older_side_files_name_and_add_tokens(tmp_path):
    tiny_backend().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "added_tokens.json", {"<plain>": 401, "<stop>": 400})
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<stop>"}})
    write_json(tmp_path / "chat_template.json", {"chat_template": "<plain>{{ eos_token }}"})
    exported = export_vocabulary(tmp_path)
    assert exported.chat.encode(HELLO) == [401, 400]
    assert set(exported.tokenizer.control_tokens) == {0, 1, 2, 400}


def test_a_separate_template_for_tools_is_used_with_tools(tmp_path):
    tiny_backend().save(str(tmp_path / "tokenizer.json"))
    templates = [{"name": "default", "template": "<|end|>"}, {"name": "tool_use", "template": "<|turn|>"}]
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": templates})
    chat = export_vocabulary(tmp_path).chat
    assert chat.encode(HELLO) == [1]
    assert chat.encode(HELLO, tools=[{"type": "function"}]) == [2]


def test_an_added_token_that_contradicts_the_vocabulary_is_refused(tmp_path):
    tiny_backend().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": {"7": {"content": "<new>"}}})
    with pytest.raises(EngineboxError, match=r"tokenizer_config\.json.*<new> the id 7"):
        export_vocabulary(tmp_path)


def test_export_needs_no_torch(tmp_path, tiny_llama):
    folders = [tmp_path / name for name in ("tekken", "sentencepiece", "merges")]
    for folder in folders:
        folder.mkdir()
    tekken_file = write_small_tekken(folders[0], "v3")
    write_json(tekken_file, json.loads(tekken_file.read_text()) | {"special_tokens": None})
    train_sentencepiece(folders[1], model_type="bpe")
    tiny_backend().model.save(str(folders[2]))
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from enginebox.export import export\n"
        "for folder in sys.argv[2:]: export(sys.argv[1], folder + '/bundle', tokenizer=folder)"
    )
    subprocess.run([sys.executable, "-c", script, tiny_llama.checkpoint, *folders], check=True)
    assert all((folder / "bundle/tokenizer.json").is_file() for folder in folders)


@pytest.mark.skipif("TEST_OLDEST_PYTHON" not in os.environ, reason="TEST_OLDEST_PYTHON is not set")
def test_the_oldest_tokenizers_library_gives_the_same_ids(tmp_path):
    """TEST_OLDEST_PYTHON is a Python 3.8 with the serving dependencies."""
    writers = {
        "marked-once": copy_sentencepiece,
        "unigram": lambda folder: train_sentencepiece(folder, model_type="unigram", byte_fallback=True),
        "merges": lambda folder: tiny_backend().model.save(str(folder)),
    }
    exported = [exported_mistral_file(name).tokenizer for name in ("tekken.json", "tokenizer.model.v7")]
    for name, write in writers.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name)
        exported.append(export_vocabulary(tmp_path / name, "qwen2").tokenizer)
    texts = [*TEXTS, "<s>[INST] a[REF]b [IMG][/INST]</s> c"]
    script = (
        "import json, sys, tokenizers\n"
        "encodings = tokenizers.Tokenizer.from_file(sys.argv[1]).encode_batch(json.load(sys.stdin))\n"
        "print([encoding.ids for encoding in encodings])"
    )
    for tokenizer in exported:
        command = [os.environ["TEST_OLDEST_PYTHON"], "-c", script, tokenizer.file]
        printed = subprocess.check_output(command, input=json.dumps(texts), text=True)
        assert json.loads(printed) == [tokenizer.encode(text) for text in texts]


@pytest.mark.parametrize("first", ["a", "a b", "#version"])
def test_every_merge_survives_the_spelling_that_loads_faster(first):
    vocabulary = {first: 0, "c": 1, first + "c": 2}
    original = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(first, "c")]))
    assert tokenizers.Tokenizer.from_str(_quick_to_load(original)).to_str() == original.to_str()
