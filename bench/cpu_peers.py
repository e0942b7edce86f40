"""The peers' side of cpu_tables.py. Prints one JSON line. The thread count is that of OMP_NUM_THREADS.

    cpu_peers.py torch NET PASSES LAYOUT...
    cpu_peers.py opencv NET PASSES CAFFEMODEL INPUT.f32 1x3x224x224
    cpu_peers.py onnxruntime MODEL.onnx PASSES INPUT.f32 1x3x224x224
    cpu_peers.py openvino MODEL.onnx PASSES INPUT.f32 1x3x224x224 fp32|bf16|int8
    cpu_peers.py quantize MODEL.onnx INT8_MODEL.onnx INPUT.f32 1x3x224x224

Inference is timed in turns, one for each line of standard input.
"""

from __future__ import annotations

import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SECONDS = 1.0
TURN_SECONDS = 0.1


def median_ms(step: Callable[[], object], passes: int, seconds: float = SECONDS) -> float:
    """The median of at least so many passes and seconds."""
    times: list[float] = []
    total = 0.0
    while len(times) < passes or total < seconds:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return 1e3 * sorted(times)[len(times) // 2]


def median_turn_ms(step: Callable[[], object], passes: int) -> float:
    turns: list[float] = []
    print("ready", flush=True)
    for _ in sys.stdin:
        turns.append(median_ms(step, passes, TURN_SECONDS))
        print("ready", flush=True)
    return statistics.median_high(turns)


def time_torch(net: str, passes: str, *layouts: str) -> dict[str, object]:
    import bench_torch
    import torch

    # It warms up by asking for a median over no seconds.
    def same_method(step: Callable[[], object], seconds: float) -> float:
        return median_ms(step, int(passes) if seconds else 1)

    bench_torch.median_ms = same_method
    times: list[Any] = [bench_torch.measure(Path(net), "eager", "fp32", layout, None)["ms"] for layout in layouts]
    return {"ms": min(times), "by": f"PyTorch {torch.__version__}"}


def read_input(file: str, shape: str) -> Any:
    import numpy

    return numpy.fromfile(file, "<f4").reshape([int(size) for size in shape.split("x")])


def time_inference(predict: Callable[[Any], Any], passes: str, file: str, shape: str) -> dict[str, object]:
    data = read_input(file, shape)
    median_ms(lambda: predict(data), 1)
    ms = median_turn_ms(lambda: predict(data), int(passes))
    return {"ms": ms, "result": math.sqrt(sum(float((output.astype(float) ** 2).sum()) for output in predict(data)))}


def time_opencv(net: str, passes: str, weights: str, file: str, shape: str) -> dict[str, object]:
    import cv2

    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        sys.exit(f"OpenCV {cv2.__version__} reads no Caffe models; version 4 does")
    cv2.setNumThreads(int(os.environ["OMP_NUM_THREADS"]))
    model = cv2.dnn.readNetFromCaffe(net, weights)
    outputs = model.getUnconnectedOutLayersNames()

    def predict(data: Any) -> Any:
        model.setInput(data)
        return model.forward(outputs)

    return {**time_inference(predict, passes, file, shape), "by": f"OpenCV {cv2.__version__}"}


def time_onnxruntime(model: str, passes: str, file: str, shape: str) -> dict[str, object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    result = time_inference(lambda data: session.run(None, {name: data}), passes, file, shape)
    return {**result, "by": f"ONNX Runtime {onnxruntime.__version__}"}


def time_openvino(model: str, passes: str, file: str, shape: str, precision: str) -> dict[str, object]:
    # Importing its converter would send telemetry.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    net = core.read_model(model)
    net.reshape([int(size) for size in shape.split("x")])
    settings = {"INFERENCE_NUM_THREADS": os.environ["OMP_NUM_THREADS"], "PERFORMANCE_HINT": "LATENCY"}
    # Its default, which int8 keeps for the steps between products, is bf16 where the processor has that.
    settings |= {} if precision == "int8" else {"INFERENCE_PRECISION_HINT": precision.replace("fp", "f")}
    request = core.compile_model(net, "CPU", settings).create_infer_request()
    result = time_inference(lambda data: request.infer(data, share_inputs=True).values(), passes, file, shape)
    return {**result, "by": f"OpenVINO {openvino.__version__.split('-')[0]}"}


def quantize_onnx(model: Path, result: Path, inputs: Any) -> None:
    """ONNX Runtime's static quantisation, after it has folded BatchNorm. OpenVINO reads the result too."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rest = iter(inputs)

        def get_next(self) -> dict[str, Any] | None:
            return next(({"data": image} for image in self.rest), None)

    folded = result.with_suffix(".folded")
    quantization.quant_pre_process(model, folded, skip_symbolic_shape=True)
    quantization.quantize_static(folded, result, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8)
    folded.unlink()


def quantize(model: str, result: str, file: str, shape: str) -> dict[str, object]:
    quantize_onnx(Path(model), Path(result), [read_input(file, shape)[:1]])
    return {}


PEERS: dict[str, Callable[..., dict[str, object]]] = {
    "torch": time_torch,
    "opencv": time_opencv,
    "onnxruntime": time_onnxruntime,
    "openvino": time_openvino,
    "quantize": quantize,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PEERS:
        sys.exit(__doc__)
    print(json.dumps(PEERS[sys.argv[1]](*sys.argv[2:])))
