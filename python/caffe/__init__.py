"""Caffe's Python interface, on Ferrocaffe's engine.

    net = caffe.Net("deploy.prototxt", caffe.TEST, weights="net.caffemodel")
    net.blobs["data"].data[...] = batch
    probabilities = net.forward()["prob"]
"""

from ferrocaffe import _native
from ferrocaffe.errors import (
    ArgumentError,
    CaffeError,
    DefinitionError,
    DeviceError,
    FileError,
    InternalError,
    OutOfMemoryError,
    ShapeError,
    StateError,
)

from . import io, proto
from ._blob import Blob
from ._context import (
    TEST,
    TRAIN,
    Timer,
    has_nccl,
    init_log,
    layer_type_list,
    log,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_multiprocess,
    set_random_seed,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from ._layer import Layer
from ._nccl import NCCL
from ._net import Net
from ._solver import AdaDeltaSolver, AdaGradSolver, AdamSolver, NesterovSolver, RMSPropSolver, SGDSolver, Solver, get_solver
from .classifier import Classifier
from .detector import Detector
from .net_spec import NetSpec, layers, params, to_proto

# That of the interface, which programs test.
__version__ = "1.0.0"
ferrocaffe_version = _native.version()

__all__ = [
    "NCCL", "TEST", "TRAIN", "AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "ArgumentError", "Blob", "CaffeError", "Classifier",
    "DefinitionError", "Detector", "DeviceError", "FileError", "InternalError", "Layer", "NesterovSolver", "Net", "NetSpec",
    "OutOfMemoryError", "RMSPropSolver", "SGDSolver", "ShapeError", "Solver", "StateError", "Timer", "get_solver", "has_nccl",
    "init_log", "io", "layer_type_list", "layers", "log", "params", "proto", "set_device", "set_mode_cpu", "set_mode_gpu",
    "set_multiprocess", "set_random_seed", "set_solver_count", "set_solver_rank", "solver_count", "solver_rank", "to_proto",
]  # fmt: skip

# They take all of the above.
from . import _caffe, pycaffe  # noqa: E402, F401
