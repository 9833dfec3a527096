"""Whole bundles, each with the transformers model that says what it must compute."""

import hashlib
import itertools
import json

import ml_dtypes
import numpy as np
import tokenizers
import torch
import transformers

from ..checkpoints import VOCAB_SIZE, randomised, tiny_model
from .cpu_graph import CpuGraph
from .decoder import Decoder, geometry_of
from .tensorrt_graph import TensorRtGraph
from .vision import write_vision
from .weights import ENCODINGS, plain, quantised

SHORT_LENGTH = 12
IMAGE_TOKENS = {"[IMG]": 3, "[IMG_BREAK]": 4, "[IMG_END]": 5}
VISION = {
    "patch_size": 6,
    "merge_size": 2,
    "max_size": 90,
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2, 0.3, 0.4],
    "hidden_size": 64,
    "image_token_id": 3,
    "break_token_id": 4,
    "end_token_id": 5,
}

_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.2],
    "long_factor": [1.5, 4.0, 9.0],
}
_QUANTIZATION = dict.fromkeys(ENCODINGS, "compressed-tensors") | {"int4-act-order": "gptq"}
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '[IMG]' }}{% endfor %}"
    "{% endif %}{% endfor %}"
)


def _mistral3():
    text = {
        "model_type": "mistral",
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 256,
        "eos_token_id": 1,
    }
    text |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "sliding_window": None}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    tower = {"model_type": "pixtral", "patch_size": 6, "image_size": 90, "hidden_act": "silu"}
    tower |= {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.Mistral3Config(
        text_config=text,
        vision_config=tower,
        image_token_index=VISION["image_token_id"],
        spatial_merge_size=VISION["merge_size"],
        multimodal_projector_bias=True,
        tie_word_embeddings=False,
    )
    return randomised(transformers.Mistral3ForConditionalGeneration(config))


MODELS = {
    "rotary": lambda: tiny_model("llama"),
    "partial-longrope": lambda: tiny_model(
        "phi3", original_max_position_embeddings=SHORT_LENGTH, rope_parameters=dict(_LONGROPE)
    ),
    "window-and-soft-cap": lambda: tiny_model("gemma2", sliding_window=5),
    "learned-positions": lambda: tiny_model("opt"),
    "alibi": lambda: tiny_model("mpt", n_heads=4, d_model=64),
    **{name: lambda: tiny_model("llama", num_hidden_layers=1, **_WHOLE_GROUPS) for name in ENCODINGS},
    "vision": _mistral3,
}
TEXT_MODELS = [name for name in MODELS if name != "vision"]
MIXED_ENCODINGS = ["fp8-by-row", "nvfp4", "int4-act-order", "int8-by-row"]


def write_bundle(folder, name, target="cpu", dtype="float32", encodings=None):
    """Returns the model, in float32, with exactly the weights that the bundle holds.

    The layers' projections take turns at `encodings`. By default they are plain, unless `name` is an encoding.
    """
    folder.mkdir(exist_ok=True)
    model = MODELS[name]()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype)).float()

    graph_type = CpuGraph if target == "cpu" else TensorRtGraph
    weight_of = _weights_in(encodings or ([name] if name in ENCODINGS else None))
    has_vision = name == "vision"
    Decoder(graph_type(folder / "model.onnx", _DTYPES[dtype]), model, weight_of).write(has_vision)
    if has_vision:
        write_vision(graph_type(folder / "vision.onnx", _DTYPES[dtype]), model)
    _write_tokenizer(folder)

    manifest = {
        "format_version": 1,
        "target": target,
        "dtype": dtype,
        "quantization": _QUANTIZATION.get(name),
        "source": {"name": name, "revision": None, "model_type": model.config.model_type},
        "geometry": geometry_of(model.config.get_text_config()),
        "vocabulary": {
            "token_count": VOCAB_SIZE,
            "longest_token_chars": len("[IMG_BREAK]"),
            "special_tokens": {"bos_token": "<s>", "eos_token": "</s>"},
        },
        "generation": {
            "eos_token_ids": [1],
            "temperature": 1.0,
            "top_k": 0,
            "top_p": 1.0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        },
        "vision": VISION if has_vision else None,
        "engine": None if target == "cpu" else _write_stale_engine(folder, target, has_vision),
        "tools": {"enginebox": "0.1.0"},
        "files": _file_records(folder),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return model


def _weights_in(encodings):
    if not encodings:
        return plain
    random, turns = np.random.default_rng(0), itertools.cycle(encodings)
    return lambda *modules: quantised(next(turns), random, *modules)


def _write_tokenizer(folder):
    """After the special tokens, each id stands for the character with that code."""
    special = ["<s>", "</s>", "<pad>", *IMAGE_TOKENS]
    tokens = special + [chr(code) for code in range(len(special), VOCAB_SIZE)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)


def _write_stale_engine(folder, target, has_vision):
    """Compiled files of plugin version 1 are never read again, as the engine is rebuilt from the graph."""
    (folder / "kernels").mkdir()
    names = ["model.plan", "kernels/index.json", "kernels/decode.float16.cubin"]
    for name in [*names, "vision.plan"] if has_vision else names:
        (folder / name).write_text("stale")
    return {
        "tensorrt_version": "11.4.0.106" if target == "tensorrt" else "1.7.1.116",
        "gpu_arch": "sm120",
        "plugin_version": "1",
        "max_tokens": 8192,
        "max_sequences": 1024,
    }


def _file_records(folder):
    contents = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
    return {
        file.relative_to(folder).as_posix(): {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for file, data in contents.items()
    }
