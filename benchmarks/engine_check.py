"""How far rounding and faults move a model's logits, beside the tolerance of the check on an engine's first load.

    python benchmarks/engine_check.py HuggingFaceTB/SmolLM2-135M-Instruct

It takes a Llama-like checkpoint and needs no GPU: transformers stands in for the engine, with FP8 and FP4
activations emulated. The reference is the same arithmetic with float32 in place of 16 bits, as at export. Each
figure is the largest error over the probe's rows. A star marks one that the check would stop at.
"""

import argparse
import contextlib

import torch
import transformers

from enginebox.export.verify.reference_run import PROBE_TEXT, PROBE_TOKENS
from enginebox.runtime.backends.engine_check import tolerance
from enginebox.runtime.bundle.reference_logits import relative_error

FP8_MAX = 448
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4_GROUP = 16
PERTURBED_RUNS = 4


def through_fp8(values):
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


def fp8_by_token(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return through_fp8(x / scales) * scales


def fp4_in_groups(x):
    groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % FP4_GROUP)).unflatten(-1, (-1, FP4_GROUP))
    largest = FP4_VALUES[-1]
    global_scale = groups.abs().max().clamp(min=1e-12) / (FP8_MAX * largest)
    scales = through_fp8(groups.abs().amax(-1, keepdim=True) / largest / global_scale) * global_scale
    nearest = torch.bucketize(groups.abs() / scales.clamp(min=1e-20), (FP4_VALUES[1:] + FP4_VALUES[:-1]) / 2)
    return (FP4_VALUES[nearest] * groups.sign() * scales).flatten(-2)[..., : x.shape[-1]]


FORMATS = {
    "float16": (torch.float16, None),
    "bfloat16": (torch.bfloat16, None),
    "fp8": (torch.bfloat16, fp8_by_token),
    "fp4": (torch.bfloat16, fp4_in_groups),
}


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **options):
        keys, values = (through_fp8(each.float()).to(each.dtype) for each in (keys, values))
        return super().update(keys, values, *arguments, **options)


def linear_layers(model):
    return [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]


def faults(model):
    """By name, the modules whose output is spoilt, and how."""
    layers, head_dim = model.model.layers, model.config.head_dim
    middle = layers[len(layers) // 2]

    def next_head(queries):
        return queries.roll(head_dim, -1)

    return {
        "one layer zeroed": ([middle.self_attn.o_proj, middle.mlp], torch.zeros_like),
        "heads swapped in one layer": ([middle.self_attn.q_proj], next_head),
        "heads swapped in all": ([layer.self_attn.q_proj for layer in layers], next_head),
        "scales doubled": (linear_layers(model), lambda y: 2 * y),
        "rows mixed up": ([model.lm_head], lambda y: y.roll(1, -2)),
        "a NaN": ([middle.mlp], lambda y: y.index_fill(-1, torch.tensor(0), torch.nan)),
    }


def perturbed(y):
    """Moves a value by up to about one step of its type, as another order of summing could."""
    steps = torch.finfo(y.dtype).eps * (torch.rand(y.shape) - 0.5)
    return (y.float() * (1 + steps)).to(y.dtype)


def logits(model, token_ids, quantise, modules=(), change=None, cache=None):
    def quantised(module, inputs):
        return quantise(inputs[0].float()).to(inputs[0].dtype)

    with contextlib.ExitStack() as hooks:
        for module in linear_layers(model) if quantise else []:
            hooks.enter_context(module.register_forward_pre_hook(quantised))
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda module, inputs, output: change(output)))
        return model(token_ids, cache=cache).logits[0].float().numpy()


def measure(name, unrounded, model, token_ids, quantise):
    reference = logits(unrounded, token_ids, quantise)

    def error(*change, cache=None):
        return max(
            map(relative_error, reference[1:], logits(model, token_ids, quantise, *change, cache=cache)[1:])
        )

    def marked(value, allowed):
        return f"{value:.3f}{'*' if value > allowed else ''}"

    rounding_error = error()
    column = {}
    for suffix, cache_dtype, make_cache in (("", "auto", lambda: None), (", fp8 cache", "fp8", Fp8Cache)):
        allowed = tolerance(name, rounding_error, cache_dtype)
        errors = [error(linear_layers(model), perturbed, cache=make_cache()) for _ in range(PERTURBED_RUNS)]
        column[f"tolerance{suffix}"] = f"{allowed:.3f}"
        column[f"rounding{suffix}"] = marked(max(errors), allowed)
    allowed = tolerance(name, rounding_error, "auto")
    return column | {fault: marked(error(*change), allowed) for fault, change in faults(model).items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    source = parser.parse_args().model
    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    def load(dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)

    token_ids = torch.tensor(
        [transformers.AutoTokenizer.from_pretrained(source).encode(PROBE_TEXT)[:PROBE_TOKENS]]
    )
    unrounded = load(torch.float32)
    columns = [
        measure(name, unrounded, load(dtype), token_ids, quantise)
        for name, (dtype, quantise) in FORMATS.items()
    ]
    print(f"{'':28}", *(f"{name:10}" for name in FORMATS))
    for row in columns[0]:
        print(f"{row:28}", *(f"{column[row]:10}" for column in columns))


if __name__ == "__main__":
    main()
