from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def adapted(tiny_llama, tmp_path_factory):
    """A bundle with room for two adapters, three adapters' folders, and the oracle for each. Not to be changed."""
    import torch

    from enginebox.export import export

    from support.adapters import save_adapter

    folder, base = tmp_path_factory.mktemp("lora"), tiny_llama.model
    settings = {
        "attention": {
            "target_modules": ["q_proj", "v_proj"],
            "dtype": torch.bfloat16,
            "layers_to_transform": 1,
        },
        "patterns": {
            "use_rslora": True,
            "rank_pattern": {"gate_proj": 16, r"^model\.layers\.0\.self_attn\.k_proj": 1},
            "alpha_pattern": {r"layers\.1\..*_proj": 2},
            "dtype": torch.float16,
        },
        "pickled": {"safe_serialization": False},
    }
    models = {
        name: save_adapter(folder / name, base, seed, **own)
        for seed, (name, own) in enumerate(settings.items())
    }
    return SimpleNamespace(
        bundle=export(tiny_llama.checkpoint, folder / "bundle", enable_lora=True, max_loras=2),
        folders={name: folder / name for name in settings},
        models={None: base, **models},
    )
