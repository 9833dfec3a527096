import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.command import serving
from support.faults import faulty_serving

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def samples(tiny_bundle):
    """After two requests with one prompt of 40 tokens, at 0.1 s a step."""
    with faulty_serving(tiny_bundle) as server, server.switches.on("slow"):
        for n in (1, 2):
            server.complete(list(range(5, 45)), max_tokens=4, ignore_eos=True, n=n)
        server.http.get("/health")  # a request is recorded just after its reply has left
        families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(row.name, *row.labels.values()): row.value for family in families for row in family.samples}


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
    refusals = "queue_full shutting_down body_too_large body_too_complex invalid_json"
    assert labels("requests_refused_total") == refusals


def test_a_multiprocess_folder_left_over_from_another_server_is_not_used(tiny_bundle, tmp_path):
    with serving(tiny_bundle, "--threads", 1, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}) as server:
        assert server.metric("enginebox_generation_tokens_total") == 0
    assert list(tmp_path.iterdir()) == []


def test_the_dashboard_asks_only_for_metrics_that_exist(samples):
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    asked = set(re.findall(r"\b(?:enginebox|process)_\w+", queries))
    assert len(asked) > 10 and asked <= {name for name, *_ in samples}


def test_every_metric_is_documented(samples):
    manual = (ROOT / "docs/operations.md").read_text()
    names = {re.sub("_(bucket|count|sum)$", "", name) for name, *_ in samples if "process_" not in name}
    assert [name for name in names if f"`{name}`" not in manual] == []
