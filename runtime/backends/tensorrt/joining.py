"""Connects a rank's GPU with the others through NCCL, and proves the connection before the model is loaded."""

from __future__ import annotations

import logging
import shutil

from ....trt_plugins import nccl
from ....trt_plugins.communicator import Communicator
from ....trt_plugins.driver import Device
from ....trt_plugins.errors import GpuError
from ..parallel.ranks import Ranks

logger = logging.getLogger(__name__)

# Finding the paths between eight GPUs can take NCCL tens of seconds.
JOIN_SECONDS = 120
_SHARED_MEMORY = "/dev/shm"
# NCCL takes about 10 MiB for each channel of each rank that lacks a direct path. Docker's default is 64 MiB in all.
_ROOMY_SHARED_BYTES = 512 << 20
_ADVICE = (
    "NCCL_DEBUG=INFO shows what NCCL tried. If NCCL_P2P_DISABLE=1 helps, the direct path between the GPUs "
    "is broken, usually by the IOMMU or by PCIe ACS."
)


def join_ranks(device: Device, ranks: Ranks) -> Communicator:
    # /dev/shm is looked at before any rank has begun to fill it.
    unique_id, lack = ranks.first((nccl.new_unique_id(), _lack_of_room()) if ranks.rank == 0 else (b"", None))
    if lack and ranks.rank == 0:
        # Whether NCCL needs it depends on the paths between the GPUs, so it is no fault by itself.
        logger.warning("%s", lack)
    advice = f"{lack} Otherwise: {_ADVICE}" if lack else _ADVICE
    too_slow = f"The GPUs did not finish a first all-reduce within {JOIN_SECONDS} seconds. {advice}"
    with ranks.limited(JOIN_SECONDS, too_slow):
        communicator = Communicator(device, ranks.rank, ranks.size, unique_id)
        try:
            ranks.on_end(communicator.abandon)
            communicator.wait_until_joined()
            communicator.check()
            ranks.exchange(None)  # the time limit covers every rank's check
        except BaseException as error:
            communicator.abandon()
            if isinstance(error, GpuError):
                raise GpuError(f"The GPUs cannot all-reduce. {error} {advice}") from None
            raise
    return communicator


def _lack_of_room() -> str | None:
    try:
        free = shutil.disk_usage(_SHARED_MEMORY).free
    except OSError:
        free = 0
    if free >= _ROOMY_SHARED_BYTES:
        return None
    return (
        f"{_SHARED_MEMORY} has only {free >> 20} MiB free, and NCCL may need more. Give it 1 GiB: "
        "--shm-size 1g in Docker, or an emptyDir in memory in Kubernetes."
    )
