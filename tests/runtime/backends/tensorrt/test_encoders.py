"""The backend, the plugin and the kernels together give transformers' embeddings and scores."""

import dataclasses

import pytest
import torch
import transformers

from enginebox.export import export
from enginebox.runtime import LLM
from enginebox.runtime.backends.engine_check import worst_row
from enginebox.runtime.bundle.bundle import REFERENCE_LOGITS
from enginebox.runtime.bundle.reference_logits import ReferenceLogits

from support.encoders import TEXTS, assert_close, save_encoder, save_reranker

SMALL = {"max_num_seqs": 2, "max_model_len": 40, "max_num_batched_tokens": 40}


@torch.no_grad()
def test_an_embedder_in_cuda_graphs_and_its_check_on_first_load(machine, tmp_path):
    checkpoint = save_encoder(tmp_path / "checkpoint")
    model = transformers.AutoModel.from_pretrained(checkpoint)
    bundle = export(checkpoint, tmp_path / "bundle", target=machine.target)
    with LLM(bundle, **SMALL) as llm:
        for result in llm.embed([TEXTS[0], "a", [7]]):
            states = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0]
            assert_close(result.embedding, states.mean(0), 5e-3)

        assert llm._backend.capacity.num_blocks < 8  # it takes no more of the GPU than one step needs
        reference = ReferenceLogits.load(bundle / REFERENCE_LOGITS)
        assert worst_row(llm._backend, reference, 0.05, whole_inputs=True).error < 0.01
        shifted = dataclasses.replace(reference, logits=reference.logits[::-1])
        assert worst_row(llm._backend, shifted, 0.05, whole_inputs=True).error > 0.05


@torch.no_grad()
def test_a_reranker_in_eager_steps(machine, tmp_path):
    checkpoint = save_reranker(tmp_path / "checkpoint")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    pairs = transformers.AutoTokenizer.from_pretrained(checkpoint)(
        ["the tide"] * 2, TEXTS[1:3], padding=True, return_tensors="pt"
    )
    with LLM(
        export(checkpoint, tmp_path / "bundle", target=machine.target), enforce_eager=True, **SMALL
    ) as llm:
        scores = [each.score for each in llm.score("the tide", TEXTS[1:3])]
    assert scores == pytest.approx(model(**pairs).logits[:, 0].sigmoid().tolist(), abs=2e-3)
