from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from enginebox.cli.models import memory_shares
from enginebox.cli.models.forecast import bundle_facts
from enginebox.cli.models.memory_shares import Tenant, with_memory_shares
from enginebox.runtime import EngineboxError
from enginebox.runtime.backends.cpu.pool import pool_capacity
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.bundle.manifest import Pooling
from enginebox.runtime.options import EngineOptions

GIB = 1 << 30


@pytest.fixture
def tenant(tiny_bundle, monkeypatch):
    gpu = SimpleNamespace(memory_bytes=24 * GIB, cuda_version=13000)
    monkeypatch.setattr(memory_shares, "gpu_at_hand", lambda: gpu)
    bundle = Bundle.read(tiny_bundle)

    def make(name, target="cpu", task="generate", **options):
        pooling = None if task == "generate" else Pooling(state_size=8, size=8)
        changed = Bundle(bundle.path, replace(bundle.manifest, target=target, task=task, pooling=pooling))
        return Tenant(name, changed, EngineOptions(**options), "gpu_memory_utilization" in options)

    return make


def test_host_memory_is_divided_and_bounds_the_pools(tenant, monkeypatch):
    tenants = [tenant("a"), tenant("b"), tenant("c", task="embed")]
    facts = bundle_facts(tenants[0].bundle)
    memory = 4 * facts.weight_bytes
    monkeypatch.setattr(memory_shares, "usable_memory", lambda: memory)
    monkeypatch.setattr("enginebox.runtime.backends.cpu.pool.usable_memory", lambda: memory)
    shared = with_memory_shares(tenants, 0.9)
    assert [options.host_memory_share for options in shared] == pytest.approx([25 / 68, 25 / 68, 18 / 68])
    alone, among_others = (
        pool_capacity(facts.geometry, "int16", options, facts.weight_bytes).num_blocks
        for options in (EngineOptions(), shared[0])
    )
    assert among_others < alone / 3
    with pytest.raises(EngineboxError, match=r"do not fit together. They need at least: a .*, big "):
        with_memory_shares([tenant("a"), tenant("big", kv_cache_tokens=10**6)], 0.9)


def test_a_gpu_share_is_kept_and_the_rest_is_divided(tenant):
    own = tenant("own", "tensorrt", gpu_memory_utilization=0.5)
    tenants = [own, tenant("a", "tensorrt"), tenant("cpu"), tenant("b", "tensorrt", "embed")]
    kept, large, _, small = (each.gpu_memory_utilization for each in with_memory_shares(tenants, 0.8))
    assert kept == 0.5 and large + small == pytest.approx(0.3) and large > 2 * small > 2 / 24
    with pytest.raises(EngineboxError, match="gpu-memory-utilization leaves them"):
        with_memory_shares(tenants, 0.5)
    with pytest.raises(EngineboxError, match=r"adds up to 1\.1"):
        with_memory_shares([own, tenant("more", "tensorrt", gpu_memory_utilization=0.6)], 0.9)
