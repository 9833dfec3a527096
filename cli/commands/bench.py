"""`enginebox bench`: measures a running server (--url), or batches in this process (--offline)."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import math
import os
import random
import time
from pathlib import Path
from typing import Any, Callable

from ...export.options import ExportSettings
from ...runtime.errors import EngineboxError
from ...runtime.options import EngineSettings, flag
from ...runtime.sampling.params import SamplingParams
from ..api_client import ApiClient, add_client_arguments, printable
from ..bench import online, plot, prompts
from ..bench.results import Run
from ..settings.fields import SETTINGS
from ..settings.flags import add_flag

# The flags that belong to one mode only, with their defaults. argparse is not told these defaults, so that a
# flag that was given in the wrong mode can be noticed and refused.
_ONLINE: dict[str, Any] = {
    "model": None,
    "api_key": None,
    "endpoint": "completions",
    "num_prompts": 64,
    "max_concurrency": [8],
    "request_rate": None,
    "prefix_len": 0,
    "prompts": None,
    "no_ignore_eos": False,
}
_OFFLINE: dict[str, Any] = {"batch_size": [8], "num_iters": 10, "config": None}
# The settings of `serve` that --offline takes as flags. --seed is the benchmark's own.
_ENGINE_FLAGS = (
    *("revision", "tokenizer", "download_dir"),
    *(field.name for field in dataclasses.fields(ExportSettings)),
    *(field.name for field in dataclasses.fields(EngineSettings) if field.name != "seed"),
)
_DEFAULT_INPUT_LEN = 128
_NOT_REPORTED = ("command", "api_key", "json", "plot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _number(int, 1, 10_000_000)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--url", help="load this OpenAI-compatible server, such as http://127.0.0.1:8000/v1")
    mode.add_argument("--offline", metavar="MODEL", help="time batches of a bundle or model in this process")

    add = parser.add_argument
    add("--input-len", type=count, metavar="N", help=f"tokens in a prompt (default: {_DEFAULT_INPUT_LEN})")
    add("--output-len", type=count, default=128, metavar="N", help="tokens in a reply (default: 128)")
    add("--n", type=count, default=1, metavar="N", help="replies to each prompt (default: 1)")
    add("--temperature", type=_number(float, 0, 100), metavar="X", help="default: 0, or 1 with --n above 1")
    add("--seed", type=int, metavar="N", help="default: a new one, so that no prompt is in a server's cache")
    add("--json", type=Path, metavar="FILE", help="write the results here")
    add("--plot", type=Path, metavar="FILE.svg", help="draw the results here")

    group = parser.add_argument_group("with --url")
    add_client_arguments(group)
    add = group.add_argument
    add("--endpoint", choices=("completions", "chat"), help="default: completions")
    add("--num-prompts", type=count, metavar="N", help="requests in a run (default: 64)")
    clients = _number(int, 1, 4096)
    add(
        "--max-concurrency", type=clients, nargs="+", metavar="N", help="clients; a run for each (default: 8)"
    )
    rate = _number(float, 0.001, 1e6)
    add("--request-rate", type=rate, metavar="X", help="arrivals per second (default: when a client is free)")
    add("--prefix-len", type=_number(int, 0, 10_000_000), metavar="N", help="tokens that all prompts share")
    add("--prompts", type=Path, metavar="FILE", help="send this file's lines instead of random words")
    add("--no-ignore-eos", action="store_true", default=None, help="for servers that refuse `ignore_eos`")

    add = parser.add_argument_group("with --offline").add_argument
    add("--batch-size", type=count, nargs="+", metavar="N", help="prompts; a run for each (default: 8)")
    add("--num-iters", type=count, metavar="N", help="batches in a run (default: 10)")
    add("--config", metavar="FILE", help="the engine's settings, as for `enginebox serve`")

    group = parser.add_argument_group("with --offline, as for `enginebox serve`")
    for name in _ENGINE_FLAGS:
        setting = SETTINGS[name]
        add_flag(
            group, dataclasses.replace(setting, default=False) if name == "enable_prefix_caching" else setting
        )


def run(arguments: argparse.Namespace) -> None:
    _settle(arguments)
    _check_outputs(arguments)
    generator = random.Random(arguments.seed)
    is_online = arguments.url is not None
    runs = _run_online(arguments, generator) if is_online else _run_offline(arguments, generator)

    if arguments.json:
        settings = {name: value for name, value in vars(arguments).items() if name not in _NOT_REPORTED}
        report = {"settings": settings, "runs": [run.summary() for run in runs]}
        _write(arguments.json, json.dumps(report, indent=2, default=str) + "\n")
    if arguments.plot:
        title = f"{arguments.model} at {arguments.url}" if is_online else arguments.offline
        _write(arguments.plot, plot.draw(printable(title), runs))
    failed = sum(sum(run.errors.values()) for run in runs)
    if failed:
        raise EngineboxError(f"{failed} requests failed. The latencies are those of the others.")


def _run_online(arguments: argparse.Namespace, generator: random.Random) -> list[Run]:
    if arguments.prompts:
        supply = prompts.file_prompts(arguments.prompts)
    else:
        supply = prompts.random_prompts(generator, arguments.input_len, arguments.prefix_len)
    client = ApiClient(arguments.url, arguments.api_key)
    arguments.model = arguments.model or client.first_model()
    workload = online.Workload(
        client,
        arguments.model,
        chat=arguments.endpoint == "chat",
        output_len=arguments.output_len,
        n=arguments.n,
        temperature=arguments.temperature,
        ignore_eos=not arguments.no_ignore_eos,
    )

    try:
        online.send(workload, next(supply), time.perf_counter())
    except EngineboxError as error:
        hint = " Try --no-ignore-eos." if "ignore_eos" in str(error) else ""
        raise EngineboxError(f"The warm-up request failed. {error}{hint}") from None

    runs = []
    for concurrency in arguments.max_concurrency:
        batch = list(itertools.islice(supply, arguments.num_prompts))
        runs.append(online.measure(workload, batch, concurrency, arguments.request_rate, generator))
        print(runs[-1].table(), end="\n\n", flush=True)
    return runs


def _run_offline(arguments: argparse.Namespace, generator: random.Random) -> list[Run]:
    from ..bench import offline
    from ..settings.sources import load_settings

    # With prefix caching, a short prompt that came up twice would cost nothing the second time.
    flags = {"model": arguments.offline, "enable_prefix_caching": False, **_engine_flags(arguments)}
    settings = load_settings(arguments.config, flags)
    params = SamplingParams(
        max_tokens=arguments.output_len, n=arguments.n, temperature=arguments.temperature, ignore_eos=True
    )
    runs = offline.measure(
        settings, params, arguments.input_len, arguments.batch_size, arguments.num_iters, generator
    )
    for run in runs:
        print(run.table(), end="\n\n")
    return runs


def _engine_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in _ENGINE_FLAGS}


def _settle(arguments: argparse.Namespace) -> None:
    """Fills in the defaults, and refuses flags that could only be ignored."""
    is_online = arguments.url is not None
    own, foreign = (_ONLINE, _OFFLINE) if is_online else (_OFFLINE, _ONLINE)
    misplaced = [name for name in foreign if vars(arguments).pop(name) is not None]
    if is_online:
        misplaced += _engine_flags(arguments)
    if misplaced:
        raise EngineboxError(f"{flag(misplaced[0])} goes with {'--offline' if is_online else '--url'} only.")
    has_file = is_online and arguments.prompts
    if has_file and (arguments.input_len or arguments.prefix_len):
        raise EngineboxError("--input-len and --prefix-len shape random prompts. Drop them, or --prompts.")

    defaults = {
        **own,
        "input_len": None if has_file else _DEFAULT_INPUT_LEN,
        "temperature": 0.0 if arguments.n == 1 else 1.0,
        "seed": random.getrandbits(32),
    }
    for name, default in defaults.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    if is_online and not has_file and arguments.prefix_len > arguments.input_len:
        raise EngineboxError(
            f"--prefix-len is part of --input-len, so it cannot be more than {arguments.input_len}."
        )


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Checked before the run, so that its results are not lost to a file that cannot be written."""
    if arguments.plot and arguments.plot.suffix.lower() != ".svg":
        raise EngineboxError(f"--plot writes SVG. Name a file that ends in .svg, not {arguments.plot}.")
    for path in filter(None, (arguments.json, arguments.plot)):
        exists = os.path.exists(path)
        is_file_name = not os.path.isdir(path) if exists else os.path.isdir(path.parent)
        if not (is_file_name and os.access(path if exists else path.parent, os.W_OK)):
            raise EngineboxError(f"Cannot write {path}. Name a file in a folder that you can write to.")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise EngineboxError(f"Cannot write {path}: {error.strerror}.") from None


def _number(kind: type, lowest: float, highest: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            what = "an integer" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"must be {what} from {lowest} to {highest}, not {text}")
        return value

    return parse
