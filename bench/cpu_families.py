"""Inference on the nets of each family in one precision, beside ONNX Runtime and OpenVINO."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from process import Command, Failed, Run
from report import Report, heading, mean, row
from sides import Deployed, Sides

PEERS = {"fp32": ["ONNX Runtime", "OpenVINO"], "bf16": ["OpenVINO"], "int8": ["ONNX Runtime", "OpenVINO"]}

# How far the norms of the outputs may differ. Without VNNI the peers' int8 products saturate.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.05, "int8": 0.5}

# A pass of a large batch is a turn by itself.
TURNS = 9
LARGE_BATCH_TURNS = 3


@dataclass(frozen=True)
class Cases:
    nets: list[str]
    batches: list[int]


def quantized(sides: Sides, model: Deployed) -> Deployed:
    """With every layer in int8, calibrated on noise with the input's range."""
    photos, weights = model.weights.with_name("noise"), model.weights.with_name("int8.caffemodel")
    photos.mkdir(exist_ok=True)
    _, channels, height, width = model.shape
    (photos / "noise.ppm").write_bytes(f"P6 {width} {height} 255\n".encode() + random.randbytes(channels * height * width))
    flags = ["-mean", 128, "-scale", "1/48", "-max_error", "inf"]
    sides.run("ferrocaffe", "quantize", "-model", model.definition, "-weights", model.weights, *flags, photos, weights)
    return replace(model, weights=weights)


def peer_commands(precision: str, sides: Sides, model: Deployed) -> list[Command]:
    exported = sides.export(model)
    if precision == "int8":
        sides.run(*sides.peer("quantize", exported, exported, *model.input_arguments()))
    arguments = [exported, sides.passes, *model.input_arguments()]
    commands = {"ONNX Runtime": sides.peer("onnxruntime", *arguments), "OpenVINO": sides.peer("openvino", *arguments, precision)}
    return [commands[peer] for peer in PEERS[precision]]


def run_all(sides: Sides, ours: list[Command], peers: list[Command], turns: int) -> tuple[list[Run], list[Run | None]]:
    """If a peer crashes, the others are measured without it."""
    choices = [range(len(peers)), *([index] for index in range(len(peers)) if len(peers) > 1)]
    for chosen in choices:
        try:
            runs = sides.side_by_side(*ours, *(peers[index] for index in chosen), turns=turns)
        except Failed:
            if chosen is choices[-1]:
                raise
            continue
        of_peers = dict(zip(chosen, runs[len(ours) :], strict=True))
        return runs[: len(ours)], [of_peers.get(index) for index in range(len(peers))]
    raise Failed("there is no peer")


def measure(precision: str, cases: Cases, sides: Sides, report: Report, deploy: Callable[[str, int], Deployed]) -> None:
    own_fp32 = [] if precision == "fp32" else ["Our fp32", "Ratio"]
    heading(f"Net (batch), {precision}", "Ferrocaffe", *PEERS[precision], "Ratio to the faster", *own_fp32)
    to_peers: list[float] = []
    to_fp32: list[float] = []
    for batch, name in ((batch, name) for batch in cases.batches for name in cases.nets):
        with report.attempting(f"{name} ({batch}) in {precision}"):
            each, turns = (sides, TURNS) if batch == 1 else (replace(sides, passes=1), LARGE_BATCH_TURNS)
            model = deploy(name, batch)
            commands = [each.predictor(quantized(each, model) if precision == "int8" else model, precision)]
            commands += [each.predictor(model)] if own_fp32 else []
            (ours, *exact), peers = run_all(each, commands, peer_commands(precision, each, model), turns)
            if ours.figures["precision"] != precision:
                raise Failed(f"it ran in {ours.figures['precision']}: this processor lacks {precision}")
            for run in filter(None, [ours, *exact, *peers]):
                report.note(run)
                if not math.isclose(run.figures["result"], ours.figures["result"], rel_tol=TOLERANCES[precision]):
                    raise Failed(f"the norm of the outputs is {ours.figures['result']}, but {run.figures['result']} elsewhere")
            to_peers.append(min(peer.ms for peer in peers if peer) / ours.ms)
            to_fp32 += [run.ms / ours.ms for run in exact]
            cells = [peer.ms if peer else "crashed" for peer in peers]
            row(f"{name} ({batch})", ours.ms, *cells, to_peers[-1], *([exact[0].ms, to_fp32[-1]] if exact else []))
    row("Geometric mean", "", *("" for _ in PEERS[precision]), mean(to_peers), *(["", mean(to_fp32)] if own_fp32 else []))
