"""The peer's side of serving_jobs.py: as many threads and calls as TimeServing makes, on one session of ONNX Runtime.

serving_peers.py MODEL.onnx INPUT.f32 1x3x224x224
"""

from __future__ import annotations

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

THREADS = 32
CALLS = 20


def serve(model: str, file: str, shape: str) -> dict[str, object]:
    import numpy
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["FERROCAFFE_THREADS"])
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: numpy.fromfile(file, "<f4").reshape([int(size) for size in shape.split("x")])}
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(lambda _: session.run(None, inputs), range(THREADS * CALLS)))
    return {"by": f"ONNX Runtime {onnxruntime.__version__}"}


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(json.dumps(serve(*sys.argv[1:])))
