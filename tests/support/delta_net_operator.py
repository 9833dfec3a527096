"""The CPU's GatedDeltaNet as a graph of its own. benchmarks/delta_net.py uses this too."""

from dataclasses import asdict

import numpy as np

from enginebox.export.graph.onnx_writer import DOMAIN, OnnxWriter
from enginebox.runtime.backends.cpu.session import Session

from .delta_net import step_inputs


class Operator:
    """Its pool starts out full of NaN."""

    def __init__(self, folder, instruction_set, problem, threads, slots=4):
        folder.mkdir(exist_ok=True)
        with (folder / "weights").open("wb") as weights:
            writer = OnnxWriter(weights)
            inputs = [writer.input("projected", np.float32, ["t", "w"])]
            inputs += [writer.weight(name, values.numpy()) for name, values in problem.weights.items()]
            inputs += [writer.input("query_starts", np.int32, ["e"])]
            inputs += [writer.input("state_slots", np.int32, ["s", 2])]
            inputs += [writer.input("pool", np.float32, ["slots", "size"])]
            writer.op("GatedDeltaNet", *inputs, domain=DOMAIN, **asdict(problem.net))
        writer.save(folder / "graph.onnx", "y", ["t", "width"])
        self._session = Session(folder / "graph.onnx", folder / "weights", instruction_set, threads)
        self.pool = np.full((slots, problem.net.state_size), np.nan, np.float32)

    def prepared(self, parts, slots):
        """A function that runs the step."""
        feed = {name: values.numpy() for name, values in step_inputs(parts, slots).items()}
        return lambda: self._session.run(feed | {"pool": self.pool})

    def run(self, parts, slots):
        return np.split(
            self.prepared(parts, slots)(), np.cumsum([len(part) for part in parts[:-1]], dtype=int)
        )
