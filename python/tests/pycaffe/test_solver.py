import os

import caffe
import numpy as np
import pytest

from .support import DATA, LOSS, NET, assert_close, net_of, solver_file


def weights(solver):
    return np.concatenate([blob.data.ravel() for blobs in solver.net.params.values() for blob in blobs])


def test_a_class_chooses_the_rule_and_get_solver_the_class():
    file = solver_file(settings='type: "Adam" momentum: 0.9 random_seed: 1')
    solvers = [caffe.get_solver(file), caffe.AdamSolver(file), caffe.SGDSolver(file)]
    for solver in solvers:
        solver.step(2)
    by_file, adam, sgd = map(weights, solvers)
    assert type(solvers[0]) is caffe.AdamSolver and (by_file == adam).all() and (adam != sgd).any()


def test_solving_resumes_from_a_snapshot():
    file = solver_file(settings="max_iter: 6 snapshot: 3 momentum: 0.9")
    whole, resumed = caffe.get_solver(file), caffe.get_solver(file)
    whole.solve()
    os.remove("run_iter_6.caffemodel")
    resumed.solve("run_iter_3.solverstate")
    assert resumed.iter == 6 and (weights(resumed) == weights(whole)).all() and os.path.exists("run_iter_6.caffemodel")


def test_settings_take_effect_at_once():
    solver = caffe.get_solver(solver_file(settings="max_iter: 7"))
    solver.param.base_lr = 0
    before = weights(solver)
    solver.step(1)
    assert (weights(solver) == before).all()
    for name, value in {"base_lr": 1, "lr_policy": "multistep", "stepvalue": [1], "gamma": 0.25}.items():
        setattr(solver.param, name, value)
    assert (solver.lr, solver.param.max_iter, solver.param.stepvalue) == (0.25, 7, (1,))
    for name, value, kind in [("iter_size", 0, caffe.DefinitionError), ("type", "Adam", caffe.StateError), ("lr", 1, AttributeError)]:
        with pytest.raises(kind, match=name):
            setattr(solver.param, name, value)


def test_callbacks_feed_the_net_and_change_the_gradients():
    solver, seen = caffe.get_solver(solver_file()), []
    bias = solver.net.params["y"][1]
    solver.add_callback(lambda: solver.net.blobs["x"].data.fill(solver.iter), lambda: bias.diff.fill(100))
    solver.net.after_forward(lambda layer: layer == 0 and seen.append(solver.net.blobs["x"].data[0, 0]))
    solver.step(3)
    assert seen == [0, 1, 2]
    assert_close(bias.data, [-3])


def test_a_callbacks_exception_comes_out_before_the_update():
    solver = caffe.get_solver(solver_file())
    solver.add_callback(None, lambda: 1 / 0)
    before = weights(solver)
    with pytest.raises(ZeroDivisionError):
        solver.step(5)
    assert solver.iter == 0 and (weights(solver) == before).all()


def test_other_nets_share_the_weights_that_are_trained():
    solver, other = caffe.get_solver(solver_file(settings="test_iter: 1 test_interval: 9")), net_of()
    solver.share_weights(other)
    solver.step(2)
    assert solver.test_nets[0].params["y"][1].data == other.params["y"][1].data == solver.net.params["y"][1].data != 0


def test_ranks_divide_the_samples(monkeypatch):
    source = DATA / "conformance/formats/lmdb_raw/db"
    data = f'layer {{ name: "d" type: "Data" top: "d" top: "l" data_param {{ source: "{source}" backend: LMDB batch_size: 4 }} }}'
    whole = net_of(data).forward()["d"]
    monkeypatch.setattr(caffe._context, "_chosen", caffe._context.Shard())
    caffe.set_solver_count(2)
    caffe.set_solver_rank(1)
    solver = caffe.get_solver(solver_file(data + NET + LOSS, "test_iter: 1 test_interval: 1"))
    assert (solver.net.forward()["d"][:2] == whole[1::2]).all() and not solver.test_nets
