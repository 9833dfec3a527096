"""Quantised tiny checkpoints. Each function returns the model with the weights that the files stand for."""

import contextlib
import json

import numpy as np
import torch
from safetensors.torch import save_file

from .checkpoints import edit_json, edit_tensors, save_checkpoint

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
_USUALLY_PLAIN = ("embed", "lm_head", "model.vision", "model.multi")


def pack_fields(fields, bits):
    """Unsigned fields along the last axis into int32 words, the first in the lowest bits."""
    by_word = fields.astype(np.uint32).reshape(*fields.shape[:-1], -1, 32 // bits)
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    return torch.from_numpy(np.bitwise_or.reduce(by_word << shifts, axis=-1).view(np.int32))


def random_layer(random, outputs, inputs, bits, group_size, act_order=False, symmetric=False):
    """Codes [outputs, inputs], zeros and scales [outputs, groups], each input's group, and their weights.

    With an `act_order` of "by-width", layers that read the same inputs have the same order, as in real checkpoints.
    """
    group_of = np.arange(inputs) // (inputs if group_size == -1 else group_size)
    shape = (outputs, group_of[-1] + 1)
    middle = 2 ** (bits - 1)
    codes = random.integers(0, 2**bits, (outputs, inputs))
    zeros = np.full(shape, middle) if symmetric else random.integers(middle - 2, middle + 2, shape)
    scales = (random.uniform(0.2, 0.4, shape) / 2**bits).astype(np.float16)
    if act_order:
        shuffler = np.random.default_rng(inputs) if act_order == "by-width" else random
        group_of = shuffler.permutation(group_of)
    weights = (codes - zeros[:, group_of]) * scales[:, group_of].astype(np.float64)
    return codes, zeros, scales, group_of, torch.from_numpy(weights).float()


def gptq_tensors(codes, zeros, scales, group_of, bits, version):
    ones = {4: 0x11111111, 8: 0x01010101}[bits] if version == "gptq" else 0
    return {
        "qweight": pack_fields(codes, bits).T.contiguous(),
        "qzeros": pack_fields(np.ascontiguousarray(zeros.T), bits) - ones,  # on whole words, as in GPTQModel
        "scales": torch.from_numpy(scales.T.copy()),
        "g_idx": torch.from_numpy(group_of.astype(np.int32)),
    }


def awq_tensors(codes, zeros, scales):
    def packed(fields):
        shuffled = fields.T.reshape(fields.shape[1], -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack_fields(shuffled.reshape(fields.shape[1], -1), 4).contiguous()

    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": torch.from_numpy(scales.T.copy())}


def _save(folder, quantization_config, quantise_layer, model_type="llama", model=None, ignore=_USUALLY_PLAIN):
    """Given a saved `model`, it quantises that one."""
    model = model or save_checkpoint(folder, model_type, **SIZES)
    state = dict(model.state_dict())
    for name, module in model.named_modules():
        if isinstance(module, (torch.nn.Linear, torch.nn.Embedding)) and not any(
            part in name for part in ignore
        ):
            tensors, module.weight.data = quantise_layer(module.weight.data)
            vars(module).update(
                {suffix: tensors[suffix] for suffix in tensors if suffix.startswith("input_")}
            )
            del state[f"{name}.weight"]
            state |= {f"{name}.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}
        elif name.endswith(".experts"):
            del state[f"{name}.gate_up_proj"], state[f"{name}.down_proj"]
            state |= _experts_one_by_one(name, module, quantise_layer)
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return model


def _experts_one_by_one(name, experts, quantise_layer):
    state = {}
    for index, (gate_up, down) in enumerate(
        zip(experts.gate_up_proj.data, experts.down_proj.data, strict=True)
    ):
        for projection, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            tensors, weight[:] = quantise_layer(weight.clone())
            for suffix, tensor in tensors.items():
                state[f"{name}.{index}.{projection}_proj.{suffix}"] = tensor.contiguous()
    return state


def save_gptq(
    folder,
    bits=4,
    group_size=64,
    version="gptq",
    act_order=False,
    symmetric=False,
    model=None,
    ignore=_USUALLY_PLAIN,
):
    random = np.random.default_rng(0)

    def quantise(weight):
        *parts, weights = random_layer(random, *weight.shape, bits, group_size, act_order, symmetric)
        return gptq_tensors(*parts, bits, version) | {"bias": torch.zeros(len(weight))}, weights

    config = {"bits": bits, "group_size": group_size, "desc_act": act_order, "checkpoint_format": version}
    return _save(
        folder, config | {"quant_method": "gptq", "sym": symmetric}, quantise, model=model, ignore=ignore
    )


def save_awq(folder, model=None, ignore=_USUALLY_PLAIN):
    random = np.random.default_rng(0)

    def quantise(weight):
        codes, zeros, scales, _, weights = random_layer(random, *weight.shape, bits=4, group_size=64)
        return awq_tensors(codes, zeros, scales), weights

    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
    return _save(folder, config, quantise, "qwen2", model, ignore)


def save_compressed(folder, preset, model=None, fused=True, ignore=_USUALLY_PLAIN, **changes):
    """Scales, rounding, packing and the config all come from the compressed-tensors library.

    When `fused`, projections of one input share their global and input scales, as llm-compressor has them do.
    """
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig, fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    format_name = infer_module_format(torch.nn.Linear, scheme).value

    def quantise(weight):
        height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        if arguments.strategy == "tensor":
            height = len(weight)
        blocks = weight.reshape(len(weight) // height, height, -1, width)
        largest = torch.tensor(0.9) if fused else weight.abs().max()
        largest_input = 30 * largest
        global_scale = generate_gparam(-largest, largest) if preset.startswith("NVFP4") else None
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
        if arguments.strategy == "tensor":
            scale, zero = scale.reshape(1), zero.reshape(1)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        if global_scale is not None:
            state["weight_global_scale"] = global_scale
        compressed = BaseCompressor.get_value_from_registry(format_name).compress(state, scheme)
        if preset == "NVFP4":
            compressed["input_global_scale"] = generate_gparam(-largest_input, largest_input)
        elif preset == "FP8":
            compressed["input_scale"] = (largest_input / 448).reshape(1)
        return compressed, fake_quantize(weight, scale, zero, arguments, global_scale=global_scale).float()

    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=format_name,
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    model = _save(folder, config.model_dump(mode="json"), quantise, model=model, ignore=ignore)
    model.input_activations = scheme.input_activations
    return model


def rounded_by_the_library(module, inputs, arguments):
    """The activations as compressed-tensors itself quantises them for this layer."""
    from compressed_tensors.quantization import QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    module.quantization_status = QuantizationStatus.FROZEN
    return forward_quantize(module, inputs, "input", arguments)


@contextlib.contextmanager
def quantising_activations(model):
    """For a model from `save_compressed`, which otherwise runs with its weights alone quantised."""

    def hook(module, inputs):
        return rounded_by_the_library(module, *inputs, model.input_activations)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and not any(part in name for part in _USUALLY_PLAIN):
                hooks.enter_context(module.register_forward_pre_hook(hook))
        yield model


def save_fp8_blocks(folder, model=None, ignore=_USUALLY_PLAIN):
    """As Qwen3's FP8 checkpoints are."""

    def quantise(weight):
        blocks = weight.reshape(-1, 32, weight.shape[1] // 64, 64)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        tensors = {"weight": codes.reshape(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
        return tensors, (codes.float() * scales).reshape(weight.shape)

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 64]}
    return _save(folder, config, quantise, "qwen3", model, ignore)


def save_modelopt(folder, algorithm, model=None, fused=True):
    """The numbers that compressed-tensors gives, under ModelOpt's names and with its hf_quant_config.json."""
    preset = {"FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC"}.get(algorithm, algorithm)
    model = save_compressed(folder, preset, model, fused)

    def renamed(name, tensor):
        if not name.endswith(("_scale", "_packed")):
            return name, tensor
        if name.endswith("_global_scale"):
            name = name.replace("weight_global_scale", "weight_scale_2").replace("_global", "")
            return name, 1 / tensor.squeeze()
        return name.replace("weight_packed", "weight"), tensor.squeeze()

    edit_tensors(folder, lambda tensors: dict(renamed(*item) for item in tensors.items()))
    edit_json(folder / "config.json", quantization_config=None)
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    content = {"producer": {"name": "modelopt", "version": "0.49.0"}, "quantization": settings}
    (folder / "hf_quant_config.json").write_text(json.dumps(content))
    return model


def save_fp8_dividing(folder, method="row"):
    """As GPTQModel writes FP8."""

    def quantise(weight):
        height, width = {"tensor": weight.shape, "row": (1, weight.shape[1]), "block": (32, 64)}[method]
        blocks = weight.reshape(len(weight) // height, height, -1, width)
        divisors = 448 / blocks.abs().amax((1, 3), keepdim=True)
        codes = (blocks * divisors).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors = {"weight": codes.reshape(weight.shape), "weight_scale_inv": divisors.squeeze()}
        return tensors, (codes.float() / divisors).reshape(weight.shape)

    config = {
        "quant_method": "fp8",
        "format": "float8_e4m3fn",
        "weight_scale_method": method,
        "weight_block_size": [32, 64] if method == "block" else None,
        "weight_scale_semantics": "inverse",
    }
    return _save(folder, config, quantise)


QUANTISED = {
    "gptq-v1": lambda folder: save_gptq(folder),
    "gptq-v2-act-order": lambda folder: save_gptq(folder, version="gptq_v2", act_order=True),
    "gptq-symmetric-by-row": lambda folder: save_gptq(folder, group_size=-1, symmetric=True),
    "gptq-8-bit": lambda folder: save_gptq(folder, bits=8, group_size=32),
    "awq": save_awq,
    "fp8-by-tensor": lambda folder: save_compressed(folder, "FP8"),
    "fp8-by-row": lambda folder: save_compressed(folder, "FP8_DYNAMIC"),
    "fp8-by-block": lambda folder: save_compressed(folder, "FP8_BLOCK", block_structure=[32, 64]),
    "fp8-plain": save_fp8_blocks,
    "int8": lambda folder: save_compressed(folder, "W8A8"),
    "int4": lambda folder: save_compressed(folder, "W4A16"),
    "int4-asymmetric": lambda folder: save_compressed(folder, "W4A16_ASYM", group_size=32),
    "nvfp4": lambda folder: save_compressed(folder, "NVFP4"),
    "nvfp4-unfused": lambda folder: save_compressed(folder, "NVFP4", fused=False),
    "nvfp4-weights-only": lambda folder: save_compressed(folder, "NVFP4A16"),
}
