"""The model and the estimator, which wrap those of `org.ferrocaffe.spark`."""

from __future__ import annotations

from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from pyspark.ml.util import JavaMLReadable, JavaMLReader, JavaMLWritable
from pyspark.ml.wrapper import JavaEstimator, JavaModel
from pyspark.sql import DataFrame, SparkSession

from .params import EstimatorArguments, EstimatorParams, ModelArguments, SharedParams
from .session import java_class

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Reader(JavaMLReader):
    @classmethod
    def _load_java_obj(cls, clazz: type) -> Any:
        return java_class("CaffeModel" if issubclass(clazz, CaffeModel) else "CaffeEstimator")


class CaffeModel(SharedParams, JavaModel, JavaMLReadable["CaffeModel"], JavaMLWritable):
    """A trained net that adds blobs, classes or detections to a DataFrame. `fromFiles` or an estimator makes one."""

    def __init__(self, java_model: Any = None) -> None:
        super().__init__(java_model)
        if java_model is not None:
            self._transfer_params_from_java()

    @classmethod
    def fromFiles(cls, prototxt: str | PathLike[str], caffemodel: str | PathLike[str], **params: Unpack[ModelArguments]) -> CaffeModel:
        """Reads a definition and its weights from any Hadoop paths, and checks that they fit."""
        return cls(java_class("CaffeModel").fromFiles(fspath(prototxt), fspath(caffemodel))).setParams(**params)

    @classmethod
    def fromBytes(cls, prototxt: bytes, caffemodel: bytes, **params: Unpack[ModelArguments]) -> CaffeModel:
        """Does what `fromFiles` does, with the contents of the files."""
        return cls(java_class("CaffeModel").fromBytes(bytearray(prototxt), bytearray(caffemodel))).setParams(**params)

    @classmethod
    def read(cls) -> JavaMLReader[CaffeModel]:
        return _Reader(cls)

    def setParams(self, **params: Unpack[ModelArguments]) -> CaffeModel:
        """Sets parameters by their names."""
        return self._set(**params)

    def history(self) -> DataFrame:
        """How training went: `iteration`, `loss`, `learningRate`, `seconds`, and a map `validation`."""
        return DataFrame(self._java_obj.history(), SparkSession.active())

    def weightsAsBytes(self) -> bytes:
        """The contents of the model's caffemodel."""
        return bytes(self._java_obj.weightsAsBytes())

    def registerFunction(self, spark: SparkSession, name: str) -> None:
        """Makes the model, with its present parameters, a SQL function that takes the net's inputs."""
        self._to_java().registerFunction(spark._jsparkSession, name)


class CaffeEstimator(EstimatorParams, JavaEstimator[CaffeModel], JavaMLReadable["CaffeEstimator"], JavaMLWritable):
    """Trains a net on a DataFrame, across executors, as a Caffe solver says."""

    def __init__(self, **params: Unpack[EstimatorArguments]) -> None:
        super().__init__()
        self._java_obj = java_class("CaffeEstimator")(self.uid)
        self._transfer_params_from_java()
        self.setParams(**params)

    @classmethod
    def read(cls) -> JavaMLReader[CaffeEstimator]:
        return _Reader(cls)

    def setParams(self, **params: Unpack[EstimatorArguments]) -> CaffeEstimator:
        """Sets parameters by their names."""
        return self._set(**params)

    def _create_model(self, java_model: Any) -> CaffeModel:
        return CaffeModel(java_model)

    def _fit(self, dataset: DataFrame) -> CaffeModel:
        # The model's parameters are not copies of these: a data layer of the net adds to them.
        return self._create_model(self._fit_java(dataset))
