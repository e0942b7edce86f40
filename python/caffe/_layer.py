"""Layers, and the engine's way to those that are written in Python."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

from ferrocaffe import _native
from ferrocaffe.errors import DefinitionError

from ._blob import Blob, BlobVec
from .proto import caffe_pb2


class Phase(int):
    """Equal to `TRAIN` or `TEST`. Layers for Fast R-CNN's fork take its `str` for the name."""

    def __str__(self) -> str:
        return str(caffe_pb2.Phase.Name(self))


class Layer:
    """A layer of a net, and the base of the class that a `Python` layer's `python_param` names."""

    type: str = "Python"
    blobs: BlobVec
    """The parameters. `setup` may add some, which are then trained, saved and shared like any layer's."""
    param_str: str
    param_str_: str
    """Its name in Fast R-CNN's fork."""
    phase: int

    def __init__(self, definition: Any = None) -> None:
        self.blobs = BlobVec()

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Called once, while the net is built."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Shapes the tops, after `setup` and before each `forward`."""

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Writes the data of the tops."""
        raise NotImplementedError(f"{self.__class__.__name__} has no forward method")

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        """Writes the diff of each bottom that needs one, and adds to the diffs of the parameters."""
        if self.blobs or any(propagate_down):
            raise NotImplementedError(f"{self.__class__.__name__} has no backward method, but the net needs its gradients")


def has_module(name: str) -> bool:
    """Whether it is there to be imported. A module that is there but broken must not be passed over."""
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return False


def _layer_class(definition: Any) -> type[Layer]:
    module, name = definition.python_param.module, definition.python_param.layer
    if not module or not name:
        raise DefinitionError(f"the Python layer '{definition.name}' needs a module and a layer in its python_param")
    found = getattr(importlib.import_module(module), name)
    if not (isinstance(found, type) and issubclass(found, Layer)):
        raise DefinitionError(f"the Python layer '{definition.name}' names {module}.{name}, which does not extend caffe.Layer")
    return found


class Link:
    """What rust/python/src/layer.rs makes, holds and calls for a Python layer."""

    def __init__(self, wire: bytes, bottoms: list[_native.Handle], tops: list[_native.Handle]) -> None:
        definition = caffe_pb2.LayerParameter.FromString(wire)
        self.bottom, self.top = [Blob(handle) for handle in bottoms], [Blob(handle) for handle in tops]
        self.layer = _layer_class(definition)(definition)
        vars(self.layer).setdefault("blobs", BlobVec())
        self.layer.param_str = self.layer.param_str_ = definition.python_param.param_str
        self.layer.phase = Phase(definition.phase)
        self.layer.setup(self.bottom, self.top)
        self.reshape()
        self.layer.blobs._is_in_net = True

    def params(self) -> list[_native.Handle]:
        return [blob._handle for blob in self.layer.blobs]

    def reshape(self) -> None:
        self.layer.reshape(self.bottom, self.top)

    def forward(self) -> None:
        self.layer.forward(self.bottom, self.top)

    def backward(self, propagate_down: list[bool]) -> None:
        self.layer.backward(self.top, propagate_down, self.bottom)
