"""Shares out the host's and the GPU's memory among several models, before any of them loads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

from ...runtime.backends.tensorrt import sizing
from ...runtime.bundle.bundle import Bundle
from ...runtime.errors import EngineboxError
from ...runtime.options import EngineOptions
from ...runtime.util.machine import usable_memory
from ...trt_plugins.probe import GpuInfo, gpu_at_hand
from .forecast import activation_bytes, adapter_bytes, bundle_facts, size_text

# Of the memory that is left over. Only a model that generates can put a larger cache to much use.
_PARTS_FOR_A_GROWING_CACHE = 8
_CUDA_CONTEXT_BYTES = 512 << 20


@dataclass(frozen=True)
class Tenant:
    name: str
    bundle: Bundle
    options: EngineOptions
    has_own_gpu_share: bool = False

    @property
    def parts(self) -> int:
        grows = self.bundle.manifest.task == "generate" and self.options.kv_cache_tokens is None
        return _PARTS_FOR_A_GROWING_CACHE if grows else 1


def with_memory_shares(tenants: Sequence[Tenant], gpu_budget: float) -> list[EngineOptions]:
    """Each gets what it needs to load, and its parts of the rest. `gpu_budget` is a share, for all together."""
    options = {tenant.name: tenant.options for tenant in tenants}
    on_cpu = [tenant for tenant in tenants if tenant.bundle.manifest.target == "cpu"]
    for name, share in _shares(on_cpu, None, usable_memory(), 1.0).items():
        options[name] = replace(options[name], host_memory_share=share)

    on_gpu = [tenant for tenant in tenants if tenant.bundle.manifest.target != "cpu"]
    own_shares = sum(each.options.gpu_memory_utilization for each in on_gpu if each.has_own_gpu_share)
    if round(own_shares, 6) > 1:
        raise EngineboxError(
            f"The models' gpu-memory-utilization adds up to {own_shares:g}. It may be 1 at most."
        )
    sharing = [tenant for tenant in on_gpu if not tenant.has_own_gpu_share]
    if sharing and (gpu := gpu_at_hand()):
        for name, share in _shares(sharing, gpu, gpu.memory_bytes, max(gpu_budget - own_shares, 0)).items():
            options[name] = replace(options[name], gpu_memory_utilization=share)
    return list(options.values())


def _shares(tenants: Sequence[Tenant], gpu: GpuInfo | None, memory: int, budget: float) -> dict[str, float]:
    needs = {tenant.name: _need(tenant, gpu) + _draft_weight_bytes(tenant.options) for tenant in tenants}
    allowed = int(memory * budget)
    spare = allowed - sum(needs.values())
    if needs and spare <= 0:
        listed = ", ".join(f"{name} {size_text(need)}" for name, need in needs.items())
        limit = "gpu-memory-utilization leaves them" if gpu else "this process may use"
        raise EngineboxError(
            f"The models do not fit together. They need at least: {listed}, and {limit} {size_text(allowed)}. "
            "Serve fewer, quantise them, or lower their kv-cache-tokens."
        )
    parts = sum(tenant.parts for tenant in tenants)
    return {tenant.name: (needs[tenant.name] + spare * tenant.parts / parts) / memory for tenant in tenants}


def _draft_weight_bytes(options: EngineOptions) -> int:
    if not (options.speculative_model and options.has_draft_model):
        return 0
    return bundle_facts(Bundle.read(options.speculative_model)).weight_bytes


def _need(tenant: Tenant, gpu: GpuInfo | None) -> int:
    """On GPUs this is for the first, which has rank 0 of every model."""
    facts, options = bundle_facts(tenant.bundle), tenant.options
    dtype = facts.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    cache = (options.kv_cache_tokens or 0) * sizing.token_bytes(facts.geometry, dtype, options.max_model_len)
    adapters = adapter_bytes(facts, options)
    if gpu is None:
        return facts.weight_bytes + facts.ranks * (adapters + cache * (2 if dtype == "float32" else 1))
    steps = activation_bytes(facts) + sizing.forecast_step_bytes(facts.geometry, options, gpu.cuda_version)
    return facts.rank_bytes[0] + adapters + cache + steps + sizing.HEADROOM_BYTES + _CUDA_CONTEXT_BYTES
