"""One side of python_tables.py, on whichever `caffe` it finds. Real Caffe's Python is 3.6. Prints one JSON line.

usage: time_pycaffe.py cpu|gpu NET CAFFEMODEL INPUT.f32

It is timed as TimeForward.java is: in turns, one for each line of standard input.
"""

import json
import statistics
import sys
import time
from typing import Any, Callable

import caffe
import numpy as np

WARM_UP_SECONDS = 2
TURN_SECONDS = 0.1


def median_ms(step: Callable[[], object], seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        if start + times[-1] >= end:
            return 1e3 * statistics.median_high(times)


def main(device: str, definition: str, weights: str, file: str) -> None:
    if device == "gpu":
        caffe.set_mode_gpu()
    net = caffe.Net(definition, caffe.TEST, weights=weights)
    data = np.fromfile(file, "<f4").reshape(tuple(net.blobs["data"].shape))
    output = net.outputs[0]

    def predict() -> Any:
        net.blobs["data"].data[...] = data
        return net.forward()[output].copy()

    median_ms(predict, WARM_UP_SECONDS)
    turns = []
    print("ready", flush=True)
    for _ in sys.stdin:
        turns.append(median_ms(predict, TURN_SECONDS))
        print("ready", flush=True)
    print(json.dumps({"ms": statistics.median_high(turns), "result": float(np.linalg.norm(predict().astype(float)))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
