"""Embeddings and scores on the CPU equal those of sentence-transformers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError, RequestError, SamplingParams

from support.checkpoints import edit_json, edit_tensors, save_checkpoint
from support.encoders import (
    LONG_TEXT,
    MAX_LENGTH,
    TEXTS,
    assert_close,
    save_encoder,
    save_old_modules,
    save_reranker,
    write_json,
)

ALL_TEXTS = [*TEXTS, LONG_TEXT]


def loaded(checkpoint, **options):
    return LLM(export(checkpoint, checkpoint.with_name("bundle"), dtype="float32"), threads=1, **options)


def embedded(llm, texts=ALL_TEXTS, **options):
    return [each.outputs.embedding for each in llm.embed(texts, **{"truncate_prompt_tokens": -1, **options})]


def scored(llm, *sides, **options):
    return [each.outputs.score for each in llm.score(*sides, **{"truncate_prompt_tokens": -1, **options})]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """Mean pooling and normalisation in the old layout, exported with the defaults."""
    folder = tmp_path_factory.mktemp("embedder")
    checkpoint = save_old_modules(save_encoder(folder / "checkpoint"), "mean_tokens", max_seq_length=140)
    bundle = export(checkpoint, folder / "bundle", verify=True)
    with LLM(bundle, threads=2) as llm:
        yield SimpleNamespace(llm=llm, bundle=bundle, oracle=SentenceTransformer(str(checkpoint)))


def test_the_default_export_multiplies_in_16_bits_and_stays_close(usual):
    assert json.loads((usual.bundle / "manifest.json").read_text())["dtype"] == "float16"
    assert_close(embedded(usual.llm), usual.oracle.encode(ALL_TEXTS), 2e-3)


def test_the_batch_and_the_threads_change_no_bit(usual):
    texts = ALL_TEXTS * 3
    with LLM(usual.bundle, threads=1, max_num_seqs=1) as alone:
        assert embedded(usual.llm, texts) == embedded(alone, texts)


def test_dimensions_token_ids_and_a_shorter_cut(usual):
    (result,) = usual.llm.embed(TEXTS[0])
    assert embedded(usual.llm, [result.prompt_token_ids]) == [result.embedding]
    cut = usual.oracle.encode(TEXTS, truncate_dim=8)
    assert_close(
        embedded(usual.llm, TEXTS, dimensions=8), torch.nn.functional.normalize(torch.tensor(cut)), 3e-3
    )
    assert np.linalg.norm(embedded(usual.llm, TEXTS[0], normalize=False)) > 2
    (short,) = usual.llm.embed(LONG_TEXT * 1000, truncate_prompt_tokens=9)
    assert (
        short.prompt_token_ids == usual.oracle.tokenizer(LONG_TEXT, truncation=True, max_length=9).input_ids
    )


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        (["a", LONG_TEXT], {}, r"140 tokens, but input\[1\] has \d+ tokens.*truncate_prompt_tokens"),
        ([LONG_TEXT * 1000], {}, "input has 840000 characters"),
        ([" " * 20_000 + "a"], {"truncate_prompt_tokens": -1}, "input has 20001 characters"),
        ([[5] * 141], {}, "input has 141 tokens"),
        ([[]], {}, "input is empty"),
        ([[10**6]], {}, "token ids run from"),
        (["\ud800"], {}, "not valid Unicode"),
        (["a"], {"truncate_prompt_tokens": 141}, "limit of 140"),
        (["a"], {"truncate_prompt_tokens": 1}, "special tokens alone take 2"),
        (["a"], {"dimensions": 33}, "from 1 to 32"),
        (["a"], {"prompt_name": "query"}, "no prompt named 'query'"),
    ],
)
def test_bad_input_is_refused(usual, texts, options, words):
    with pytest.raises(RequestError, match=words):
        usual.llm.embed(texts, **options)


def test_what_a_model_cannot_do_is_refused(usual, tiny_bundle):
    with pytest.raises(RequestError, match="with embed or score"):
        usual.llm.generate("a")
    with LLM(tiny_bundle, threads=1) as llm, pytest.raises(RequestError, match="with generate"):
        llm.embed("a")
    with pytest.raises(EngineboxError, match="up to 140 tokens in one step"):
        LLM(usual.bundle, max_num_batched_tokens=64)


def test_a_release_that_knows_no_tasks_finds_a_required_key_missing(usual):
    assert "generation" not in json.loads((usual.bundle / "manifest.json").read_text())


@pytest.mark.parametrize("model_type", ["roberta", "xlm-roberta"])
def test_a_bare_encoder_is_pooled_by_its_mean(tmp_path, model_type):
    checkpoint = save_encoder(tmp_path / "checkpoint", model_type, transformers.AutoModelForMaskedLM)
    with loaded(checkpoint) as llm:
        assert_close(embedded(llm), SentenceTransformer(str(checkpoint)).encode(ALL_TEXTS))


def test_every_pooling_mode_dense_layers_and_prompts_in_the_new_layout(tmp_path):
    modes = modules.Pooling.POOLING_MODES
    stages = [
        modules.Transformer(str(save_encoder(tmp_path / "base")), max_seq_length=40),
        modules.Pooling(32, modes, include_prompt=False),
        modules.Dense(32 * len(modes), 24),
        modules.Dense(24, 16, bias=False, activation_function=None),
    ]
    prompts = {"query": "ask: ", "document": "the tide: ", "topic": "on: "}
    oracle = SentenceTransformer(
        modules=stages, prompts=prompts, default_prompt_name="topic", similarity_fn_name="euclidean"
    )
    oracle.save(str(tmp_path / "checkpoint"), create_model_card=False)
    with loaded(tmp_path / "checkpoint") as llm:
        assert_close(embedded(llm), oracle.encode(ALL_TEXTS))
        assert_close(embedded(llm, prompt_name="query"), oracle.encode(ALL_TEXTS, prompt_name="query"))
        expected = oracle.similarity(oracle.encode_query(TEXTS[:1]), oracle.encode_document(ALL_TEXTS))
        assert_close(scored(llm, TEXTS[0], ALL_TEXTS), expected[0])


def test_an_early_checkpoint_with_a_word_list_and_tensorflows_names(tmp_path):
    checkpoint = save_old_modules(save_encoder(tmp_path / "checkpoint"), "cls_token", do_lower_case=True)
    edit_json(checkpoint / "tokenizer_config.json", do_lower_case=False, truncation_side="left")
    expected = SentenceTransformer(str(checkpoint)).encode(ALL_TEXTS)

    words = json.loads((checkpoint / "tokenizer.json").read_text())["model"]["vocab"]
    (checkpoint / "tokenizer.json").unlink()
    (checkpoint / "vocab.txt").write_bytes("\r\n".join(sorted(words, key=words.get)).encode("utf-8-sig"))
    edit_tensors(
        checkpoint,
        lambda tensors: {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        },
    )
    with loaded(checkpoint) as llm:
        assert_close(embedded(llm), expected)


@pytest.mark.parametrize(("switch", "step_tokens"), [("lasttoken", 20), ("weightedmean_tokens", None)])
def test_a_decoder_embeds(tmp_path, switch, step_tokens):
    checkpoint = tmp_path / "checkpoint"
    save_checkpoint(checkpoint, "qwen3")
    save_old_modules(checkpoint, switch, max_seq_length=100)
    edit_json(checkpoint / "tokenizer_config.json", pad_token="<|end|>")
    with loaded(checkpoint, max_num_batched_tokens=step_tokens) as llm:
        first = embedded(llm)
        assert_close(first, SentenceTransformer(str(checkpoint)).encode(ALL_TEXTS))
        assert embedded(llm) == first  # for the last token, from cached prefixes


def test_the_runner_chooses_what_a_decoder_does(tmp_path):
    checkpoint, ids = tmp_path / "checkpoint", [5, 6, 7]
    model = save_checkpoint(checkpoint, "qwen3")
    with torch.no_grad():
        state = model.model(torch.tensor([ids])).last_hidden_state[0, -1]
    with LLM(export(checkpoint, tmp_path / "embeds", dtype="float32", runner="pooling"), threads=1) as llm:
        assert_close(embedded(llm, [ids])[0], state / state.norm())

    save_old_modules(checkpoint, "lasttoken")
    with LLM(export(checkpoint, tmp_path / "generates", runner="generate"), threads=1) as llm:
        (reply,) = llm.generate([ids], SamplingParams(max_tokens=1, temperature=0))
    assert list(reply.choices[0].token_ids) == [model.lm_head(state).argmax()]
    with pytest.raises(EngineboxError, match="BertModel, which cannot generate"):
        export(save_encoder(tmp_path / "encoder"), tmp_path / "refused", runner="generate")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("bert", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("roberta", {"type_vocab_size": 1}),
        ("xlm-roberta", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
    ],
)
def test_rerankers(tmp_path, model_type, changes):
    checkpoint = save_reranker(tmp_path / "checkpoint", model_type, **changes)
    oracle = CrossEncoder(str(checkpoint))
    pairs = [(query, text) for query in (TEXTS[0], TEXTS[3], LONG_TEXT) for text in ALL_TEXTS]
    with loaded(checkpoint) as llm:
        assert_close(scored(llm, *zip(*pairs, strict=True)), oracle.predict(pairs))
        logits = oracle.predict(pairs[:5], activation_fn=torch.nn.Identity())
        assert_close(scored(llm, TEXTS[0], ALL_TEXTS, use_activation=False), logits)
        with pytest.raises(RequestError, match=rf"{MAX_LENGTH} tokens, but documents\[4\].*with its query"):
            llm.score("a", ALL_TEXTS)
        with pytest.raises(RequestError, match="2 queries and 4 documents"):
            llm.score(TEXTS[:2], TEXTS)


def test_a_reranker_in_the_new_layout_over_two_ranks(tmp_path):
    oracle = CrossEncoder(
        str(save_reranker(tmp_path / "base")), activation_fn=torch.nn.Identity(), max_length=30
    )
    oracle.save(str(tmp_path / "checkpoint"), create_model_card=False)
    with LLM(
        export(tmp_path / "checkpoint", tmp_path / "bundle", dtype="float32", tensor_parallel_size=2)
    ) as llm:
        assert_close(
            scored(llm, "the tide", ALL_TEXTS), oracle.predict([("the tide", text) for text in ALL_TEXTS])
        )


def test_an_input_that_gives_nan_fails_alone(tmp_path):
    checkpoint = save_encoder(tmp_path / "checkpoint")
    table = "embeddings.word_embeddings.weight"
    edit_tensors(checkpoint, lambda all: all | {table: all[table].index_fill(0, torch.tensor(5), torch.nan)})
    with loaded(checkpoint) as llm:
        expected = embedded(llm, [[7, 8]])
        with pytest.raises(EngineboxError, match="NaN"):
            llm.embed([[7, 8], [7, 5]])
        assert embedded(llm, [[7, 8]]) == expected


def with_module(kind, settings):
    def change(folder):
        listed = json.loads((folder / "modules.json").read_text())
        write_json(folder / "modules.json", [*listed, {"path": "2_It", "type": kind}])
        write_json(folder / "2_It/config.json", settings)

    return change


def with_file(name, **settings):
    return lambda folder: write_json(folder / name, settings)


def as_bare(**changes):
    def change(folder):
        (folder / "modules.json").unlink()
        edit_json(folder / "config.json", **changes)

    return change


DENSE = "sentence_transformers.models.Dense"
UNSUPPORTED = {
    "LayerNorm": with_module("sentence_transformers.models.LayerNorm", {}),
    "pylate.models.Dense": with_module("pylate.models.Dense", {}),
    "use_residual": with_module(DENSE, {"out_features": 8, "use_residual": True}),
    "Mish": with_module(DENSE, {"out_features": 8, "activation_function": "torch.nn.Mish"}),
    "module_input_name": with_module(DENSE, {"out_features": 8, "module_input_name": "token_embeddings"}),
    "has no model.safetensors": with_module(DENSE, {"out_features": 8}),
    "pooling_mode": with_file("1_Pooling/config.json", pooling_mode="attention"),
    "processing_kwargs": with_file(
        "sentence_bert_config.json", processing_kwargs={"text": {"max_length": 4}}
    ),
    "message": with_file("sentence_bert_config.json", modality_config={"message": {}}),
    "SparseEncoder": with_file("config_sentence_transformers.json", model_type="SparseEncoder"),
    "position_embedding_type": as_bare(position_embedding_type="relative_key"),
    "BertForTokenClassification": as_bare(architectures=["BertForTokenClassification"]),
    "num_labels 2": as_bare(architectures=["BertForSequenceClassification"], id2label={0: "no", 1: "yes"}),
}


@pytest.mark.parametrize("words", UNSUPPORTED)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, words):
    checkpoint = save_old_modules(save_encoder(tmp_path / "checkpoint"), normalize=False)
    UNSUPPORTED[words](checkpoint)
    with pytest.raises(EngineboxError, match=words):
        export(checkpoint, tmp_path / "bundle")
