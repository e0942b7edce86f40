"""Scores the same photos on the same cores with a CaffeModel, and with `predict_batch_udf` and ONNX Runtime.

`./run bench spark onnx` runs it. The further arguments, if any, are the number of photos and nets as NAME:BLOB.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, FloatType

import ferrocaffe.spark

JARS = "build/dist/lib/*:build/jars/programs/*"
CORES = 2
TRIALS = 3
SIDE = 224
MEAN = (104.0, 117.0, 123.0)
# Each side is judged by its best.
BATCHES = (1, 8)


def photo(random: Any) -> bytes:
    """A JPEG of 500 x 375 with about as much detail as a photo."""
    coarse = cv2.resize(random.integers(0, 256, (24, 32, 3), np.uint8), (500, 375), interpolation=cv2.INTER_CUBIC)
    return bytes(cv2.imencode(".jpg", cv2.add(coarse, random.integers(0, 24, coarse.shape, np.uint8)))[1])


def with_onnx(path: str, batch: int) -> Any:
    def load() -> Callable[[Any], Any]:
        import onnxruntime

        cv2.setNumThreads(1)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

        def predict(files: Any) -> Any:
            images = [cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR) for file in files]
            return session.run(None, {"data": cv2.dnn.blobFromImages(images, 1.0, (SIDE, SIDE), MEAN)})[0]

        return predict

    return predict_batch_udf(load, return_type=ArrayType(FloatType()), batch_size=batch)


def seconds(rows: DataFrame) -> float:
    start = time.perf_counter()
    rows.select("scores").write.format("noop").mode("overwrite").save()
    return time.perf_counter() - start


def compare(photos: DataFrame, folder: Path, name: str, blob: str) -> None:
    prototxt, caffemodel, onnx = Path(f"bench/nets/{name}.prototxt"), folder / f"{name}.caffemodel", folder / f"{name}.onnx"
    filler = ["java", "-cp", JARS, "org.ferrocaffe.bench.TimeCpu", "weights", str(prototxt), str(caffemodel)]
    subprocess.run(filler, check=True, stdout=subprocess.DEVNULL)
    export = ["export", "-model", prototxt, "-weights", caffemodel, "-outputs", blob, onnx]
    subprocess.run(["ferrocaffe", *map(str, export)], check=True)
    model = ferrocaffe.spark.CaffeModel.fromFiles(prototxt, caffemodel, outputCols=[f"{blob}=scores"], outputType="array", mean=MEAN)
    ours = [model.setBatchSize(batch).transform(photos) for batch in BATCHES]
    theirs = [photos.withColumn("scores", with_onnx(str(onnx), batch)("data")) for batch in BATCHES]
    own, other = (np.array(side[0].first().scores) for side in (ours, theirs))
    if not np.linalg.norm(own - other) <= 1e-3 * np.linalg.norm(other):
        sys.exit(f"{name}: the two sides' scores differ")
    times = np.array([[seconds(rows) for rows in ours + theirs] for _ in range(TRIALS)])
    own, other = photos.count() / times[:, : len(ours)].min(), photos.count() / times[:, len(ours) :].min()
    print(f"{name}: {own:.1f} photos a second, and {other:.1f} with predict_batch_udf and ONNX Runtime: {own / other:.2f} times")


def main() -> None:
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    builder = ferrocaffe.spark.configure(SparkSession.builder.master(f"local[{CORES}]")).config("spark.ui.enabled", "false")
    with builder.config("spark.driver.memory", "3g").getOrCreate() as spark, tempfile.TemporaryDirectory() as folder:
        random = np.random.default_rng(1)
        files = spark.sparkContext.parallelize([(photo(random),) for _ in range(count)], CORES)
        photos = spark.createDataFrame(files, "data binary").localCheckpoint()
        print("PySpark", spark.version)
        for net in sys.argv[2:] or ["googlenet:loss3/classifier", "resnet50:fc1000"]:
            name, blob = net.split(":")
            compare(photos, Path(folder), name, blob)


if __name__ == "__main__":
    main()
