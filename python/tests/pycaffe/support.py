"""Definitions, child processes and peers for the tests."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import caffe
import numpy as np
import pytest

CHECKOUT = Path(__file__).resolve().parents[3]
DATA = CHECKOUT / "tests/data"
PATIENCE_SECONDS = 300

# Two products and a loss. A plan does not store `hidden`.
LAYERS = """
layer { name: "hidden" type: "InnerProduct" bottom: "x" top: "hidden"
        inner_product_param { num_output: 4 weight_filler { type: "gaussian" } bias_filler { value: 0.5 } } }
layer { name: "relu" type: "ReLU" bottom: "hidden" top: "active" }
layer { name: "y" type: "InnerProduct" bottom: "active" top: "y"
        inner_product_param { num_output: 1 weight_filler { type: "gaussian" } } }
"""
INPUT = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }'
NET = INPUT + LAYERS
LOSS = """
layer { name: "target" type: "DummyData" top: "target" dummy_data_param { shape { dim: 2 dim: 1 } data_filler { value: 1 } } }
layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "target" top: "loss" }
"""
RULE = 'base_lr: 0.01 lr_policy: "fixed" snapshot_prefix: "run" '


def write(text):
    """A new file in the working directory, which each test has to itself."""
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt", dir=".", delete=False) as file:
        file.write(str(text))
    return os.path.basename(file.name)


def net_of(text=NET, phase=caffe.TEST):
    return caffe.Net(write(text), phase)


def solver_file(net=NET + LOSS, settings=""):
    return write(f'net: "{write(net)}" {RULE} {settings}')


def python_layer(kind, bottoms, tops, argument="", more=""):
    blobs = [f'bottom: "{name}"' for name in bottoms.split()] + [f'top: "{name}"' for name in tops.split()]
    python = f'python_param {{ module: "pycaffe.layers" layer: "{kind}" param_str: "{argument}" }}'
    return f'layer {{ name: "{kind}" type: "Python" {" ".join(blobs)} {python} {more} }}\n'


def by_hand(net):
    """What `LAYERS` must give for the net's present input and weights."""
    (first, first_bias), (second, second_bias) = ([blob.data.copy() for blob in net.params[name]] for name in ("hidden", "y"))
    return np.maximum(net.blobs["x"].data @ first.T + first_bias, 0) @ second.T + second_bias


def assert_close(actual, expected, tolerance=1e-5, what=""):
    assert np.shape(actual) == np.shape(expected), what
    error = np.linalg.norm(np.float64(actual) - expected) / max(np.linalg.norm(np.float64(expected)), 1e-6)
    assert error <= tolerance, what


def run(*arguments, status=0, python=sys.executable, **variables):
    """Runs an interpreter, and returns all that it printed."""
    child = subprocess.run(
        [python, *map(str, arguments)], env={**os.environ, **variables}, text=True, timeout=PATIENCE_SECONDS,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert child.returncode == status and "panicked" not in child.stdout, child.stdout
    return child.stdout


def run_script(text, **variables):
    return run("-c", "import caffe\nfrom pycaffe.support import *\n" + textwrap.dedent(text), **variables)


def peer_folder(variable, default=""):
    """Skips the test without it, except in CI."""
    given = os.environ.get(variable, default)
    if given and (CHECKOUT / given).is_dir():
        return CHECKOUT / given
    assert os.environ.get("CI") != "true", f"{variable} names no folder"
    pytest.skip(f"{variable} names no folder")
