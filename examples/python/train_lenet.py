"""Trains LeNet on MNIST or Fashion-MNIST, on a GPU if there is one.

usage: train_lenet.py DATA_FOLDER OUTPUT.caffemodel [ITERATIONS]

DATA_FOLDER has the data set's four .gz files. The definitions are written to a folder `run` beside the output;
there, `ferrocaffe train -solver solver.prototxt` does the same training if this file is on the PYTHONPATH.
"""

from __future__ import annotations

import gzip
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2

ITERATIONS = 2000
BATCH = 50
SIDE = 28
TEST_IMAGES = 10_000


class Batches(caffe.Layer):
    """A Python layer that gives images and their labels. `param_str` is the start of the two files' paths."""

    def setup(self, bottom: Sequence[caffe.Blob], top: Sequence[caffe.Blob]) -> None:
        self.images = self.read("images-idx3", header=16).reshape(-1, 1, SIDE, SIDE)
        self.labels = self.read("labels-idx1", header=8)
        self.next = 0
        top[0].reshape(BATCH, 1, SIDE, SIDE)
        top[1].reshape(BATCH)

    def read(self, part: str, header: int) -> Any:
        with gzip.open(f"{self.param_str}-{part}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    def forward(self, bottom: Sequence[caffe.Blob], top: Sequence[caffe.Blob]) -> None:
        samples = np.arange(self.next, self.next + BATCH) % len(self.labels)
        top[0].data[...] = self.images[samples] / 256
        top[1].data[...] = self.labels[samples]
        self.next += BATCH


def lenet(files: Path) -> Any:
    net, xavier = caffe.NetSpec(), {"weight_filler": {"type": "xavier"}}
    net.data, net.label = L.Python(module="train_lenet", layer="Batches", param_str=str(files), ntop=2)
    net.conv1 = L.Convolution(net.data, num_output=20, kernel_size=5, **xavier)
    net.pool1 = L.Pooling(net.conv1, pool=P.Pooling.MAX, kernel_size=2, stride=2)
    net.conv2 = L.Convolution(net.pool1, num_output=50, kernel_size=5, **xavier)
    net.pool2 = L.Pooling(net.conv2, pool=P.Pooling.MAX, kernel_size=2, stride=2)
    net.ip1 = L.InnerProduct(net.pool2, num_output=500, **xavier)
    net.relu1 = L.ReLU(net.ip1, in_place=True)
    net.ip2 = L.InnerProduct(net.relu1, num_output=10, **xavier)
    net.accuracy = L.Accuracy(net.ip2, net.label, include={"phase": caffe.TEST})
    net.loss = L.SoftmaxWithLoss(net.ip2, net.label)
    return net.to_proto()


def write_solver(data: Path, folder: Path, iterations: int) -> Path:
    solver = caffe_pb2.SolverParameter(
        train_net_param=lenet(data / "train"), test_net_param=[lenet(data / "t10k")],
        test_iter=[TEST_IMAGES // BATCH], test_interval=500, test_initialization=False,
        base_lr=0.01, lr_policy="inv", gamma=1e-4, power=0.75, momentum=0.9, weight_decay=5e-4,
        max_iter=iterations, display=100, random_seed=1,
    )  # fmt: skip
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "solver.prototxt").write_text(str(solver))
    return folder / "solver.prototxt"


def main(data: str, output: str, iterations: str = str(ITERATIONS)) -> None:
    try:
        caffe.set_mode_gpu()
    except caffe.DeviceError as error:
        print(f"The CPU does the work: {error}")
    solver = caffe.get_solver(write_solver(Path(data).resolve(), Path(output).parent / "run", int(iterations)))
    solver.step(solver.param.max_iter)
    solver.net.save(output)
    accuracies = [float(solver.test_nets[0].forward()["accuracy"]) for _ in range(TEST_IMAGES // BATCH)]
    print(f"accuracy {np.mean(accuracies):.4f}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
