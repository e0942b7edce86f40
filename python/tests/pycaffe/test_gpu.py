"""What only a real GPU can show."""

import multiprocessing
import os

import caffe
import numpy as np
import pytest

from .support import PATIENCE_SECONDS, assert_close, solver_file

INPUTS = np.float32([[[1, 2, 3], [0, -1, 2]], [[-2, 1, 0], [3, 1, 1]]])


@pytest.fixture
def gpu():
    try:
        caffe.set_mode_gpu()
    except caffe.DeviceError as error:
        assert os.environ.get("FERROCAFFE_REQUIRE_GPU") != "1", error
        pytest.skip(str(error))
    yield
    caffe.set_mode_cpu()


def weights(solver):
    return np.concatenate([blob.data.ravel() for blobs in solver.net.params.values() for blob in blobs])


def train_as_rank(file, uid, rank):
    """As BVLC's `train.py` does. NCCL lets processes with different host ids share a card."""
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    caffe.set_mode_gpu()
    caffe.set_solver_count(len(INPUTS))
    caffe.set_solver_rank(rank)
    caffe.set_multiprocess(True)
    caffe.set_random_seed(1 + rank)
    solver = caffe.SGDSolver(file)
    group = caffe.NCCL(solver, uid)
    group.bcast()
    solver.add_callback(group)
    solver.net.after_backward(group)
    solver.net.blobs["x"].data[...] = INPUTS[rank]
    first = weights(solver)
    solver.step(1)
    return first, weights(solver)


def test_a_group_starts_from_one_ranks_weights_and_takes_the_mean_step(gpu, monkeypatch):
    for name, value in {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "FERROCAFFE_PRECISION": "fp32"}.items():
        monkeypatch.setenv(name, value)
    file, uid = solver_file(), caffe.NCCL.new_uid()
    with multiprocessing.get_context("spawn").Pool(len(INPUTS)) as pool:
        ranks = pool.starmap_async(train_as_rank, [(file, uid, rank) for rank in range(len(INPUTS))]).get(PATIENCE_SECONDS)

    caffe.set_mode_cpu()
    alone = []
    for batch in INPUTS:
        caffe.set_random_seed(1)
        solver = caffe.SGDSolver(file)
        solver.net.blobs["x"].data[...] = batch
        first = weights(solver)
        solver.step(1)
        alone.append(weights(solver) - first)
    for before, after in ranks:
        assert (before == first).all()
        assert_close(after - before, np.mean(alone, axis=0), tolerance=1e-3)
