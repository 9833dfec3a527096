"""`enginebox run-batch`"""

from __future__ import annotations

import json
import logging
import os
from dataclasses import replace
from pathlib import Path

from ...runtime.errors import EngineboxError
from ...server.batch.requests import read_requests
from ...server.batch.results import opened_results
from ..models.starting import ModelSet
from ..settings.fields import SETTINGS, Settings

logger = logging.getLogger(__name__)

# A run may go on with other values for these. They decide what is refused and how fast, and not what the model says.
_FREE_TO_CHANGE = {
    *("download_dir", "served_model_name", "allowed_media_domains", "max_images", "skip_engine_check"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_queued_requests", "step_timeout"),
    *("kv_cache_tokens", "state_slots", "gpu_memory_utilization", "enable_prefix_caching", "max_loras"),
    *("target", "gpu_arch", "tensor_parallel_size", "threads", "enforce_eager"),
    *("speculative_model", "speculative_tokens"),
}


def run(settings: Settings) -> None:
    if not (settings.input_file and settings.output_file):
        raise EngineboxError("Name the file of requests with -i, and a file for the results with -o.")
    models = ModelSet(settings)
    source, output = (Path(os.path.expanduser(name)) for name in (settings.input_file, settings.output_file))
    requests = read_requests(source, what_shapes_answers(settings))
    if source.is_file() and os.path.exists(output) and output.samefile(source):
        raise EngineboxError(f"-i and -o both name {output}. Name another file for the results.")
    with opened_results(output, requests) as results:
        if done := len(requests) - len(results.missing):
            logger.info("%s has %d of the %d results already", settings.output_file, done, len(requests))
        if results.missing:
            with models.started() as starting:
                # Imported only now, so that FastAPI and the model load at the same time.
                from ...server.batch.runner import run_batch

                run_batch(starting, results)
        results.put_in_order()
    logger.info(
        "Done. %d requests were answered, and %d failed", len(requests) - results.failures, results.failures
    )


def what_shapes_answers(settings: Settings) -> str:
    """Defaults are left out, so that a release which adds a setting can go on with a run."""
    models = []
    for entry in settings.models or ({},):
        values = vars(replace(settings, **entry))
        if os.path.exists(values["model"]):
            values["model"] = os.path.realpath(values["model"])
        shaping = [each for each in SETTINGS.values() if each.per_model and each.name not in _FREE_TO_CHANGE]
        models.append({each.name: values[each.name] for each in shaping if values[each.name] != each.default})
    return json.dumps(models, sort_keys=True)
