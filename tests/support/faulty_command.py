"""The enginebox command with faults planted in both its processes. See faults.py for the switches."""

import os
import time
from pathlib import Path

SWITCHES = Path(os.environ["FAULT_SWITCHES"])


def is_on(name):
    return (SWITCHES / name).exists()


def wait_while(name):
    while is_on(name):
        (SWITCHES / f"reached-{name}").touch()
        time.sleep(0.01)


def before(owner, method, check):
    original = getattr(owner, method)

    def planted(self, *arguments, **options):
        check(self, *arguments)
        return original(self, *arguments, **options)

    setattr(owner, method, planted)


def plant_in_server():
    from enginebox.runtime.frontend import image_sources
    from enginebox.runtime.frontend.output_collector import OutputCollector
    from enginebox.runtime.text.tokenizer import Tokenizer
    from enginebox.runtime.util.child import python_command
    from enginebox.server.engine import process
    from enginebox.server.http import backpressure, event_stream, large_bodies
    from enginebox.server.openai import replies, schemas

    from support.faults import (
        BREAKS_DETOKENISING,
        BREAKS_TOKENISING,
        BREAKS_WRITING,
        SLOW_TO_TOKENISE,
        SLOW_TO_VALIDATE,
        SLOW_TO_WRITE,
    )

    def encode(_, text, *rest):
        if text.startswith(BREAKS_TOKENISING):
            raise KeyError(text)
        if text.startswith(SLOW_TO_TOKENISE):
            with (SWITCHES / "tokenised").open("a") as tally:
                tally.write("x")
            wait_while("hold-tokenising")

    def feed(output, event):
        if output.job.seed == BREAKS_DETOKENISING and hasattr(event, "token_id"):
            raise ValueError("planted in detokenising")

    def take(output):
        if output.job.seed == BREAKS_WRITING:
            raise ValueError("planted in writing")

    def write(_, output, delta):
        if output.job.seed == SLOW_TO_WRITE:
            wait_while("hold-writing")

    def validate(value, kind):
        if value == [SLOW_TO_VALIDATE]:
            wait_while("hold-validating")

    before(replies.CompletionWriter, "_chunk_choice", write)
    before(schemas, "_is_list_of", validate)
    backpressure._IMAGE_BUDGET_BYTES = 1
    large_bodies._BUDGET_BYTES = int(os.environ.get("FAULT_BODY_BUDGET", large_bodies._BUDGET_BYTES))
    image_sources.FETCH_SECONDS = 600
    event_stream.KEEP_ALIVE_SECONDS = 0.2
    before(Tokenizer, "encode", encode)
    before(OutputCollector, "feed", feed)
    before(OutputCollector, "take", take)
    process.python_command = lambda _, *rest: python_command("support.faulty_command", *rest)


def main(*arguments):
    """The engine's process."""
    from enginebox.runtime.backends.cpu.backend import CpuBackend
    from enginebox.runtime.engine.engine import Engine
    from enginebox.runtime.errors import DeviceError
    from enginebox.server.engine import worker

    from support.faults import BREAKS_ADDING, BREAKS_STEPS

    def run(_, step):
        wait_while("hold")
        if is_on("slow"):
            time.sleep(0.1)
        if is_on("lose-device"):
            raise DeviceError("The planted device is lost.")
        if is_on("fail-steps") or step.token_ids[-len(BREAKS_STEPS) :].tolist() == BREAKS_STEPS:
            raise RuntimeError("planted in a step")

    def add(_, job):
        if job.seed == BREAKS_ADDING:
            raise ValueError("planted in adding")

    before(CpuBackend, "run", run)
    before(Engine, "add", add)
    worker.main(*arguments)


if __name__ == "__main__":
    from enginebox.cli.main import main as run_command

    plant_in_server()
    run_command()
