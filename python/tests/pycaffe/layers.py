"""The Python layers that the tests' definitions name."""

import caffe
import numpy as np


class Gain(caffe.Layer):
    """Multiplies by a learned factor, which it reads through a view from its setup."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.factor = self.blobs[0].data
        self.factor[0] = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.factor * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[0] += np.vdot(top[0].diff, bottom[0].data)
        if propagate_down[0]:
            bottom[0].diff[...] = self.factor * top[0].diff


class HalfSquares(caffe.Layer):
    """EuclideanLoss."""

    def reshape(self, bottom, top):
        top[0].reshape()

    def forward(self, bottom, top):
        self.error = bottom[0].data - bottom[1].data
        top[0].data[...] = np.sum(self.error**2) / (2 * bottom[0].num)

    def backward(self, top, propagate_down, bottom):
        self.propagate_down = list(propagate_down)
        bottom[0].diff[...] = top[0].diff * self.error / bottom[0].num


class Growing(caffe.Layer):
    """A source that shapes its first top in `forward`, one row more each time, and writes its second only once."""

    def setup(self, bottom, top):
        self.calls = ["setup"]
        top[0].reshape(1, 3)
        top[1].reshape(2)
        top[1].data[...] = [caffe.solver_rank(), caffe.solver_count()]

    def reshape(self, bottom, top):
        self.calls.append("reshape")

    def forward(self, bottom, top):
        self.calls.append("forward")
        top[0].reshape(top[0].num + 1, 3)
        top[0].data[...] = top[0].num


class Negate(caffe.Layer):
    """Works in place."""

    def forward(self, bottom, top):
        top[0].data *= -1


class Mishap(Exception):
    pass


class Scripted(caffe.Layer):
    """Copies, after doing what `actions` holds for the method. It fails in the method that `param_str` names."""

    def act(self, method):
        if method == self.param_str:
            raise Mishap(f"in {method}")
        self.actions.get(method, int)()

    def setup(self, bottom, top):
        self.actions = {}
        self.act("setup")

    def reshape(self, bottom, top):
        self.act("reshape")
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.act("forward")
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.act("backward")
        bottom[0].diff[...] = top[0].diff


def not_a_layer(definition):
    raise AssertionError("a definition must not call any function that it names")
