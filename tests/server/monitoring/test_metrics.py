import json
import re
from importlib import metadata
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.command import serving, wait_for
from support.faults import LONG, faulty_serving

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def server(tiny_bundle):
    flags = ["--max-num-seqs", 2, "--kv-cache-tokens", 512, "--log-format", "json"]
    with faulty_serving(tiny_bundle, *flags) as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def rows(server):
    """After two requests with one prompt of 40 tokens, at 0.1 s a step."""
    with server.switches.on("slow"):
        for n in (1, 2):
            server.complete(list(range(5, 45)), max_tokens=4, ignore_eos=True, n=n)
    server.http.get("/health")  # a request is recorded just after its reply has left
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [row for family in families for row in family.samples]


@pytest.fixture(scope="module")
def samples(rows):
    return {(row.name, *row.labels.values()): row.value for row in rows if not row.name.startswith("vllm:")}


@pytest.fixture(scope="module")
def vllm_samples(rows):
    """Without the prefix, and the two labels that each must have."""
    samples = {}
    for row in rows:
        if row.name.startswith("vllm:"):
            labels = dict(row.labels)
            assert (labels.pop("model_name"), labels.pop("engine")) == ("m", "0")
            samples[(row.name[len("vllm:") :], *labels.values())] = row.value
    return samples


def log_entries(server):
    return [json.loads(line) for line in server.log.splitlines()]


def test_counters_add_up(samples):
    assert samples["enginebox_requests_total", "finished"] == 2
    assert samples["enginebox_requests_total", "failed"] == 0
    assert samples["enginebox_prompt_tokens_total",] == 80
    assert samples["enginebox_cached_tokens_total",] == 32
    assert samples["enginebox_generation_tokens_total",] == 12
    assert samples["enginebox_engine_process_resident_memory_bytes",] > 0


def test_histograms_hold_what_happened(samples):
    def total(name, part):
        return samples[f"enginebox_{name}_{part}",]

    for name in ("queue_time", "time_to_first_token", "request_duration"):
        assert total(f"{name}_seconds", "count") == 2
    assert total("inter_token_latency_seconds", "count") == 6
    assert total("request_duration_seconds", "sum") >= 0.8
    first_token = total("time_to_first_token_seconds", "sum")
    assert first_token - total("queue_time_seconds", "sum") >= 0.2
    assert first_token + total("inter_token_latency_seconds", "sum") <= total(
        "request_duration_seconds", "sum"
    )

    hits = [
        samples["enginebox_prefix_cache_hit_ratio_bucket", bound] for bound in ("0.0", "0.7", "0.8", "+Inf")
    ]
    assert hits == [1, 1, 2, 2]
    assert total("step_kv_cache_usage_ratio", "count") == 8 and total("step_kv_cache_usage_ratio", "sum") > 0


def test_buckets_and_labels_stay_as_released(samples):
    def labels(name):
        return " ".join(key[1] for key in samples if key[0] == f"enginebox_{name}")

    waits = "0.005 0.01 0.025 0.05 0.1 0.25 0.5 1.0 2.5 5.0 10.0 20.0 40.0 80.0 160.0 640.0 +Inf"
    for name in ("queue_time", "time_to_first_token", "request_duration"):
        assert labels(f"{name}_seconds_bucket") == waits
    gaps = "0.001 0.0025 0.005 0.0075 0.01 0.015 0.025 0.05 0.075 0.1 0.15 0.25 0.5 1.0 2.5 10.0 +Inf"
    assert labels("inter_token_latency_seconds_bucket") == gaps
    for name in ("prefix_cache_hit", "step_kv_cache_usage"):
        assert labels(f"{name}_ratio_bucket") == "0.0 0.1 0.2 0.3 0.4 0.5 0.6 0.7 0.8 0.9 0.95 1.0 +Inf"
    assert labels("requests_total") == "finished aborted failed"
    refusals = "queue_full shutting_down body_too_large body_too_complex invalid_json invalid_request"
    assert labels("requests_refused_total") == refusals


def test_vllms_counters(vllm_samples):
    for name, value in {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 12,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "gpu_prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "iteration_tokens_total_sum": 80 - 32 + 12,
        "iteration_tokens_total_count": 8,
    }.items():
        assert vllm_samples[name,] == value, name
    ends = {key[1]: value for key, value in vllm_samples.items() if key[0] == "request_success_total"}
    assert ends == {"stop": 0, "length": 3, "abort": 0, "error": 0}


def test_vllms_histograms_count_each_choice(vllm_samples):
    def observed(name):
        return vllm_samples[f"{name}_count",], vllm_samples[f"{name}_sum",]

    assert observed("request_prompt_tokens") == (3, 120)
    assert observed("request_prefill_kv_computed_tokens") == (3, 40 + 8 + 8)
    assert observed("request_generation_tokens") == observed("request_params_max_tokens") == (3, 12)
    assert observed("request_max_num_generation_tokens") == (2, 8)
    assert observed("request_params_n") == (2, 3)
    assert observed("inter_token_latency_seconds") == observed("time_per_output_token_seconds")

    phases = ("queue", "prefill", "decode", "inference")
    queue, prefill, decode, inference = (observed(f"request_{phase}_time_seconds")[1] for phase in phases)
    assert prefill >= 0.3 and decode >= 0.6 and inference == pytest.approx(prefill + decode)
    assert observed("e2e_request_latency_seconds") == (3, pytest.approx(queue + inference))
    assert observed("request_time_per_output_token_seconds") == (3, pytest.approx(decode / 3))
    bounds = [key[1] for key in vllm_samples if key[0] == "request_prompt_tokens_bucket"]
    assert " ".join(bounds) == "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 +Inf"


def test_a_gateway_can_read_the_size_of_the_cache(rows):
    (labels,) = [row.labels for row in rows if row.name == "vllm:cache_config_info"]
    assert (labels["block_size"], labels["num_gpu_blocks"], labels["enable_prefix_caching"]) == (
        "16",
        "32",
        "True",
    )


def test_a_stop_string_and_a_failure_are_told_apart(server):
    text = server.complete([5, 6, 7], max_tokens=8, ignore_eos=True)["choices"][0]["text"]
    server.complete([5, 6, 7], max_tokens=8, ignore_eos=True, stop=text[1:3])
    with server.switches.on("fail-steps"):
        assert server.post("/v1/completions", prompt=[5]).status_code == 500
    for reason in ("stop", "error"):
        labels = f'engine="0",finished_reason="{reason}",model_name="m"'
        assert server.metric(f"vllm:request_success_total{{{labels}}}") == 1


def test_the_gauges_are_true_in_the_middle_of_a_step(server, background):
    def vllm_load():
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return tuple(server.metric(f"vllm:{name}") for name in names)

    with server.switches.on("hold"):
        replies = [background(server.complete, **{**LONG, "max_tokens": 2})]
        wait_for(lambda: server.load() == (1, 0, 1 / 32))
        replies.append(background(server.complete, **{**LONG, "max_tokens": 2}))
        wait_for(lambda: server.load() == vllm_load() == (1, 1, 1 / 32))
    assert all(reply.result() for reply in replies)
    assert server.load() == vllm_load() == (0, 0, 0)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/generate", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}),
    ],
)
def test_a_400_is_counted_and_logged_with_its_param(server, path, body):
    counter = 'enginebox_requests_refused_total{reason="invalid_request"}'
    before = server.metric(counter)
    reply = server.post(path, **body, temperature=-1)
    assert reply.status_code == 400 and server.metric(counter) == before + 1
    (entry,) = [
        each for each in log_entries(server) if each.get("request_id") == reply.headers["x-request-id"]
    ]
    assert (entry["path"], entry["status"], entry["param"]) == (path, 400, "temperature")
    assert entry["message"].endswith(' param="temperature"')


def test_a_400_with_a_reason_of_its_own_is_counted_once(server):
    before = server.metric("enginebox_requests_refused_total")
    assert server.http.post("/v1/completions", content=b"\0").status_code == 400
    assert server.metric("enginebox_requests_refused_total") == before + 1
    assert server.metric('enginebox_requests_refused_total{reason="invalid_json"}') == 1


def test_json_logs_hold_the_requests_and_the_engines_faults(server):
    with server.switches.on("fail-steps"):
        server.post("/v1/completions", prompt=[5])
    entries = log_entries(server)
    first = next(entry for entry in entries if "request_id" in entry)
    assert (first["outcome"], first["prompt_tokens"], first["generated_tokens"]) == ("finished", 40, 4)
    faults = [entry for entry in entries if entry["pid"] == server.engine_pid]
    assert faults[-1]["level"] == "ERROR" and "RuntimeError\n" in faults[-1]["message"]
    assert any(entry["message"].endswith(f"open {server.url}/") for entry in entries)


def test_vllms_small_routes(server, tiny_bundle):
    for method in ("GET", "POST"):
        reply = server.http.request(method, "/ping")
        assert (reply.status_code, reply.content) == (200, b"")
    assert server.http.get("/version").json() == {"version": metadata.version("enginebox")}

    info = server.http.get("/tokenizer_info").json()
    assert info["chat_template"] == (tiny_bundle / "chat_template.jinja").read_text()
    assert info["tokenizer_class"] and info["model_max_length"] == 256
    assert server.ok("/tokenize", prompt=info["eos_token"], add_special_tokens=False)["count"] == 1
    assert server.http.get("/tokenizer_info", params={"model": "other"}).status_code == 404


def test_a_multiprocess_folder_left_over_from_another_server_is_not_used(tiny_bundle, tmp_path):
    with serving(tiny_bundle, "--threads", 1, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}) as server:
        assert server.metric("enginebox_generation_tokens_total") == 0
    assert list(tmp_path.iterdir()) == []


def test_the_dashboard_asks_only_for_metrics_that_exist(samples):
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    asked = set(re.findall(r"\b(?:enginebox|process)_\w+", queries))
    assert len(asked) > 10 and asked <= {name for name, *_ in samples}


def test_every_metric_is_documented(rows):
    manual = (ROOT / "docs/operations.md").read_text()
    names = {re.sub("_(bucket|count|sum)$", "", row.name) for row in rows if "process_" not in row.name}
    assert [name for name in names if f"`{name}`" not in manual] == []
