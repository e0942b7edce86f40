"""Asks real Caffe, whose Python is 3.6, about a net with our weights. Prints one number a line.

real_caffe.py accuracy NET WEIGHTS FASHION_MNIST_FOLDER
real_caffe.py gradients NET WEIGHTS BATCH_FILE     the loss, then every gradient of every weight
"""

import gzip
import os
import sys
from typing import Any

import caffe
import numpy as np


def print_accuracy(net: Any, folder: str) -> None:
    def read(name: str, header: int) -> Any:
        with gzip.open(os.path.join(folder, name)) as file:
            return np.frombuffer(file.read(), np.uint8, offset=header).astype(np.float32)

    images = read("t10k-images-idx3-ubyte.gz", 16).reshape((-1, *net.blobs["data"].data.shape)) / 256
    labels = read("t10k-labels-idx1-ubyte.gz", 8).reshape((len(images), -1))
    print(np.mean([float(net.forward(data=x, label=y)["accuracy"]) for x, y in zip(images, labels)]))


def print_gradients(net: Any, batch_file: str) -> None:
    values = np.fromfile(batch_file, ">f4")
    data, label = net.blobs["data"].data, net.blobs["label"].data
    data.flat, label.flat = values[: data.size], values[data.size :]
    print(float(net.forward()["loss"]))
    net.backward()
    for blobs in net.params.values():
        for blob in blobs:
            np.savetxt(sys.stdout, blob.diff.ravel(), "%.9g")


if __name__ == "__main__":
    question, prototxt, weights, argument = sys.argv[1:]
    answer = {"accuracy": print_accuracy, "gradients": print_gradients}[question]
    answer(caffe.Net(prototxt, caffe.TEST, weights=weights), argument)
