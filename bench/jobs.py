"""Times whole jobs, from what a user has to the answer, beside what bounds them and beside a peer.

  classify   `ferrocaffe classify` on a folder of 500x375 JPEGs
  train      `ferrocaffe train` from an LMDB of those files, with random crops and mirrors
  array      ResNet-50's `predict` from a float[], against its pass on a resident input
  callers    64 threads that send single images to a server, and one that sends batches without waiting
  pyramid    P-Net over twelve scales of a frame, and on sizes that it has never seen
  memory     32 threads on a detector on the CPU, with a predictor each and with a server, against ONNX Runtime
  million    memory over a million requests of mixed sizes to a tiny net

The first two are given in photos a second once under way, as a share of the rate at which OpenCV only decodes the
files on all cores, and beside PyTorch's DataLoader. On a GPU they also run with its decoder, as a share of torchvision's
`decode_jpeg` and of the resident pass. The net `pooling` costs almost nothing, so it shows the pipeline on any device.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from photo_jobs import NETS, PhotoJobs
from report import Report
from serving_jobs import ServingJobs
from sides import Sides

PARTS = ["classify", "train", "array", "callers", "pyramid", "memory", "million"]


def add_flags(parser: argparse.ArgumentParser, cores: int) -> None:
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: the GPU if there is one")
    parser.add_argument("--threads", type=int, default=cores, help="default: the cores that the process may use")
    parser.add_argument("--inference-python", default=sys.executable, help="an interpreter that has OpenCV and ONNX Runtime")
    parser.add_argument("--nets", nargs="+", choices=NETS, default=NETS, help="for photos; default: both")
    parser.add_argument("--seconds", type=float, default=5, help="about how long each side works")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")


def measure(args: argparse.Namespace, sides: Sides, folder: Path, report: Report) -> None:
    sides = sides.on_cpu(args.threads) if args.device == "cpu" else sides.with_environment(FERROCAFFE_THREADS=args.threads)
    photos = PhotoJobs(sides, folder, report, args.device, args.threads, args.seconds, has_torch=not args.no_torch)
    serving = ServingJobs(sides, folder, report, args.device, args.threads, args.seconds)
    parts: dict[str, Callable[[], None]] = {
        "classify": partial(photos.classify, args.nets),
        "train": partial(photos.train, args.nets),
        "array": serving.array,
        "callers": serving.callers,
        "pyramid": serving.pyramid,
        "memory": serving.memory,
        "million": serving.million,
    }
    for part in args.parts or PARTS:
        with report.attempting(part):
            parts[part]()
