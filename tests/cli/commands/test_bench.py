"""`enginebox bench`. These also run on Python 3.8."""

import json
import random
import threading
import time
from xml.etree import ElementTree

import pytest

from enginebox.cli.arguments import parse
from enginebox.cli.bench.online import Timing, record
from enginebox.cli.bench.prompts import random_prompts
from enginebox.cli.bench.results import Run
from enginebox.cli.commands import bench as bench_command
from enginebox.runtime import EngineboxError

from support.command import assert_refused, run, serving
from support.scripted_api import DONE, event, said, scripted_api

SVG = "{http://www.w3.org/2000/svg}"
REPLY = [said("a"), said("b", "length"), event(usage={"prompt_tokens": 5, "completion_tokens": 2}), DONE]


@pytest.fixture
def bench(tmp_path):
    """Runs the command in this process, and returns its report."""

    def bench(*arguments):
        _, parsed = parse(["bench", "--json", str(tmp_path / "report.json"), *map(str, arguments)])
        bench_command.run(parsed)
        return json.loads((tmp_path / "report.json").read_text())

    return bench


def test_the_table_report_and_plot_agree_with_the_server(tiny_bundle, tmp_path):
    report_file, plot_file = tmp_path / "report.json", tmp_path / "plot.svg"
    with serving(tiny_bundle, "--kv-cache-tokens", 2048) as server:
        flags = ["--url", server.url, "--num-prompts", 6, "--input-len", 8, "--output-len", 20, "--n", 2]
        outputs = ["--json", report_file, "--plot", plot_file, "--api-key", "secret"]
        result = run("bench", *flags, *outputs, "--max-concurrency", 1, 3, "--endpoint", "chat")
        assert result.returncode == 0, result.stderr
        assert server.metric("enginebox_generation_tokens_total") == (1 + 6 + 6) * 2 * 20
        assert_refused(run("bench", "--url", server.url, "--input-len", 5000), "warm-up", "400")

    runs = json.loads(report_file.read_text())["runs"]
    plot = ElementTree.parse(plot_file)
    assert [(run["concurrency"], run["completed"], run["output_tokens"]) for run in runs] == [
        (1, 6, 240),
        (3, 6, 240),
    ]
    for summary in runs:
        latency = summary["latency_ms"]
        assert 0 < latency["first_token"]["p50"] < latency["whole"]["p50"] <= 1000 * summary["seconds"]
        assert f"{latency['whole']['p99']:.2f}" in result.stdout
        assert f"{240 / summary['seconds']:.1f}" in [label.text for label in plot.iter(f"{SVG}text")]
    assert len(list(plot.iter(f"{SVG}polyline"))) >= 4
    assert "secret" not in report_file.read_text() + plot_file.read_text() + result.stdout


def test_offline_times_whole_batches(bench, tiny_bundle, tmp_path):
    (tmp_path / "engine.yaml").write_text("kv-cache-tokens: 1024\nmax-model-len: 32\nthreads: 1\n")
    flags = ["--offline", tiny_bundle, "--config", tmp_path / "engine.yaml", "--output-len", 5, "--n", 2]
    report = bench(
        *flags, "--input-len", 7, "--batch-size", 1, 4, "--num-iters", 3, "--plot", tmp_path / "p.svg"
    )

    counts = [(run["completed"], run["input_tokens"], run["output_tokens"]) for run in report["runs"]]
    assert counts == [(3, 21, 30), (12, 84, 120)]
    assert len(list(ElementTree.parse(tmp_path / "p.svg").iter(f"{SVG}polyline"))) == 2
    with pytest.raises(EngineboxError, match="32"):
        bench(*flags, "--input-len", 40)

    report = bench(*flags, "--input-len", 40, "--max-model-len", 64, "-tp", 1, "--num-iters", 1)
    assert report["settings"]["max_model_len"] == 64  # a flag beats the file
    with pytest.raises(EngineboxError, match="exported with size 1"):
        bench(*flags, "--tensor-parallel-size", 2)


def test_latencies_follow_their_definitions():
    measured = Run(1, seconds=10)
    arrivals = {0: [3.0, 4.0, 7.0], 1: [3.5, 8.0]}
    record(measured, Timing(1.0, 9.0, arrivals, {"prompt_tokens": 11, "completion_tokens": 8}))

    assert measured.latencies == {
        "first_token": [2],
        "inter_token": [1, 3, 4.5],
        "per_token": [2],  # 6 seconds for each choice's 3 later tokens
        "whole": [8],
    }
    summary = measured.summary()
    assert (summary["output_tokens_per_second"], summary["input_tokens_per_second"]) == (0.8, 1.1)
    assert summary["latency_ms"]["inter_token"]["p50"] == 3000


def test_the_role_chunk_is_no_first_token_and_missing_usage_is_pointed_out(bench):
    def answer(_):
        yield event(choices=[{"delta": {"role": "assistant", "content": ""}}])
        time.sleep(0.1)
        yield from [said("a"), said("b"), said("c", "length"), DONE]

    with scripted_api(answer) as api:
        (summary,) = bench("--url", api.url, "--endpoint", "chat", "--num-prompts", 2)["runs"]
    assert summary["latency_ms"]["first_token"]["p50"] >= 100
    assert summary["output_tokens"] == 6 and "no usage" in summary["warnings"][0]


def test_exactly_the_clients_asked_for_are_at_work(bench):
    together = threading.Barrier(3, timeout=60)
    places = threading.Semaphore(3)

    def answer(_):
        if len(api.bodies) == 1:  # the warm-up
            return REPLY
        if not places.acquire(blocking=False):
            return 500, "A fourth client."
        together.wait()
        places.release()
        return REPLY

    with scripted_api(answer) as api:
        (summary,) = bench("--url", api.url, "--num-prompts", 9, "--max-concurrency", 3)["runs"]
    assert summary["completed"] == 9
    assert len({body["prompt"] for body in api.bodies}) == 10


def test_at_a_fixed_rate_the_wait_for_a_client_counts(bench):
    def answer(_):
        time.sleep(0.05)
        return REPLY

    with scripted_api(answer) as api:
        report = bench("--url", api.url, "--num-prompts", 5, "--max-concurrency", 1, "--request-rate", 1e6)
    assert report["runs"][0]["latency_ms"]["whole"]["max"] >= 249


def test_failures_are_counted_and_fail_the_command_but_lose_no_result(bench, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufeffgood\r\n\r\nbad\r\n".encode())
    with scripted_api(lambda body: REPLY if body["prompt"] == "good" else (429, "Busy.")) as api:  # noqa: SIM117
        with pytest.raises(EngineboxError, match="3 requests failed"):
            bench("--url", api.url, "--prompts", tmp_path / "prompts.txt", "--num-prompts", 6)

    (summary,) = json.loads((tmp_path / "report.json").read_text())["runs"]
    assert (summary["completed"], summary["failed"], summary["output_tokens"]) == (3, 3, 6)
    assert "429: Busy." in next(iter(summary["errors"]))


def test_a_server_that_refuses_ignore_eos_can_be_measured(bench):
    with scripted_api(lambda body: (400, "Unknown: ignore_eos") if "ignore_eos" in body else REPLY) as api:
        with pytest.raises(EngineboxError, match="--no-ignore-eos"):
            bench("--url", api.url)
        assert bench("--url", api.url, "--no-ignore-eos", "--num-prompts", 1)["runs"][0]["completed"] == 1


def test_random_prompts_share_their_prefix_and_follow_the_seed():
    supply = random_prompts(random.Random(1), 20, 12)
    first, second = next(supply).split(), next(supply).split()
    assert len(first) == 20 and first[:12] == second[:12] and first[12:] != second[12:]
    assert next(random_prompts(random.Random(1), 20, 12)).split() == first


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--batch-size", 2], "--batch-size goes with --offline"),
        (["--enforce-eager"], "--enforce-eager goes with --offline"),
        (["--prefix-len", 200], "--prefix-len"),
        (["--prompts", "absent.txt"], "absent.txt"),
        (["--prompts", "any.txt", "--input-len", 4], "--input-len"),
        (["--plot", "plot.png"], "SVG"),
        (["--plot", "absent/plot.svg"], "Cannot write"),
    ],
)
def test_bad_flags_are_refused_before_any_request(bench, flags, words):
    with scripted_api(lambda _: REPLY) as api, pytest.raises(EngineboxError, match=words):
        bench("--url", api.url, *flags)
    assert not api.bodies
