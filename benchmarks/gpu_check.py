"""Checks the kernels on this machine's GPU, then times them beside torch. It needs no TensorRT and no network.

    python benchmarks/gpu_check.py [--dry-run] [--only PART ...]

It runs from a checkout that is not installed, given NumPy, torch, Triton and cuda-bindings. With msgspec it also
times a whole model through our engine, and with the libraries for export and testing it checks tiny models against
transformers. With NCCL it checks several ranks, even on one GPU. --dry-run takes the same steps on the test doubles,
at toy sizes, and its timings mean nothing.
"""

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
_PARTS = (
    "kernels",
    "products",
    "delta-net",
    "experts",
    "model-timings",
    "attention-timings",
    "product-timings",
    "delta-net-timings",
    "expert-timings",
    "ranks",
    "models",
)
_FOR_WHOLE_MODELS = (
    "pytest",
    "onnx",
    "onnxruntime",
    "transformers",
    "msgspec",
    "tokenizers",
    "jinja2",
    "tqdm",
)
_MODEL_TESTS = (
    "tests/runtime/backends/test_contract.py",
    "tests/runtime/backends/tensorrt/test_generation.py",
)
_RANK_TESTS = "tests/runtime/backends/parallel/test_gpus.py"


class Outcomes:
    """A fault is noted and the run goes on, so that one run shows them all."""

    def __init__(self):
        self.failed = []

    @contextlib.contextmanager
    def of(self, name, success="passed"):
        began = time.monotonic()
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failed.append(name)
        print(f"{name}: {'FAILED' if name in self.failed else success} ({time.monotonic() - began:.0f} s)")


def check_kernels(gpu_arch, scratch, dry_run, outcomes):
    from enginebox.trt_plugins.driver import Device
    from enginebox.trt_plugins.interface import supports_fp8

    from support import device_draws, kernels

    checks = {
        "mixed step": lambda *given: kernels.check_attention(*given, kernels.MIXED_STEP),
        "split context": lambda *given: kernels.check_attention(*given, kernels.SPLIT_STEP),
        "long steps": lambda *given: kernels.check_attention(
            *given, [(3, 2)] if dry_run else kernels.LONG_STEP
        ),
        "graph replay": kernels.check_replay,
        "far blocks": kernels.check_far_blocks,
        "block copies": kernels.check_block_copies,
    }
    # The sampler is the same for every case, so it goes with the first.
    vocab_size = 101 if dry_run else 152_064
    only_once = {"draws": lambda device, cubins, _: device_draws.check_draws(device, cubins, vocab_size)}
    for name in ["80-partly-rotary"] if dry_run else kernels.CASES:
        case = kernels.CASES[name]
        if case.fp8 and not supports_fp8(gpu_arch):
            continue
        for title, check in (checks | only_once).items():
            with outcomes.of(f"{name}: {title}"), contextlib.closing(Device()) as device:
                check(device, kernels.load_kernels(device, case, gpu_arch, scratch / name), case)
        only_once = {}


def time_whole_model(gpu, scratch, dry_run):
    if not importlib.util.find_spec("msgspec"):
        print(
            "\nWhole-model timings: NOT RUN. The engine needs msgspec: install it, or add it to PYTHONPATH."
        )
        return
    from gpu_model import print_model_timings

    print_model_timings(gpu, scratch / "model", dry_run)


def check_several_ranks(scratch, dry_run, outcomes):
    """Returns whether they can run here."""
    from gpu_ranks import check_ranks, why_not

    if reason := why_not():
        print(f"Ranks: NOT RUN. {reason}")
        return False
    with outcomes.of("ranks"):
        check_ranks(scratch, dry_run)
    return True


def check_models(scratch, dry_run, with_ranks):
    missing = [name for name in _FOR_WHOLE_MODELS if not importlib.util.find_spec(name)]
    if missing:
        print(f"Whole models: NOT RUN, for lack of {', '.join(missing)}")
        return
    # The test suite runs these on the doubles, so a dry run only lists them.
    selection = ["-m", "gpu", "--collect-only"] if dry_run else ["-m", "gpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(scratch), os.getenv("PYTHONPATH", "")])}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection, *_MODEL_TESTS]
    command += [_RANK_TESTS] if with_ranks else []
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


def run_on_device(parts, scratch, dry_run, outcomes):
    import torch
    from gpu_delta_net import check_delta_nets, print_delta_net_timings
    from gpu_experts import check_mixtures, print_expert_timings
    from gpu_products import check_products, print_product_timings
    from gpu_timings import print_timings

    from enginebox.trt_plugins import probe
    from enginebox.trt_plugins.driver import Device

    gpu = probe.find_gpu() or sys.exit("No NVIDIA GPU was found. --dry-run needs none.")
    print(f"{gpu.name}, {gpu.arch}, CUDA {gpu.cuda}")
    timings = {
        "model-timings": lambda: time_whole_model(gpu, scratch, dry_run),
        "attention-timings": lambda: print_timings(gpu.arch, scratch / "timed", dry_run),
        "product-timings": lambda: print_product_timings(gpu.arch, scratch / "products", dry_run),
        "delta-net-timings": lambda: print_delta_net_timings(gpu.arch, scratch / "delta-net", dry_run),
        "expert-timings": lambda: print_expert_timings(gpu.arch, scratch / "experts", dry_run),
    }
    # Held throughout, or the driver would make its context again for each check.
    with contextlib.closing(Device()):
        if "kernels" in parts:
            check_kernels(gpu.arch, scratch, dry_run, outcomes)
        if "products" in parts:
            check_products(gpu.arch, scratch / "products", dry_run, outcomes)
        if "delta-net" in parts:
            check_delta_nets(gpu.arch, scratch / "delta-net", dry_run, outcomes)
        if "experts" in parts:
            check_mixtures(gpu.arch, scratch / "experts", dry_run, outcomes)
        for name, print_table in timings.items():
            if name in parts:
                with outcomes.of(name, "done"):
                    assert dry_run or torch.cuda.is_available(), "The timings need a build of torch for CUDA."
                    print_table()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    arguments = parser.parse_args()
    dry_run, outcomes, began = arguments.dry_run, Outcomes(), time.monotonic()
    sys.stdout.reconfigure(line_buffering=True)  # a run that is cut short still shows how far it came

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        (scratch / "enginebox").symlink_to(ROOT)  # the installed shape
        sys.path[:0] = [str(scratch), str(ROOT / "tests")]
        on_doubles = contextlib.nullcontext()
        if dry_run:
            import doubles

            on_doubles = doubles.installed(
                scratch, card={"arch": "sm89", "memory_bytes": 16 << 30, "names": ["Test double"] * 2}
            )
        with on_doubles:
            run_on_device(arguments.only, scratch, dry_run, outcomes)
            with_ranks = "ranks" in arguments.only and check_several_ranks(scratch, dry_run, outcomes)
        if "models" in arguments.only:
            with outcomes.of("models", "done"):
                check_models(scratch, dry_run, with_ranks)

    print(f"Took {time.monotonic() - began:.0f} s.", "A dry run: nothing was measured." if dry_run else "")
    if outcomes.failed:
        sys.exit(f"Failed: {'; '.join(outcomes.failed)}")


if __name__ == "__main__":
    main()
