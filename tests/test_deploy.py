"""The files in deploy/ agree with the product. scripts/try-image builds and runs the image itself."""

import runpy
from pathlib import Path

import pytest
import yaml

from enginebox.cli.arguments import parse
from enginebox.cli.ray_serve.options import read_options
from enginebox.cli.settings.sources import load_settings

from support.command import serving

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="module")
def pod():
    _, deployment = yaml.safe_load_all((DEPLOY / "kubernetes/cpu/server.yaml").read_text())
    return deployment["spec"]["template"]["spec"]


@pytest.mark.parametrize("kind", ["cpu", "gpu", "four-gpus"])
def test_the_pod_fits_its_settings(pod, kind):
    (container,) = pod["containers"]
    config = DEPLOY / "kubernetes" / kind / Path(container["args"][-1]).name
    _, settings = parse([*container["args"][:-1], str(config)])
    assert container["ports"][0]["containerPort"] == settings.port
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout + 10


def test_compose_services_fit_their_settings_and_the_dockerfile():
    for service in yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values():
        source, mounted_at, _ = service["volumes"][0].split(":")
        settings = load_settings(DEPLOY / source)
        assert service["command"] == ["serve", "--config", mounted_at]
        assert service["ports"][0].endswith(f":{settings.port}")
        assert int(service["stop_grace_period"].removesuffix("s")) > settings.drain_timeout + 5
        assert service["build"]["target"] == settings.target
        assert f" AS {settings.target}\n" in (ROOT / "Dockerfile").read_text()


def test_the_ray_file_has_arguments_that_the_builder_takes(monkeypatch):
    monkeypatch.chdir(ROOT)
    (application,) = yaml.safe_load((DEPLOY / "ray-serve.yaml").read_text())["applications"]
    assert read_options(application["args"]).num_replicas == 2


def test_ray_listens_where_a_kubernetes_service_can_reach_it():
    assert yaml.safe_load((DEPLOY / "ray-serve.yaml").read_text())["http_options"]["host"] == "0.0.0.0"


def test_a_gpu_rollout_needs_no_spare_gpu():
    (patch,) = yaml.safe_load((DEPLOY / "kubernetes/gpu/kustomization.yaml").read_text())["patches"]
    rollout = yaml.safe_load(patch["patch"])["spec"]["strategy"]["rollingUpdate"]
    assert rollout["maxSurge"] == 0 < rollout["maxUnavailable"]


def test_the_examples_with_ranks_have_a_gpu_for_each_and_shared_memory():
    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["four-gpus"]
    (devices,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert (
        devices["count"] == load_settings(DEPLOY / service["volumes"][0].split(":")[0]).tensor_parallel_size
    )
    assert service["shm_size"] == "1gb"

    folder = DEPLOY / "kubernetes/four-gpus"
    (patch,) = yaml.safe_load((folder / "kustomization.yaml").read_text())["patches"]
    pod = yaml.safe_load(patch["patch"])["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    ranks = load_settings(folder / "enginebox.yaml").tensor_parallel_size
    assert container["resources"]["limits"]["nvidia.com/gpu"] == ranks
    assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]
    assert volume["emptyDir"]["medium"] == "Memory"


def test_the_probes_and_the_health_check_need_no_key(pod, tiny_bundle, tmp_path):
    check = runpy.run_path(str(DEPLOY / "healthcheck.py"))["check"]
    with serving(tiny_bundle, "--kv-cache-tokens", 256, "--api-key", "secret") as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http.get(pod["containers"][0][probe]["httpGet"]["path"]).status_code == 200
        (tmp_path / "config.yaml").write_text(f"model: any\nport: {server.url.rpartition(':')[2]}\n")
        arguments = ["serve", "--config", str(tmp_path / "config.yaml")]
        check(arguments)
    with pytest.raises(SystemExit, match="No answer"):
        check(arguments)
