"""Well-known architectures as benchmark nets, in the form of the files in `nets/`. All take 224 x 224 images."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

SIZE = 224
CLASSES = 1000
PIXEL_CLASSES = 21


class Builder:
    """Each method appends layers, and returns the name of its result, which is also that of the layer that made it."""

    def __init__(self) -> None:
        self.layers: list[str] = []
        self.channels = {"data": 3}
        self.label = "dim: 1"

    def layer(self, kind: str, bottoms: list[str], settings: str = "", channels: int = 0, in_place: bool = False) -> str:
        name = f"{kind.lower()}{len(self.layers) + 1}"
        top = bottoms[0] if in_place else name
        self.channels[top] = channels or self.channels[bottoms[0]]
        inputs = " ".join(f'bottom: "{bottom}"' for bottom in bottoms)
        self.layers.append(f'layer {{ name: "{name}" type: "{kind}" {inputs} top: "{top}" {settings} }}')
        return top

    def conv(self, x: str, filters: int, kernel: int, stride: int = 1, groups: int = 1, bias: bool = True) -> str:
        window = f"kernel_size: {kernel} stride: {stride} pad: {kernel // 2} group: {groups}"
        return self.layer("Convolution", [x], convolution_param(filters, window, bias), filters)

    def deconv(self, x: str, filters: int, kernel: int, bias: bool = True) -> str:
        """Doubles the height and the width. The kernel is even."""
        window = f"kernel_size: {kernel} stride: 2 pad: {kernel // 2 - 1}"
        return self.layer("Deconvolution", [x], convolution_param(filters, window, bias), filters)

    def norm(self, x: str, in_place: bool = True) -> str:
        x = self.layer("BatchNorm", [x], in_place=in_place)
        return self.layer("Scale", [x], "scale_param { bias_term: true }", in_place=True)

    def relu(self, x: str) -> str:
        return self.layer("ReLU", [x], in_place=True)

    def conv_norm(self, x: str, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> str:
        return self.norm(self.conv(x, filters, kernel, stride, groups, bias=False))

    def conv_norm_relu(self, x: str, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> str:
        return self.relu(self.conv_norm(x, filters, kernel, stride, groups))

    def pool(self, x: str, kernel: int, method: str = "MAX") -> str:
        return self.layer("Pooling", [x], f"pooling_param {{ pool: {method} kernel_size: {kernel} stride: 2 }}")

    def mean(self, x: str) -> str:
        return self.layer("Pooling", [x], "pooling_param { pool: AVE global_pooling: true }")

    def dense(self, x: str, outputs: int) -> str:
        settings = f'inner_product_param {{ num_output: {outputs} weight_filler {{ type: "xavier" }} }}'
        return self.layer("InnerProduct", [x], settings, outputs)

    def dropout(self, x: str) -> str:
        return self.layer("Dropout", [x], in_place=True)

    def add(self, x: str, y: str) -> str:
        return self.layer("Eltwise", [x, y])

    def concat(self, x: str, y: str) -> str:
        return self.layer("Concat", [x, y], channels=self.channels[x] + self.channels[y])

    def shortcut(self, x: str, filters: int, stride: int) -> str:
        return x if (self.channels[x], stride) == (filters, 1) else self.conv_norm(x, filters, 1, stride)

    def pixel_scores(self, x: str) -> str:
        self.label = f"dim: 1 dim: 1 dim: {SIZE} dim: {SIZE}"
        return self.conv(x, PIXEL_CLASSES, 1)


def convolution_param(filters: int, window: str, bias: bool) -> str:
    rest = 'weight_filler { type: "msra" }' + ("" if bias else " bias_term: false")
    return f"convolution_param {{ num_output: {filters} {window} {rest} }}"


def vgg(depths: list[int], normalised: bool, net: Builder) -> str:
    x = "data"
    for filters, depth in zip([64, 128, 256, 512, 512], depths, strict=True):
        for _ in range(depth):
            x = net.conv_norm_relu(x, filters, 3) if normalised else net.relu(net.conv(x, filters, 3))
        x = net.pool(x, 2)
    for _ in range(2):
        x = net.dropout(net.relu(net.dense(x, 4096)))
    return net.dense(x, CLASSES)


def resnet18_stages(net: Builder) -> list[str]:
    x = net.pool(net.conv_norm_relu("data", 64, 7, 2), 3)
    stages = []
    for filters in (64, 128, 256, 512):
        for stride in (1 if filters == 64 else 2, 1):
            shortcut = net.shortcut(x, filters, stride)
            x = net.relu(net.add(shortcut, net.conv_norm(net.conv_norm_relu(x, filters, 3, stride), filters, 3)))
        stages.append(x)
    return stages


def resnet18(net: Builder) -> str:
    return net.dense(net.mean(resnet18_stages(net)[-1]), CLASSES)


def grouped_block(net: Builder, x: str, width: int, groups: int, filters: int, stride: int) -> str:
    shortcut = net.shortcut(x, filters, stride)
    x = net.conv_norm_relu(net.conv_norm_relu(x, width, 1), width, 3, stride, groups)
    return net.relu(net.add(shortcut, net.conv_norm(x, filters, 1)))


def resnext50(net: Builder) -> str:
    x = net.pool(net.conv_norm_relu("data", 64, 7, 2), 3)
    for width, depth in ((128, 3), (256, 4), (512, 6), (1024, 3)):
        for block in range(depth):
            x = grouped_block(net, x, width, 32, 2 * width, 2 if block == 0 and width > 128 else 1)
    return net.dense(net.mean(x), CLASSES)


def regnetx_800mf(net: Builder) -> str:
    x = net.conv_norm_relu("data", 32, 3, 2)
    for width, depth in ((64, 1), (128, 3), (288, 7), (672, 5)):
        for block in range(depth):
            x = grouped_block(net, x, width, width // 16, width, 2 if block == 0 else 1)
    return net.dense(net.mean(x), CLASSES)


def mobilenet_v2(net: Builder) -> str:
    """With ReLU for ReLU6, as in its Caffe ports."""
    x = net.conv_norm(net.conv_norm_relu(net.conv_norm_relu("data", 32, 3, 2), 32, 3, groups=32), 16, 1)
    for filters, depth, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for block in range(depth):
            width = 6 * net.channels[x]
            y = net.conv_norm_relu(net.conv_norm_relu(x, width, 1), width, 3, 1 if block else stride, groups=width)
            y = net.conv_norm(y, filters, 1)
            x = net.add(x, y) if block else y
    return net.dense(net.mean(net.conv_norm_relu(x, 1280, 1)), CLASSES)


def densenet121(net: Builder) -> str:
    def activated(x: str) -> str:
        return net.relu(net.norm(x, in_place=False))

    x = net.pool(net.conv_norm_relu("data", 64, 7, 2), 3)
    for stage, depth in enumerate([6, 12, 24, 16]):
        if stage:
            x = net.pool(net.conv(activated(x), net.channels[x] // 2, 1, bias=False), 2, "AVE")
        for _ in range(depth):
            x = net.concat(x, net.conv(net.conv_norm_relu(activated(x), 128, 1), 32, 3, bias=False))
    return net.dense(net.mean(activated(x)), CLASSES)


def squeezenet(net: Builder) -> str:
    """Version 1.1."""
    x = net.relu(net.conv("data", 64, 3, 2))
    for stage in ([16, 16], [32, 32], [48, 48, 64, 64]):
        x = net.pool(x, 3)
        for width in stage:
            x = net.relu(net.conv(x, width, 1))
            x = net.concat(net.relu(net.conv(x, 4 * width, 1)), net.relu(net.conv(x, 4 * width, 3)))
    return net.mean(net.relu(net.conv(net.dropout(x), CLASSES, 1)))


def unet(net: Builder) -> str:
    """With padding and BatchNorm, and 32 filters at the top."""

    def level(x: str, filters: int) -> str:
        x = net.conv_norm_relu(net.conv_norm_relu(x, filters, 3), filters, 3)
        if filters == 512:
            return x
        x = net.concat(x, net.deconv(level(net.pool(x, 2), 2 * filters), filters, 2))
        return net.conv_norm_relu(net.conv_norm_relu(x, filters, 3), filters, 3)

    return net.pixel_scores(level("data", 32))


def linknet(net: Builder) -> str:
    """On ResNet-18, with 4 x 4 deconvolutions."""

    def doubled(x: str, filters: int) -> str:
        return net.relu(net.norm(net.deconv(x, filters, 4, bias=False)))

    def decoded(x: str, filters: int) -> str:
        width = net.channels[x] // 4
        return net.conv_norm_relu(doubled(net.conv_norm_relu(x, width, 1), width), filters, 1)

    *skips, x = resnet18_stages(net)
    for skip in reversed(skips):
        x = net.add(skip, decoded(x, net.channels[skip]))
    return net.pixel_scores(net.conv_norm_relu(doubled(decoded(x, 64), 32), 32, 3))


NETS: dict[str, Callable[[Builder], str]] = {
    "vgg16": partial(vgg, [2, 2, 3, 3, 3], False),
    "vgg11_bn": partial(vgg, [1, 1, 2, 2, 2], True),
    "resnet18": resnet18,
    "resnext50": resnext50,
    "regnetx_800mf": regnetx_800mf,
    "mobilenet_v2": mobilenet_v2,
    "densenet121": densenet121,
    "squeezenet": squeezenet,
    "unet": unet,
    "linknet": linknet,
}


def text(name: str) -> str:
    """The definition, with a batch of 1."""
    net = Builder()
    scores = NETS[name](net)
    shapes = f"shape {{ dim: 1 dim: 3 dim: {SIZE} dim: {SIZE} }} shape {{ {net.label} }}"
    first = f'layer {{ name: "data" type: "Input" top: "data" top: "label" input_param {{ {shapes} }} }}'
    last = f'layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "{scores}" bottom: "label" top: "loss" }}'
    return "\n".join([f'name: "{name}"', first, *net.layers, last])
