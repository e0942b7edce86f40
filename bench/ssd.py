"""Trains SSDs with `ferrocaffe`, which is taken from the PATH.

step: the time of SSD300's training step on a GPU, fed from an LMDB, beside torchvision's on a resident batch.
fashion: a small SSD from scratch, on Fashion-MNIST's items pasted into larger images, and its mean average precision.
"""

from __future__ import annotations

import argparse
import gzip
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import ssd_nets
from process import Process, Run
from report import Report, heading, row

Array = Any
SIDE = 96
TEST_IMAGES = 1000
ITEMS = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def run(*command: object) -> Run:
    return Process(command, {}).finish()


def resized(image: Array, height: int, width: int) -> Array:
    """Bilinearly, over the last two axes."""
    down, across = (
        np.maximum(0, 1 - abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old)))
        for old, new in zip(image.shape[-2:], (height, width), strict=True)
    )
    return (down @ image @ across.T).round().astype(np.uint8)


def write_annotated(path: Path, image: Array, objects: list[tuple[str, list[int]]]) -> None:
    """An object is a name, and the corners of its box from the image's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(f"P{5 if image.ndim == 2 else 6} {image.shape[1]} {image.shape[0]} 255\n".encode() + image.tobytes())
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    text = "".join(
        f"<object><name>{name}</name><bndbox>{edges.format(left + 1, top + 1, right, bottom)}</bndbox></object>"
        for name, (left, top, right, bottom) in objects
    )
    path.with_suffix(".xml").write_text(f"<annotation>{text}</annotation>")


def convert(folder: Path, images: str, database: str, *flags: object) -> str:
    run("ferrocaffe", "convert_annoset", "-label_map_file", folder / "labels.prototxt", *flags, folder / images, folder / database)
    return (folder / database).as_posix()


def train(folder: Path, net: str, settings: str, gpu: bool) -> Run:
    (folder / "net.prototxt").write_text(net)
    files = f'net: "{(folder / "net.prototxt").as_posix()}" snapshot_prefix: "{(folder / "ssd").as_posix()}"'
    (folder / "solver.prototxt").write_text(f"{files} random_seed: 1 solver_mode: {'GPU' if gpu else 'CPU'} {settings}")
    return run("ferrocaffe", "train", "-solver", folder / "solver.prototxt")


def measure_step(args: argparse.Namespace, folder: Path, report: Report) -> None:
    random = np.random.default_rng(1)
    for index in range(128):
        # As large as VOC's photos, in pixels and in bytes.
        photo = resized(random.integers(0, 256, (3, 94, 125)), 375, 500).transpose(1, 2, 0)
        starts, sizes = random.integers(0, [230, 175], (3, 2)), random.integers([50, 40], [270, 200], (3, 2))
        boxes = np.hstack([starts, starts + sizes]).tolist()
        write_annotated(folder / "photos" / f"{index}.ppm", photo, [(f"class {random.integers(20)}", box) for box in boxes])
    peers = {}
    with report.attempting("torchvision"):
        lines = run(sys.executable, Path(__file__).with_name("ssd_torch.py"), args.batch, *args.modes).stdout.splitlines()
        peers = {figures["mode"]: figures["ms"] for figures in map(json.loads, lines)}
    heading(f"SSD300's step ({args.batch}), ms", "Ferrocaffe", *(cell for mode in peers for cell in (f"torchvision {mode}", "Ratio")))
    rule = 'base_lr: 1e-5 lr_policy: "fixed" momentum: 0.9 weight_decay: 5e-4 max_iter: 70 display: 10 snapshot_after_train: false'
    for title, flags in {"Stored pixels": "-resize_height 300 -resize_width 300", "JPEGs, augmented": "-encode_type jpg"}.items():
        net = ssd_nets.ssd300(convert(folder, "photos", title, *flags.split()), args.batch, augments="jpg" in flags)
        rates = re.findall(r"\((\S+) iter/s", train(folder, net, rule, gpu=True).stderr)
        ours = 1000 / statistics.median(map(float, rates[2:]))
        row(title, f"{ours:.2f}", *(cell for theirs in peers.values() for cell in (str(theirs), f"{theirs / ours:.2f}")))


def paste_items(source: Path, part: str, count: int, folder: Path) -> None:
    """Each image has up to three items of 24 to 48 pixels, which overlap by little, on noise."""
    random = np.random.default_rng(count)
    items = np.frombuffer(gzip.decompress((source / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8).reshape(-1, 28, 28)
    labels = gzip.decompress((source / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for index in range(count):
        canvas, is_taken, objects = random.integers(0, 40, (SIDE, SIDE), np.uint8), np.zeros((SIDE, SIDE), bool), []
        for chosen in random.integers(len(items), size=3):
            side = int(random.integers(24, 49))
            item, (top, left) = resized(items[chosen], side, side), random.integers(0, SIDE - side, 2)
            place = np.s_[top : top + side, left : left + side]
            if is_taken[place].mean() < 0.1:
                canvas[place], is_taken[place] = np.maximum(canvas[place], item), True
                rows, columns = np.nonzero(item > 16)
                corners = [left + columns.min(), top + rows.min(), left + columns.max() + 1, top + rows.max() + 1]
                objects.append((ITEMS[labels[chosen]], corners))
        write_annotated(folder / f"{index}.pgm", canvas, objects)


def measure_fashion(args: argparse.Namespace, folder: Path) -> None:
    paste_items(args.fashion_mnist, "train", 10_000, folder / "train")
    paste_items(args.fashion_mnist, "t10k", TEST_IMAGES, folder / "test")
    net = ssd_nets.small_ssd(convert(folder, "train", "train_db", "-gray"), convert(folder, "test", "test_db", "-gray"), SIDE, 50)
    settings = f"""type: "Adam" base_lr: 0.003 momentum: 0.9 lr_policy: "poly" power: 1 warmup_iter: 100 max_iter: {args.iterations}
        test_iter: {TEST_IMAGES // 50} test_interval: {args.iterations} test_initialization: false
        eval_type: "detection" ap_version: "11point" """
    start = time.perf_counter()
    in_solver = re.findall(r"mAP = (\S+)", train(folder, net, settings, args.device == "gpu").stderr)[-1]
    seconds = time.perf_counter() - start
    model = ["-model", folder / "net.prototxt", "-weights", folder / f"ssd_iter_{args.iterations}.caffemodel"]
    output = run("ferrocaffe", "evaluate", *model, "-labels", folder / "labels.prototxt", "-json", folder / "test").stdout
    heading("Small SSD, iterations", "Seconds", "mAP, 11 points", "mAP by evaluate")
    row(str(args.iterations), f"{seconds:.1f}", in_solver, f"{json.loads(output)['mean_average_precision']:.3f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["step", "fashion"])
    parser.add_argument("--batch", type=int, default=32, help="of step")
    parser.add_argument("--modes", nargs="*", choices=["eager", "compiled"], default=["eager", "compiled"], help="torchvision's")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu", help="of fashion")
    parser.add_argument("--iterations", type=int, default=3000, help="of fashion")
    parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="has the .gz files")
    args, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as folder, report.attempting(args.part):
        if args.part == "step":
            measure_step(args, Path(folder), report)
        else:
            measure_fashion(args, Path(folder))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
