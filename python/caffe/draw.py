"""Draws a `NetParameter` with Graphviz. A `Net` draws itself without it, in a notebook."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .proto import caffe_pb2

_COLOURS = {"Convolution": "#e3eeff", "Deconvolution": "#e3eeff", "Pooling": "#def5e7", "InnerProduct": "#efe6fd"}
_OTHER_COLOUR = "#fff2d6"
_BLOB_COLOUR = "#eef0f3"


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'


def _type_of(layer: Any) -> str:
    return layer.type if isinstance(layer.type, str) else caffe_pb2.V1LayerParameter.LayerType.Name(layer.type)


def _is_in(layer: Any, phase: int | None) -> bool:
    if phase is None:
        return True
    admitted = not layer.include or any(not rule.HasField("phase") or rule.phase == phase for rule in layer.include)
    return admitted and not any(rule.HasField("phase") and rule.phase == phase for rule in layer.exclude)


def _window(settings: Any) -> Iterator[str]:
    for field, prefix in [("kernel_size", "kernel"), ("stride", "stride"), ("pad", "pad")]:
        given = {descriptor.name: value for descriptor, value in settings.ListFields()}
        sizes = [given[side] for side in (f"{prefix}_h", f"{prefix}_w") if side in given] or given.get(field)
        if sizes is not None:
            yield f"{prefix} " + "x".join(map(str, [sizes] if isinstance(sizes, int) else sizes))


def _label(layer: Any, display_lrm: bool) -> list[str]:
    lines = [layer.name, _type_of(layer)]
    if layer.HasField("pooling_param"):
        lines[-1] = f"{caffe_pb2.PoolingParameter.PoolMethod.Name(layer.pooling_param.pool)} {lines[-1]}"
    lines += [", ".join(_window(getattr(layer, field))) for field in ("convolution_param", "pooling_param") if layer.HasField(field)]
    multipliers = layer.blobs_lr if hasattr(layer, "blobs_lr") else [spec.lr_mult for spec in layer.param]
    if display_lrm and multipliers:
        lines.append("lr_mult " + ", ".join(f"{multiplier:g}" for multiplier in multipliers))
    return lines


def _dot(net: Any, rankdir: str, label_edges: bool, phase: int | None, display_lrm: bool) -> str:
    """Boxes for layers, and ovals for blobs."""
    if rankdir not in ("LR", "RL", "TB", "BT"):
        raise ValueError(f"rankdir is {rankdir!r}; expected LR, RL, TB or BT")
    lines = [f"rankdir={rankdir}", "node [style=filled, fontname=Helvetica]"]
    layers = [layer for layer in net.layer or net.layers if _is_in(layer, phase)]
    names = dict.fromkeys(name for layer in layers for name in [*layer.bottom, *layer.top])
    blobs = {name: f"blob{index}" for index, name in enumerate(names)}
    lines += [f'{node} [label={_quoted(name)}, fillcolor="{_BLOB_COLOUR}"]' for name, node in blobs.items()]
    for index, layer in enumerate(layers):
        colour = _COLOURS.get(_type_of(layer), _OTHER_COLOUR)
        lines.append(f'layer{index} [label={_quoted(*_label(layer, display_lrm))}, shape=box, fillcolor="{colour}"]')
        outputs = layer.convolution_param.num_output or layer.inner_product_param.num_output
        lines += [f"{blobs[name]} -> layer{index}" for name in layer.bottom]
        lines += [f'layer{index} -> {blobs[name]} [label="{outputs if outputs and label_edges else ""}"]' for name in layer.top]
    return f"digraph {_quoted(net.name or 'Net')} {{\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def get_pydot_graph(
    caffe_net: Any, rankdir: str, label_edges: bool = True, phase: int | None = None, display_lrm: bool = False
) -> Any:
    """The drawing as a graph of the package `pydot`, which must be installed."""
    import pydot

    graphs: Any = pydot.graph_from_dot_data(_dot(caffe_net, rankdir, label_edges, phase, display_lrm))
    return graphs[0]


def draw_net(caffe_net: Any, rankdir: str, ext: str = "png", phase: int | None = None, display_lrm: bool = False) -> bytes:
    """An image in any format of Graphviz's `dot`, or with `raw` its input. Without a phase it has the layers of both."""
    source = _dot(caffe_net, rankdir, True, phase, display_lrm).encode()
    if ext == "raw":
        return source
    program = shutil.which("dot")
    if program is None:
        raise FileNotFoundError("Graphviz's `dot` is not on the PATH. Install Graphviz, or use `ferrocaffe draw`, which needs none")
    run = subprocess.run([program, f"-T{ext}"], input=source, capture_output=True)
    if run.returncode != 0:
        raise RuntimeError(f"Graphviz cannot draw the net as '{ext}': {run.stderr.decode(errors='replace').strip()}")
    return run.stdout


def draw_net_to_file(
    caffe_net: Any, filename: str | os.PathLike[str], rankdir: str = "LR", phase: int | None = None, display_lrm: bool = False
) -> None:
    """The file's extension chooses the format."""
    path = Path(filename)
    path.write_bytes(draw_net(caffe_net, rankdir, path.suffix[1:].lower(), phase, display_lrm))
