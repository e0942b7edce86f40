"""Definitions of nets, written as Python expressions.

    net = NetSpec()
    net.data = layers.Input(shape={"dim": [1, 3, 32, 32]})
    net.pool = layers.Pooling(net.data, pool=params.Pooling.MAX, kernel_size=2)
    text = str(net.to_proto())
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Union

import numpy as np

from .proto import caffe_pb2


def param_name_dict() -> dict[str, str]:
    """For each layer type with settings of its own, their field without `_param`: `inner_product` for InnerProduct."""
    # Where forks have several fields for one message, the first wins.
    fields = [field for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields if field.name.endswith("_param")][::-1]
    return {field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param") for field in fields}


_PARAM_NAMES = param_name_dict()


def assign_proto(proto: Any, name: str, val: Any) -> None:
    """Sets a field. A dict is a message, and a repeated field takes a sequence or a single value."""
    if name not in proto.DESCRIPTOR.fields_by_name:
        raise AttributeError(f"{proto.DESCRIPTOR.name} has no field '{name}'")
    field = getattr(proto, name)
    if isinstance(val, (np.ndarray, np.generic)):
        val = val.tolist()
    if hasattr(field, "extend"):
        for item in val if isinstance(val, (list, tuple, range)) else [val]:
            if isinstance(item, Mapping):
                _assign_all(field.add(), item)
            else:
                field.append(item)
    elif isinstance(val, Mapping):
        _assign_all(field, val)
    else:
        setattr(proto, name, val)


def _assign_all(message: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        assign_proto(message, name, value)


class Top:
    """The top number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn = fn
        self.n = n

    def to_proto(self) -> Any:
        """The `NetParameter` of all layers that it depends on."""
        return to_proto(self)


class Function:
    """A layer: its type, its bottoms and its fields. `ntop` and `in_place` say what tops it has."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> None:
        for index, given in enumerate(inputs):
            if not isinstance(given, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(given)})")
        self.type_name = type_name
        self.inputs = inputs
        self.params = dict(params)
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))

    def _set_fields(self, layer: Any) -> None:
        """A name that the type's own settings have is theirs. Any other is the layer's."""
        own = getattr(layer, _PARAM_NAMES[self.type_name] + "_param") if self.type_name in _PARAM_NAMES else None
        for name, value in self.params.items():
            is_own = own is not None and not name.endswith("param") and name in own.DESCRIPTOR.fields_by_name
            try:
                assign_proto(own if is_own else layer, name, value)
            except (AttributeError, TypeError, ValueError) as error:
                raise type(error)(f"layer '{layer.name}' ({self.type_name}), {name}: {error}") from error


# A layer without tops stands for itself.
Named = Union[Top, Function]


class _Writer:
    """Adds layers to a net, each after those that it reads, and numbers the nameless by type."""

    def __init__(self, names: Mapping[Named, str]) -> None:
        self.net = caffe_pb2.NetParameter()
        self.names = dict(names)
        self.counts: Counter[str] = Counter()
        self.top_names: dict[Function, list[str]] = {}

    def write(self, wanted: Iterable[Named]) -> Any:
        pending = [named.fn if isinstance(named, Top) else named for named in wanted][::-1]
        while pending:
            if unwritten := [top.fn for top in pending[-1].inputs if top.fn not in self.top_names]:
                pending += reversed(unwritten)
            elif (function := pending.pop()) not in self.top_names:
                self.add(function)
        return self.net

    def name(self, named: Named, type_name: str) -> str:
        if named not in self.names:
            self.counts[type_name] += 1
            self.names[named] = f"{type_name}{self.counts[type_name]}"
        return self.names[named]

    def add(self, function: Function) -> None:
        kind = function.type_name
        bottoms = [self.top_names[top.fn][top.n] for top in function.inputs]
        tops = bottoms if function.in_place else [self.name(top, kind) for top in function.tops]
        self.top_names[function] = tops
        name = self.name(function.tops[0] if function.tops else function, kind)
        function._set_fields(self.net.layer.add(name=name, type=kind, bottom=bottoms, top=tops))


def to_proto(*tops: Named) -> Any:
    """The `NetParameter` of all layers that the tops depend on."""
    return _Writer({}).write(tops)


class NetSpec:
    """Names tops: assign them to its attributes or its items. A layer has the name of its first top."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setattr__(self, name: str, value: Any) -> None:
        self.tops[name] = value

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["tops"][name]
        except KeyError:
            raise AttributeError(f"the NetSpec has no top '{name}'") from None

    def __setitem__(self, name: str, value: Any) -> None:
        self.tops[name] = value

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def keys(self) -> list[str]:
        return list(self.tops)

    def to_proto(self) -> Any:
        """The `NetParameter` of all layers that the named tops depend on."""
        for name, top in self.tops.items():
            if not isinstance(top, (Top, Function)):
                raise TypeError(f"'{name}' is not a Top (type is {type(top)})")
        return _Writer({top: name for name, top in self.tops.items()}).write(self.tops.values())


class Layers:
    """`layers.TYPE(*bottoms, **fields)` gives the top of a new layer; or its tops, or without any the layer itself."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("__"):
            raise AttributeError(type_name)

        def make(*bottoms: Top, **fields: Any) -> Any:
            function = Function(type_name, bottoms, fields)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return make


class Parameters:
    """`params.Pooling.MAX` is a constant of `PoolingParameter`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(caffe_pb2, name + "Parameter")


layers = Layers()
params = Parameters()
