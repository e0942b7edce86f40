"""How the spatial coordinates of a net spec's tops correspond, and the Crop that aligns two.

A map is `(axis, scale, offset)`. It takes x to `scale * x + offset` on each axis after `axis`, which is None if the
map does not care.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .net_spec import Function, Top, layers

# They keep every value in its place.
PASS_THROUGH_LAYERS = """
    AbsVal BatchNorm Bias BNLL Clip Dropout Eltwise ELU Exp Log LRN MVN Normalize Power PReLU ReLU ReLU6 Scale Sigmoid Split Swish
    TanH Threshold
""".split()


class Map(NamedTuple):
    axis: int | None
    scale: Any
    offset: Any


_IDENTITY = Map(None, 1, 0)


class UndefinedMapException(Exception):
    """The layer has no map from its bottoms to its tops."""


class AxisMismatchException(Exception):
    """Two maps are for different axes."""


def _settings(fn: Function, field: str) -> Mapping[str, Any]:
    return {**fn.params, **fn.params.get(field, {})}


def conv_params(fn: Function) -> tuple[int, Any, Any, Any]:
    """The axis of a sliding window's channels, and its stride, its size with dilation, and its padding."""
    settings = _settings(fn, "pooling_param" if fn.type_name == "Pooling" else "convolution_param")

    def per_axis(name: str, prefix: str, default: int | None) -> Any:
        common = settings.get(name, default)
        sides = [f"{prefix}_h", f"{prefix}_w"]
        sizes = [settings.get(side, common) for side in sides] if settings.keys() & sides else common
        if sizes is None:
            raise UndefinedMapException(f"this {fn.type_name} has no {name}")
        return np.array(sizes, ndmin=1)

    size = (per_axis("kernel_size", "kernel", None) - 1) * per_axis("dilation", "dilation", 1) + 1
    return settings.get("axis", 1), per_axis("stride", "stride", 1), size, per_axis("pad", "pad", 0)


def crop_params(fn: Function) -> tuple[int, Any]:
    """The first axis that is cropped, and the offsets."""
    settings = _settings(fn, "crop_param")
    return settings.get("axis", 2), np.array(settings.get("offset", 0), ndmin=1)


def coord_map(fn: Function) -> Map:
    """From a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return Map(axis - 1, 1, -offset)
    if fn.type_name in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        axis, stride, size, pad = conv_params(fn)
        to_window_centres = Map(axis, stride, (size - 1) / 2 - pad)
        return to_window_centres if fn.type_name == "Deconvolution" else inverse(to_window_centres)
    raise UndefinedMapException(f"{fn.type_name} has no map")


def compose(base_map: Map, next_map: Map) -> Map:
    """`base_map` after `next_map`."""
    outer, inner = Map(*base_map), Map(*next_map)
    if None not in (outer.axis, inner.axis) and outer.axis != inner.axis:
        raise AxisMismatchException(f"one map is for axis {outer.axis}, and the other for {inner.axis}")
    axis = inner.axis if outer.axis is None else outer.axis
    return Map(axis, outer.scale * inner.scale, outer.scale * inner.offset + outer.offset)


def inverse(coord_map: Map) -> Map:
    axis, scale, offset = coord_map
    return Map(axis, 1 / scale, -offset / scale)


def _ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """The tops from which there is a map to this one, the nearest first."""
    maps, queue = {top: _IDENTITY}, deque([top])
    while queue:
        top = queue.popleft()
        yield top, maps[top]
        try:
            step = coord_map(top.fn)
        except UndefinedMapException:
            continue
        # Crop's second bottom gives only a shape.
        for bottom in top.fn.inputs[: 1 if top.fn.type_name == "Crop" else None]:
            if bottom not in maps:
                maps[bottom] = compose(maps[top], step)
                queue.append(bottom)


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """The map between two tops, by way of one that both come from."""
    to_source = dict(_ancestors(top_from))
    for ancestor, to_target in _ancestors(top_to):
        if ancestor in to_source:
            return compose(to_target, inverse(to_source[ancestor]))
    raise RuntimeError("the two tops are not connected by spatial layers, so no map leads from one to the other")


def crop(top_from: Top, top_to: Top) -> Any:
    """The top of a Crop layer that cuts `top_from` to the part that lies over `top_to`."""
    axis, scale, offset = coord_map_from_to(top_from, top_to)
    # Strides such as 3 leave rounding errors.
    whole = np.atleast_1d(np.round(offset))
    if not np.allclose(scale, 1, rtol=0):
        raise AssertionError(f"a crop cannot change the scale, here by {scale}")
    if np.any(whole > 0) or not np.allclose(offset, whole, rtol=0):
        raise AssertionError(f"a crop needs whole offsets that are not negative, not {-offset}")
    return layers.Crop(top_from, top_to, crop_param={"axis": 2 if axis is None else axis + 1, "offset": (-whole).astype(int).tolist()})
