"""--verify catches a mistake that transformers is handed too."""

import logging
import shutil

import pytest
import torch

from enginebox.export import export
from enginebox.export.quantization import compressed_tensors
from enginebox.export.verify.perplexity import PLAIN_TEXT
from enginebox.runtime import EngineboxError

from support.checkpoints import edit_tensors, tiny_model, tiny_tokenizer
from support.quantised import save_compressed


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A plain and an int4 checkpoint of a tiny model that has learnt the paragraph."""
    model = tiny_model(hidden_size=64, intermediate_size=64, num_attention_heads=4, num_hidden_layers=1)
    model.model.embed_tokens.weight.data += 0.3  # the shared direction that longer training gives
    ids = torch.tensor([tiny_tokenizer().encode(PLAIN_TEXT)[:256]])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(30):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()

    folder = tmp_path_factory.mktemp("trained")
    model.save_pretrained(folder / "plain")
    tiny_tokenizer().save_pretrained(folder / "plain")
    save_compressed(shutil.copytree(folder / "plain", folder / "int4"), "W4A16", model, group_size=32)
    return folder


def test_a_model_that_reads_the_paragraph_passes(trained, tmp_path, caplog):
    caplog.set_level(logging.INFO, "enginebox")
    export(trained / "int4", tmp_path / "bundle", verify=True)
    assert "perplexity on a plain English paragraph" in caplog.text and "Verified" in caplog.text
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_misread_weights_fail_and_leave_nothing(trained, tmp_path, monkeypatch):
    right = compressed_tensors.bit_fields
    monkeypatch.setattr(compressed_tensors, "bit_fields", lambda words, bits: right(words, bits)[:, ::-1])
    with pytest.raises(EngineboxError, match="Verification failed: the perplexity"):
        export(trained / "int4", tmp_path / "bundle", verify=True)
    assert not list(tmp_path.iterdir())


def test_plain_weights_that_read_badly_in_transformers_too_get_a_warning(trained, tmp_path, caplog):
    folder = shutil.copytree(trained / "plain", tmp_path / "plain")
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": -tensors["lm_head.weight"]})
    export(folder, tmp_path / "bundle", verify=True)
    assert "check the weights and the tokenizer" in caplog.text
