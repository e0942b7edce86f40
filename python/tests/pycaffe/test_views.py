"""`data` and `diff` stay true, and looking at them costs later passes nothing."""

import gc

import caffe
import numpy as np
import pytest

from .support import LOSS, NET, assert_close, by_hand, net_of, solver_file


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_taking_writing_and_dropping_views_gives_the_right_result(seed):
    net, random = net_of(), np.random.default_rng(seed)
    blobs = [net.blobs["x"], *net.params["hidden"], *net.params["y"]]
    model = [blob.data.copy() for blob in blobs]
    views = {}
    for _ in range(80):
        action, index = random.integers(6), random.integers(len(blobs))
        if action == 0:
            views[index] = blobs[index].data
        elif action == 1:
            model[index] = random.normal(size=model[index].shape).astype(np.float32)
            (views[index] if index in views else blobs[index].data)[...] = model[index]
        elif action == 2:
            views.pop(index, None)
        elif action == 3:
            views["hidden"] = None if views.get("hidden") is not None else net.blobs["hidden"].data
        else:
            x, first, first_bias, second, second_bias = model
            hidden = x @ first.T + first_bias
            assert_close(net.forward()["y"], np.maximum(hidden, 0) @ second.T + second_bias, 1e-4)
            if views.get("hidden") is not None:
                assert_close(views["hidden"], hidden, 1e-4)


def test_a_write_counts_although_its_view_is_gone_before_the_pass():
    net = net_of()
    net.blobs["x"].data[...] = 1
    weights = net.params["y"][0].data
    for _ in range(3):
        net.forward()
    weights[...] = 2
    del weights
    result = net.forward()["y"].copy()
    assert_close(result, by_hand(net))


def test_views_follow_a_solver_and_outlive_it():
    solver = caffe.get_solver(solver_file())
    solver.net.blobs["x"].data[...] = 1
    bias, step = solver.net.params["y"][1].data, solver.net.params["y"][1].diff
    for _ in range(3):
        before = bias.copy()
        solver.step(1)
        assert step[0] != 0 and bias == before - step
    last = bias.copy()
    del solver
    gc.collect()
    assert bias == last and bias.flags.writeable


def test_a_view_keeps_its_old_memory_when_the_blob_grows():
    blob = net_of().blobs["x"]
    old = blob.data
    old[...] = 7
    blob.reshape(1, 2)
    assert np.shares_memory(blob.data, old)
    blob.reshape(1000, 1000)
    assert (old == 7).all() and not blob.data.any()


def test_scalars_and_empty_blobs_have_views():
    blob = net_of().blobs["x"]
    blob.reshape()
    blob.data[()] = 3
    blob.data += 1
    assert (blob.data.shape, float(blob.data), blob.count, blob.num) == ((), 4, 1, 1)
    blob.reshape(np.int64(0), 5)
    assert blob.diff.shape == (0, 5)


@pytest.mark.parametrize("passes_before", [0, 3])
def test_a_look_at_every_blob_leaves_the_plan_alone(passes_before, debug_log):
    net = net_of()
    for _ in range(passes_before):
        net.forward()
    assert all(blob.data.shape == blob.diff.shape for blob in [*net.blobs.values(), *net.params["y"]])
    debug_log()
    for _ in range(3):
        net.forward()
    assert debug_log().count("Plan for") == (0 if passes_before else 1)
    assert net.blobs["hidden"].data.any() and "Replaying" in debug_log()


def test_a_blob_that_is_read_again_and_again_is_stored(debug_log):
    net = net_of()
    for _ in range(5):
        net.forward()
        assert net.blobs["hidden"].data.any()
    assert debug_log().count("Replaying") == 2


def test_holding_the_loss_does_not_part_backward_from_forward(debug_log):
    net = net_of(NET + LOSS, caffe.TRAIN)
    for _ in range(3):
        net.clear_param_diffs()
        outputs = net.forward()
        net.backward()
    log = debug_log()
    assert outputs["loss"] > 0 and log.count("Plan for") == 1 and "Replaying" not in log


def test_an_output_that_backward_reads_may_be_changed_before_it():
    net = net_of("force_backward: true input: 'x' input_dim: [1, 1, 1, 1] layer { type: 'Sigmoid' name: 's' bottom: 'x' top: 'y' }")
    for _ in range(3):
        net.forward()["y"][...] = 0.25
        assert net.backward(y=np.ones((1, 1, 1, 1)))["x"].item() == 0.25 * 0.75
