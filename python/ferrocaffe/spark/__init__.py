"""Caffe's models as stages of `pyspark.ml`.

    spark = ferrocaffe.spark.configure(SparkSession.builder).getOrCreate()
    model = CaffeModel.fromFiles("deploy.prototxt", "net.caffemodel", inputCols=["data=content"], classesCol="classes")
    model.transform(spark.read.format("binaryFile").load("photos")).show()

All work is done in the executors' JVMs, so they need no Python package.
"""

from .session import configure, jars
from .stages import CaffeEstimator, CaffeModel

__all__ = ["CaffeEstimator", "CaffeModel", "configure", "jars"]
