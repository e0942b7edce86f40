"""The stages' parameters. Their defaults, their descriptions and the checks of their values are the Java classes'."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.wrapper import JavaParams

Value = TypeVar("Value")
Stage = TypeVar("Stage", bound="SharedParams")

_TEXT: Callable[[Any], str] = TypeConverters.toString
_INT: Callable[[Any], int] = TypeConverters.toInt
_FLOAT: Callable[[Any], float] = TypeConverters.toFloat
_FLAG: Callable[[Any], bool] = TypeConverters.toBoolean
_TEXTS: Callable[[Any], Sequence[str]] = TypeConverters.toListString
_INTS: Callable[[Any], Sequence[int]] = TypeConverters.toListInt
_FLOATS: Callable[[Any], Sequence[float]] = TypeConverters.toListFloat


class ModelArguments(TypedDict, total=False):
    inputCols: Sequence[str]
    outputCols: Sequence[str]
    outputType: str
    predictionCol: str
    classesCol: str
    topK: int
    detectionsCol: str
    threshold: float
    labels: Sequence[str]
    batchSize: int
    handleInvalid: str
    inputSize: Sequence[int]
    resize: Sequence[int]
    crop: bool
    mean: Sequence[float]
    scale: Sequence[float]
    rgb: bool
    device: str
    precision: str


class EstimatorArguments(ModelArguments, total=False):
    solver: str
    net: str
    deployNet: str
    weights: str
    maxIter: int
    learningRate: float
    weightDecay: float
    momentum: float
    mode: str
    numWorkers: int
    syncInterval: int
    shuffle: bool
    mirror: bool
    validationIndicatorCol: str
    snapshotPrefix: str
    resumeFrom: str
    timeout: int
    slotTimeout: int


def _declare(
    name: str, convert: Callable[[Any], Value]
) -> tuple[Param[Value], Callable[[SharedParams], Value], Callable[[Stage, Value], Stage]]:
    """A parameter, its getter and its setter."""

    def getter(self: SharedParams) -> Value:
        return self.getOrDefault(name)

    def setter(self: Stage, value: Value) -> Stage:
        return self._set(**{name: value})

    getter.__doc__, setter.__doc__ = f"Gets the value of `{name}`.", f"Sets the value of `{name}`."
    return Param(Params._dummy(), name, "", convert), getter, setter


class SharedParams(JavaParams):
    """What a model and an estimator both have. `explainParams()` describes each."""

    inputCols, getInputCols, setInputCols = _declare("inputCols", _TEXTS)
    outputCols, getOutputCols, setOutputCols = _declare("outputCols", _TEXTS)
    outputType, getOutputType, setOutputType = _declare("outputType", _TEXT)
    predictionCol, getPredictionCol, setPredictionCol = _declare("predictionCol", _TEXT)
    classesCol, getClassesCol, setClassesCol = _declare("classesCol", _TEXT)
    topK, getTopK, setTopK = _declare("topK", _INT)
    detectionsCol, getDetectionsCol, setDetectionsCol = _declare("detectionsCol", _TEXT)
    threshold, getThreshold, setThreshold = _declare("threshold", _FLOAT)
    labels, getLabels, setLabels = _declare("labels", _TEXTS)
    batchSize, getBatchSize, setBatchSize = _declare("batchSize", _INT)
    handleInvalid, getHandleInvalid, setHandleInvalid = _declare("handleInvalid", _TEXT)
    inputSize, getInputSize, setInputSize = _declare("inputSize", _INTS)
    resize, getResize, setResize = _declare("resize", _INTS)
    crop, getCrop, setCrop = _declare("crop", _FLAG)
    mean, getMean, setMean = _declare("mean", _FLOATS)
    scale, getScale, setScale = _declare("scale", _FLOATS)
    rgb, getRgb, setRgb = _declare("rgb", _FLAG)
    device, getDevice, setDevice = _declare("device", _TEXT)
    precision, getPrecision, setPrecision = _declare("precision", _TEXT)

    def setInputCol(self: Stage, blob: str, column: str) -> Stage:
        """Makes one input read a column."""
        return self._set_in_java("setInputCol", blob, column)

    def setOutputCol(self: Stage, blob: str, column: str) -> Stage:
        """Adds one blob to the outputs, as a column."""
        return self._set_in_java("setOutputCol", blob, column)

    def setMeanFile(self: Stage, path: str) -> Stage:
        """Sets `mean` and `resize` from a binaryproto file, at any Hadoop path."""
        return self._set_in_java("setMeanFile", path)

    def setLabelsFile(self: Stage, path: str) -> Stage:
        """Sets `labels` from a file with a name on each line, or SSD's label map, at any Hadoop path."""
        return self._set_in_java("setLabelsFile", path)

    def _set_in_java(self: Stage, method: str, *arguments: str) -> Stage:
        getattr(self._to_java(), method)(*map(str, arguments))
        self._transfer_params_from_java()
        return self

    # Values cross as JSON, since Py4J makes a call for each element of a list, and a mean image has 200,000.

    def _make_java_param_pair(self, param: Param[Value], value: Value) -> Any:
        own = self._resolveParam(param)
        java_param = self._java_obj.getParam(own.name)
        return java_param.w(java_param.jsonDecode(json.dumps(own.typeConverter(value))))

    def _transfer_params_from_java(self) -> None:
        java = self._java_obj
        for param in self.params:
            java_param = java.getParam(param.name)
            param.doc = java_param.doc()
            if java.hasDefault(java_param):
                self._setDefault(**{param.name: json.loads(java_param.jsonEncode(java.getDefault(java_param).get()))})
            if java.isSet(java_param):
                self._set(**{param.name: json.loads(java_param.jsonEncode(java.getOrDefault(java_param)))})


class EstimatorParams(SharedParams):
    """What only an estimator has."""

    solver, getSolver, setSolver = _declare("solver", _TEXT)
    net, getNet, setNet = _declare("net", _TEXT)
    deployNet, getDeployNet, setDeployNet = _declare("deployNet", _TEXT)
    weights, getWeights, setWeights = _declare("weights", _TEXT)
    maxIter, getMaxIter, setMaxIter = _declare("maxIter", _INT)
    learningRate, getLearningRate, setLearningRate = _declare("learningRate", _FLOAT)
    weightDecay, getWeightDecay, setWeightDecay = _declare("weightDecay", _FLOAT)
    momentum, getMomentum, setMomentum = _declare("momentum", _FLOAT)
    mode, getMode, setMode = _declare("mode", _TEXT)
    numWorkers, getNumWorkers, setNumWorkers = _declare("numWorkers", _INT)
    syncInterval, getSyncInterval, setSyncInterval = _declare("syncInterval", _INT)
    shuffle, getShuffle, setShuffle = _declare("shuffle", _FLAG)
    mirror, getMirror, setMirror = _declare("mirror", _FLAG)
    validationIndicatorCol, getValidationIndicatorCol, setValidationIndicatorCol = _declare("validationIndicatorCol", _TEXT)
    snapshotPrefix, getSnapshotPrefix, setSnapshotPrefix = _declare("snapshotPrefix", _TEXT)
    resumeFrom, getResumeFrom, setResumeFrom = _declare("resumeFrom", _TEXT)
    timeout, getTimeout, setTimeout = _declare("timeout", _INT)
    slotTimeout, getSlotTimeout, setSlotTimeout = _declare("slotTimeout", _INT)
