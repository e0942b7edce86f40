"""Scores a folder with a detector, fine-tunes a net under CrossValidator, and uses a pipeline that Scala has saved.

Run it from the folder that holds `examples/`:

    python examples/spark/python/tour.py detect DEPLOY.prototxt WEIGHTS.caffemodel PHOTOS_FOLDER
    python examples/spark/python/tour.py tune WEIGHTS.caffemodel LMDB
    python examples/spark/python/tour.py load PIPELINE_FOLDER PARQUET_FOLDER
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from pyspark.ml import PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import DataFrame, SparkSession

import ferrocaffe.spark
from ferrocaffe.spark import CaffeEstimator, CaffeModel


def detect(spark: SparkSession, prototxt: str, caffemodel: str, folder: str) -> DataFrame:
    """A row for each object that a model such as WeChat's detector of QR codes finds."""
    model = CaffeModel.fromFiles(
        prototxt, caffemodel, inputCols=["data=content"], scale=[1 / 255], detectionsCol="objects", handleInvalid="skip"
    )
    return model.transform(spark.read.format("binaryFile").load(folder)).selectExpr("path", "inline(objects)")


def tune(spark: SparkSession, caffemodel: str, lmdb: str) -> DataFrame:
    """The accuracy of each learning rate with which a LeNet goes on training, on images of 28 x 28."""
    rows = spark.read.format("caffe-lmdb").load(lmdb)
    estimator = CaffeEstimator(solver="examples/models/lenet_solver.prototxt", weights=caffemodel, maxIter=30, scale=[1 / 256])
    rates = [1e-6, 1e-2]
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.learningRate, rates).build(),
        evaluator=MulticlassClassificationEvaluator(metricName="accuracy"),
        numFolds=2,
        seed=1,
    )
    accuracies = validator.fit(rows).avgMetrics
    results = [(rate, float(accuracies[index])) for index, rate in enumerate(rates)]
    return spark.createDataFrame(results, "rate double, accuracy double")


def load(spark: SparkSession, pipeline: str, parquet: str) -> DataFrame:
    """The rows, as a saved pipeline scores them."""
    return PipelineModel.load(pipeline).transform(spark.read.parquet(parquet))


def main() -> None:
    parts: dict[str, Callable[..., DataFrame]] = {"detect": detect, "tune": tune, "load": load}
    part = parts.get(sys.argv[1]) if len(sys.argv) > 1 else None
    if part is None or len(sys.argv) != part.__code__.co_argcount + 1:
        sys.exit(__doc__)
    with ferrocaffe.spark.configure(SparkSession.builder).getOrCreate() as spark:
        part(spark, *sys.argv[2:]).show(truncate=False)


if __name__ == "__main__":
    main()
