"""Logging for our own processes. Code that uses the Python API configures its own."""

import logging
import os


def configure_logging() -> None:
    logging.basicConfig(
        level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S"
    )
    logging.getLogger("enginebox").setLevel(logging.INFO)
    # Its advice is about running models in transformers, which we do not.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
