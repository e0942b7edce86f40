"""Nets."""

from __future__ import annotations

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, Union, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferrocaffe import _native
from ferrocaffe.errors import ArgumentError, ShapeError

from ._blob import Blob, BlobVec
from ._context import shard
from ._layer import Layer
from ._nccl import NCCL

Path = Union[str, "os.PathLike[str]"]
Arrays = dict[str, NDArray[np.float32]]
LayerCallback = Callable[[int], object]


class HookPoint(IntEnum):
    """As the engine numbers them."""

    BEFORE_FORWARD = 0
    AFTER_FORWARD = 1
    BEFORE_BACKWARD = 2
    AFTER_BACKWARD = 3


class Net:
    """Named layers and blobs. Its passes run where the calling thread's mode says, and release the GIL."""

    blobs: OrderedDict[str, Blob]
    params: OrderedDict[str, BlobVec]
    """The parameters of each layer that has some."""
    layers: list[Layer]
    """With the Splits that were inserted."""
    layer_dict: OrderedDict[str, Layer]
    inputs: list[str]
    outputs: list[str]
    top_names: OrderedDict[str, list[str]]
    bottom_names: OrderedDict[str, list[str]]
    blob_loss_weights: OrderedDict[str, float]

    @overload
    def __init__(
        self, network_file: Path, phase: int, level: int = 0, stages: Iterable[str] | None = None, weights: Path | None = None
    ) -> None: ...

    @overload
    def __init__(self, network_file: Path, weights: Path, phase: int, /) -> None: ...

    def __init__(self, network_file: Path, phase: Any, level: Any = None, stages: Any = None, weights: Any = None) -> None:
        if isinstance(phase, (str, os.PathLike)):
            if level is None:
                raise TypeError("Net needs a phase: Net(network_file, caffe.TEST, weights=file)")
            weights, phase, level = phase, level, None
        stages = [stages] if isinstance(stages, str) else list(stages or [])
        own = shard()
        self._adopt(_native.net_load(network_file, phase, level or 0, stages, own.rank, own.count))
        if weights is not None:
            self.copy_from(weights)

    @classmethod
    def _of(cls, handle: _native.Handle) -> Net:
        net = cls.__new__(cls)
        net._adopt(handle)
        return net

    def _adopt(self, handle: _native.Handle) -> None:
        self._handle = handle
        self._callbacks: dict[int, list[LayerCallback]] = {}

        blobs = _native.net_blobs(handle)
        self._blob_names = [name for name, _, _ in blobs]
        self._blobs = [Blob(blob) for _, blob, _ in blobs]
        self._blob_loss_weights = [weight for _, _, weight in blobs]
        self._inputs, self._outputs = _native.net_inputs(handle), _native.net_outputs(handle)
        self.blobs = OrderedDict(zip(self._blob_names, self._blobs))
        self.blob_loss_weights = OrderedDict(zip(self._blob_names, self._blob_loss_weights))
        self.inputs, self.outputs = self._names_of(self._inputs), self._names_of(self._outputs)

        self._layer_rows = layers = _native.net_layers(handle)
        self._layer_names = [name for name, _, _, _ in layers]
        self.layers = [self._adopt_layer(index, type_name) for index, (_, type_name, _, _) in enumerate(layers)]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers))
        self.params = OrderedDict((name, layer.blobs) for name, layer in zip(self._layer_names, self.layers) if layer.blobs)
        self.bottom_names = OrderedDict((name, self._names_of(bottoms)) for name, _, bottoms, _ in layers)
        self.top_names = OrderedDict((name, self._names_of(tops)) for name, _, _, tops in layers)

    def _adopt_layer(self, index: int, type_name: str) -> Layer:
        if link := _native.net_python_link(self._handle, index):
            # The collector cannot see the engine's references, so a layer that refers to its net would never be freed.
            layer: Layer = link.layer
            link.layer = weakref.proxy(layer)
            return layer
        layer = Layer()
        layer.type = type_name
        layer.blobs.extend(map(Blob, _native.net_layer_params(self._handle, index)))
        layer.blobs._is_in_net = True
        return layer

    def _names_of(self, blobs: Iterable[int]) -> list[str]:
        return [self._blob_names[index] for index in blobs]

    def _bottom_ids(self, layer: int) -> list[int]:
        _, _, bottoms, _ = self._layer_rows[layer]
        return list(bottoms)

    def _top_ids(self, layer: int) -> list[int]:
        _, _, _, tops = self._layer_rows[layer]
        return list(tops)

    def _layer_index(self, name: str) -> int:
        if name not in self.layer_dict:
            raise ArgumentError(f"the net has no layer '{name}'; it has {self._layer_names}")
        return self._layer_names.index(name)

    # Passes

    def _forward(self, start: int, end: int) -> float:
        """Both layers are included. Returns the loss."""
        return _native.net_forward(self._handle, start, end + 1)

    def _backward(self, start: int, end: int) -> None:
        _native.net_backward(self._handle, end, start + 1)

    def forward(
        self, blobs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> Arrays:
        """Runs the layers from `start` to `end`, after copying `inputs`, which are all of the net's or none.

        Returns views, which the next pass changes, of the outputs or the tops of `end`, and of `blobs`.
        """
        first = 0 if start is None else self._layer_index(start)
        last = len(self.layers) - 1 if end is None else self._layer_index(end)
        names = self.outputs if end is None else self.top_names[end]
        if blobs is not None:
            names = names + self._checked(blobs)
        if inputs:
            self._write(inputs, self.inputs, "inputs", "data")
        self._forward(first, last)
        return {name: self.blobs[name].data for name in names}

    def backward(
        self, diffs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **top_diffs: ArrayLike
    ) -> Arrays:
        """Runs the layers from `start` down to `end`, after copying `top_diffs`, which are for all outputs or none.

        It adds to the parameters' diffs. Returns views of the diffs of the inputs or the bottoms of `end`, and of `diffs`.
        """
        last = len(self.layers) - 1 if start is None else self._layer_index(start)
        first = 0 if end is None else self._layer_index(end)
        names = (self.inputs if end is None else self.bottom_names[end]) + self._checked(diffs)
        if top_diffs:
            self._write(top_diffs, self.outputs, "outputs", "diff")
        self._backward(last, first)
        return {name: self.blobs[name].diff for name in names}

    def _checked(self, names: Iterable[str] | None) -> list[str]:
        names = [names] if isinstance(names, str) else list(() if names is None else names)
        for name in names:
            if name not in self.blobs:
                raise KeyError(f"the net has no blob '{name}'; it has {list(self.blobs)}")
        return names

    def _write(self, given: Mapping[str, ArrayLike], expected: Sequence[str], noun: str, part: str) -> None:
        if given.keys() != set(expected):
            raise ArgumentError(f"arrays were given for {list(given)}, but the net's {noun} are {expected}")
        for name, values in given.items():
            target, shape = getattr(self.blobs[name], part), np.shape(values)
            stretches = len(shape) <= target.ndim and all(size in (1, own) for size, own in zip(shape[::-1], target.shape[::-1]))
            if target.ndim and not (stretches and shape[:1] == target.shape[:1]):
                raise ShapeError(f"the array for '{name}' has shape {shape}, but the blob has {target.shape}; reshape the blob first")
            target[...] = values

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """`forward` for any number of samples, in batches of the net's size. Returns copies."""
        blobs, results = self._checked(blobs), _Joined()
        for batch, size, samples in self._batches(inputs):
            results.add(self.forward(blobs, None, None, **batch), size, samples)
        return results.arrays()

    def forward_backward_all(
        self, blobs: Iterable[str] | None = None, diffs: Iterable[str] | None = None, **arrays: ArrayLike
    ) -> tuple[Arrays, Arrays]:
        """`forward_all` with a `backward` for each batch. `arrays` are the inputs, and the diffs of the outputs."""
        if unknown := arrays.keys() - {*self.inputs, *self.outputs}:
            raise ArgumentError(f"{sorted(unknown)} are neither inputs nor outputs of the net")
        blobs, diffs, values, gradients = self._checked(blobs), self._checked(diffs), _Joined(), _Joined()
        for batch, size, samples in self._batches(arrays):
            inputs, top_diffs = ({name: batch[name] for name in names if name in batch} for names in (self.inputs, self.outputs))
            values.add(self.forward(blobs, None, None, **inputs), size, samples)
            gradients.add(self.backward(diffs, None, None, **top_diffs), size, samples)
        return values.arrays(), gradients.arrays()

    def _batches(self, given: Mapping[str, ArrayLike]) -> Iterator[tuple[Arrays, int, int]]:
        """Each batch, its size, and how many of its samples are not padding."""
        arrays = {name: np.asarray(given[name]) for name in self._checked(given)}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise ShapeError(f"the arrays must have one positive number of samples, but have {counts}")
        name, count = next(iter(counts.items()))
        size = self.blobs[name].num
        for start in range(0, count, size):
            samples = min(size, count - start)
            batch = {name: array[start : start + size] for name, array in arrays.items()}
            if samples < size:
                batch = {name: np.pad(part, [(0, size - samples)] + [(0, 0)] * (part.ndim - 1)) for name, part in batch.items()}
            yield batch, size, samples

    def reshape(self) -> None:
        """Gives every blob the shape that the inputs now call for. `forward` does this by itself."""
        _native.net_reshape(self._handle)

    def clear_param_diffs(self) -> None:
        _native.net_clear_param_diffs(self._handle)

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Gives the MemoryData layer its samples. It sees later writes to arrays that are contiguous and of float32."""
        _native.net_lend_arrays(self._handle, data, labels)

    _set_input_arrays = set_input_arrays

    # Weights

    def copy_from(self, path: Path) -> None:
        """Loads the weights of the layers that have the same names in a binary or HDF5 file."""
        _native.net_load_weights(self._handle, path)

    load_hdf5 = copy_from

    def share_with(self, other: Net) -> None:
        """Makes this net's layers use the very weights of the other's layers of the same names."""
        _native.net_share_weights(self._handle, other._handle)

    def save(self, path: Path) -> None:
        _native.net_save(self._handle, path)

    def save_hdf5(self, path: Path) -> None:
        _native.net_save_hdf5(self._handle, path)

    # Callbacks. Each gets a layer's index, in a solver's passes too. A net that has any runs layer by layer, unfused.

    def before_forward(self, callback: LayerCallback) -> None:
        self._add_callback(HookPoint.BEFORE_FORWARD, callback)

    def after_forward(self, callback: LayerCallback) -> None:
        self._add_callback(HookPoint.AFTER_FORWARD, callback)

    def before_backward(self, callback: LayerCallback) -> None:
        self._add_callback(HookPoint.BEFORE_BACKWARD, callback)

    def after_backward(self, callback: LayerCallback | NCCL) -> None:
        if isinstance(callback, NCCL):
            callback._average_gradients()
        else:
            self._add_callback(HookPoint.AFTER_BACKWARD, callback)

    def _add_callback(self, point: HookPoint, callback: LayerCallback) -> None:
        if not callable(callback):
            raise TypeError(f"a callback must be a function of a layer's index, not {type(callback).__name__}")
        # Weak, as for layers.
        net = weakref.proxy(self)
        _native.net_set_hook(self._handle, lambda point, layer: [call(layer) for call in net._callbacks.get(point, ())])
        self._callbacks.setdefault(point, []).append(callback)

    def __repr__(self) -> str:
        return f"<caffe.{type(self).__name__} '{_native.net_name(self._handle)}' of {len(self.layers)} layers>"

    def _repr_svg_(self) -> str:
        """The drawing that a notebook shows."""
        return _native.net_svg(self._handle)


class _Joined:
    """The results of several batches."""

    def __init__(self) -> None:
        self.parts: dict[str, list[NDArray[np.float32]]] = {}

    def add(self, views: Arrays, size: int, samples: int) -> None:
        """A result without a row for each sample, such as a loss, is kept whole."""
        for name, view in views.items():
            rows = np.atleast_1d(view)
            self.parts.setdefault(name, []).append((rows[:samples] if len(rows) == size else rows).copy())

    def arrays(self) -> Arrays:
        return {name: np.concatenate(parts) for name, parts in self.parts.items()}
