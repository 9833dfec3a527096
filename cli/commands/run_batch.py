"""`enginebox run-batch`"""

from __future__ import annotations

import logging
import os
from pathlib import Path

from ...runtime.errors import EngineboxError
from ...server.batch.requests import read_requests
from ...server.batch.results import opened_results
from ..models.starting import ModelSet
from ..settings.fields import Settings

logger = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    if not (settings.input_file and settings.output_file):
        raise EngineboxError("Name the file of requests with -i, and a file for the results with -o.")
    models = ModelSet(settings)
    sources = " ".join(entry["model"] for entry in settings.models) or str(settings.model)
    requests = read_requests(Path(os.path.expanduser(settings.input_file)), sources)
    with opened_results(Path(os.path.expanduser(settings.output_file)), requests) as results:
        if done := len(requests) - len(results.missing):
            logger.info("%s has %d of the %d results already", settings.output_file, done, len(requests))
        if results.missing:
            with models.started() as starting:
                from ...server.batch.runner import (
                    run_batch,
                )  # only now, so that it loads while the model does

                run_batch(starting, results)
        results.put_in_order()
    logger.info(
        "Done. %d requests were answered, and %d failed", len(requests) - results.failures, results.failures
    )
