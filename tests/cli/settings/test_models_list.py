import pytest

from enginebox.cli.models.starting import ModelSet
from enginebox.cli.settings.sources import load_settings
from enginebox.runtime import EngineboxError

TWO = """
quantize: int8
seed: 1
models:
  - model: ./a
    seed: 2
    threads: 2
  - {model: org/b, served_model_name: b, quantize: int4}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(text, command="serve", **flags):
        (tmp_path / "models.yaml").write_text(text)
        return load_settings(tmp_path / "models.yaml", flags, command)

    return loaded


def test_an_entry_beats_the_top_level_and_a_flag_beats_both(load, tmp_path):
    settings = load(TWO, threads=4)
    assert (settings.seed, settings.threads) == (1, 4)
    assert settings.models[0] == {"model": str(tmp_path / "a"), "seed": 2}


@pytest.mark.parametrize("name", ["b", "org/b"])
def test_a_named_model_picks_its_entry(load, name):
    settings = load(TWO, "export", model=name)
    assert (settings.model, settings.quantize, settings.models) == ("org/b", "int4", ())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models: [a, b]", "line 1: models must be a list, and each entry needs"),
        ("models:\n  model: a", "line 2: models must be a list"),
        ("models:\n- model: a\n- seed: 1", "line 3: models must be a list"),
        ("models:\n- model: a\n  port: 1", "line 3: port is for the whole server"),
        ("models:\n- model: a\n  models: []", "line 3: there is no setting models"),
        ("models:\n- &a {model: a}\n- <<: *a", "Put what the models share at the top level"),
        ("model: c\nmodels:\n- model: a", "c is not among them"),
        ("models:\n- model: a\n- model: a", "Two models are named a"),
        ("models:\n- model: a\n- model: b\n  max-num-seqs: 0", "b: --max-num-seqs must be"),
    ],
)
def test_a_wrong_list_is_refused(load, text, words):
    with pytest.raises(EngineboxError, match=words):
        ModelSet(load(text))


def test_the_only_entry_of_a_list_is_named_like_any_other(load):
    with pytest.raises(EngineboxError, match=r"^org/a: --threads"):
        ModelSet(load("models: [{model: org/a, threads: 0}]"))
