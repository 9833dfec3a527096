"""Tiny checkpoints that embed or score, with sentence-transformers' files."""

import json
import string

import torch
import transformers

from .checkpoints import randomised, tiny_tokenizer

MAX_LENGTH = 150  # more than one span of the CPU's attention, and one tile of the GPU's
TEXTS = [
    "The boats go out before light.",
    "Café <pad> [SEP] 港口",
    "a",
    "the tide rises, and THE TIDE falls; " * 4,
]
LONG_TEXT = "harbour wall, " * 60

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def save_encoder(folder, model_type="bert", auto=transformers.AutoModel, **changes):
    tokenizer = _tokenizer(model_type)
    tokenizer.model_max_length = MAX_LENGTH
    tokenizer.save_pretrained(folder)
    settings = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "num_labels": 1}
    config = transformers.AutoConfig.for_model(
        model_type, max_position_embeddings=MAX_LENGTH + 10, **_SIZES, **settings | changes
    )
    randomised(auto.from_config(config)).save_pretrained(folder)
    return folder


def save_reranker(folder, model_type="bert", **changes):
    return save_encoder(folder, model_type, transformers.AutoModelForSequenceClassification, **changes)


def save_old_modules(folder, *switches, normalize=True, **transformer_settings):
    """As releases before 5 wrote them. With Normalize they wrote no file, only an empty folder."""
    kinds = ["Transformer", "Pooling", "Normalize"][: 2 + normalize]
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    pooling = {"word_embedding_dimension": 32, **{f"pooling_mode_{name}": True for name in switches}}
    write_json(folder / "1_Pooling/config.json", pooling)
    if transformer_settings:
        write_json(folder / "sentence_bert_config.json", transformer_settings)
    return folder


def write_json(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def assert_close(actual, expected, tolerance=1e-4):
    """The tolerance is a share of the largest value."""
    expected = torch.as_tensor(expected)
    actual = torch.as_tensor(actual, dtype=expected.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def _tokenizer(model_type):
    characters = string.ascii_letters + string.punctuation
    if model_type == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "tide", *characters]
        words += [f"##{letter}" for letter in string.ascii_letters]
        return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if model_type == "roberta":
        words = [*special, *sorted(word for word in tiny_tokenizer().get_vocab() if len(word) == 1), "<mask>"]
        return transformers.RobertaTokenizer(
            vocab={word: index for index, word in enumerate(words)}, merges=[]
        )
    words = [*special, "▁", "▁the", "▁tide", *characters, "<mask>"]
    return transformers.XLMRobertaTokenizer(vocab=[(word, -1.0) for word in words])
