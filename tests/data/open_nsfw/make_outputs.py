"""Stores what real Caffe, whose Python is 3.6, computes with Yahoo's open_nsfw model. Its argument is the model's folder."""

import os
import sys

import caffe
import numpy as np

if __name__ == "__main__":
    definition, weights = (os.path.join(sys.argv[1], name) for name in ("deploy.prototxt", "resnet_50_1by2_nsfw.caffemodel"))
    net = caffe.Net(definition, caffe.TEST, weights=weights)
    image, channel, row, column = np.indices((2, 3, 224, 224))
    net.blobs["data"].reshape(*image.shape)
    net.blobs["data"].data[...] = (channel * 37 + row * row // 97 + column * (1 + image) + row * column % (5 + 18 * image)) % 256 - 117
    net.forward()
    with open(os.path.join(os.path.dirname(__file__), "caffe.txt"), "w") as file:
        for name in "pool", "fc_nsfw", "prob":
            print(name, *(f"{value:.7g}" for value in net.blobs[name].data.ravel()), file=file)
