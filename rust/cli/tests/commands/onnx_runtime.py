"""Runs ONNX models for the export's tests: one JSON request on each line of the input, one answer on each of the output.

A request is a model's path, answered with its inputs and operators, or the last model's inputs, answered with its outputs.
Tensors travel as a shape and the bits of their values.
"""

import json
import sys
from typing import Any

import numpy
import onnx
import onnxruntime


def load(path: str) -> tuple[Any, dict[str, Any]]:
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Without VNNI its int8 products would saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    operators = sorted({node.op_type for node in onnx.load(path).graph.node})
    return session, {"inputs": {value.name: value.shape for value in session.get_inputs()}, "operators": operators}


def run(session: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    feed = {name: numpy.array(bits, numpy.uint32).view(numpy.float32).reshape(shape) for name, (shape, bits) in inputs.items()}
    names = [value.name for value in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, feed)))
    sizes: dict[str, int] = {}
    for value in session.get_inputs() + session.get_outputs():
        actual = list({**feed, **outputs}[value.name].shape)
        declared = [sizes.setdefault(dim, size) if isinstance(dim, str) else dim for dim, size in zip(value.shape, actual)]
        if declared != actual:
            raise ValueError(f"{value.name} is declared as {value.shape}, with {sizes}, but is {actual}")
    return {"outputs": {name: (array.shape, array.ravel().view(numpy.uint32).tolist()) for name, array in outputs.items()}}


def serve() -> None:
    session = None
    for line in sys.stdin:
        request = json.loads(line)
        try:
            if isinstance(request, str):
                session, answer = load(request)
            else:
                answer = run(session, request)
        except Exception as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
