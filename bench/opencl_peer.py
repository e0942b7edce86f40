"""OpenCV's side of opencl_tables.py, on DNN_TARGET_OPENCL. Prints one JSON line.

    opencl_peer.py MODEL.onnx PASSES INPUT.f32 1x3x224x224

It reads ONNX, since OpenCV 5 reads no Caffe models. It is timed in turns, one for each line of standard input.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from cpu_peers import time_inference


def time_opencv(onnx: str, passes: str, file: str, shape: str) -> dict[str, object]:
    # Otherwise `dnn` takes only Intel's GPUs, and quietly runs on the CPU beside any other.
    os.environ["OPENCV_DNN_OPENCL_ALLOW_ALL_DEVICES"] = "1"
    import cv2

    if not cv2.ocl.useOpenCL():
        sys.exit(f"OpenCV {cv2.__version__} finds no OpenCL device")
    # OpenCV 5's new engine has only the CPU.
    model = cv2.dnn.readNetFromONNX(onnx, *([cv2.dnn.ENGINE_CLASSIC] if hasattr(cv2.dnn, "ENGINE_CLASSIC") else []))
    model.setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
    model.setPreferableTarget(cv2.dnn.DNN_TARGET_OPENCL)
    outputs = model.getUnconnectedOutLayersNames()

    def predict(data: Any) -> Any:
        model.setInput(data)
        return model.forward(outputs)

    figures = time_inference(predict, passes, file, shape)
    if "OCV/OCL" not in model.dump():
        sys.exit(f"OpenCV {cv2.__version__} ran on the CPU")
    return {**figures, "by": f"OpenCV {cv2.__version__} on {cv2.ocl.Device.getDefault().name()}"}


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    print(json.dumps(time_opencv(*sys.argv[1:])))
