import gc
import threading
import traceback
import weakref

import caffe
import numpy as np
import pytest

from .layers import Mishap
from .support import INPUT, LAYERS, LOSS, NET, PATIENCE_SECONDS, assert_close, by_hand, net_of, python_layer, run, solver_file

SCALE = 'layer { name: "Gain" type: "Scale" bottom: "y" top: "z" scale_param { num_axes: 0 filler { value: 1.5 } } }'
TARGET = 'layer { name: "t" type: "DummyData" top: "t" dummy_data_param { shape { dim: 2 dim: 1 } data_filler { value: 1 } } }'


def test_python_layers_train_as_the_built_in_ones_do():
    built_in = SCALE + 'layer { name: "loss" type: "EuclideanLoss" bottom: "z" bottom: "t" top: "loss" loss_weight: 2 }'
    in_python = python_layer("Gain", "y", "z", "1.5") + python_layer("HalfSquares", "z t", "loss", more="loss_weight: 2")
    nets = []
    for ending in (built_in, in_python):
        solver = caffe.get_solver(solver_file(NET + TARGET + ending, "random_seed: 1 momentum: 0.9"))
        solver.net.blobs["x"].data[...] = [[0.1, 0.2, 0.3], [-0.3, 0, 0.2]]
        solver.step(5)
        nets.append(solver.net)
    for name in ("hidden", "y", "Gain"):
        assert_close(nets[1].params[name][0].data.ravel(), nets[0].params[name][0].data.ravel())
    assert nets[1].params["Gain"][0].data != 1.5 and nets[1].layers[-1].propagate_down == [True, False]


def test_parameters_are_saved_and_loaded():
    first, second = (net_of(INPUT + python_layer("Gain", "x", "y", factor)) for factor in ("2", "3"))
    first.save("weights")
    second.copy_from("weights")
    assert (second.forward(x=np.ones((2, 3)))["y"] == 2).all()


def test_a_source_is_called_as_in_caffe_and_may_reshape_in_forward():
    net = net_of(python_layer("Growing", "", "x place") + LAYERS, caffe.TRAIN)
    for rows in (2, 3):
        outputs = net.forward()
        assert len(outputs["y"]) == rows and outputs["place"].tolist() == [0, 1]
        assert_close(outputs["y"], by_hand(net))
    layer = net.layers[0]
    assert layer.calls == ["setup", "reshape", "reshape", "forward", "reshape", "forward"]
    assert (layer.type, layer.phase, str(layer.phase), layer.param_str_) == ("Python", caffe.TRAIN, "TRAIN", "")


def test_a_layer_works_in_place():
    net = net_of(NET + python_layer("Negate", "y", "y"))
    assert_close(net.forward()["y"], -by_hand(net))


@pytest.mark.parametrize("method", ["setup", "reshape", "forward", "backward"])
def test_an_exception_comes_out_with_its_traceback(method):
    with pytest.raises(Mishap) as raised:
        caffe.get_solver(solver_file(NET + python_layer("Scripted", "y", "z", method) + LOSS.replace('"y"', '"z"'))).step(1)
    assert raised.value.args == (f"in {method}",)
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][-2:] == [method, "act"]


def test_a_layer_that_runs_its_own_net_gets_an_error_and_the_net_goes_on():
    net = net_of(INPUT + python_layer("Scripted", "x", "y"))
    net.layers[1].actions["forward"] = net.forward
    with pytest.raises(caffe.StateError, match="within its own pass"):
        net.forward()
    net.layers[1].actions.clear()
    assert (net.forward(x=np.ones((2, 3)))["y"] == 1).all()


def test_a_layer_that_refers_to_its_net_is_freed():
    net = net_of(INPUT + python_layer("Scripted", "x", "y"))
    net.layers[1].net = net
    layer = weakref.ref(net.layers[1])
    del net
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize(
    ("layer", "kind", "fact"),
    [
        (python_layer("Gain", "x", "y").replace("pycaffe.layers", "absent"), ModuleNotFoundError, "absent"),
        (python_layer("Absent", "x", "y"), AttributeError, "Absent"),
        (python_layer("not_a_layer", "x", "y"), caffe.DefinitionError, "does not extend caffe.Layer"),
        (python_layer("", "x", "y"), caffe.DefinitionError, "needs a module and a layer"),
    ],
)
def test_a_class_that_cannot_be_found_is_named(layer, kind, fact):
    with pytest.raises(kind, match=fact):
        net_of(INPUT + layer)


def test_a_built_in_layer_stands_in_only_for_an_absent_module(tmp_path, monkeypatch):
    definition = """
        layer { name: "in" type: "Input" top: "scores" top: "offsets" top: "info"
                input_param { shape { dim: [1, 18, 4, 4] } shape { dim: [1, 36, 4, 4] } shape { dim: [1, 3] } } }
        layer { name: "rois" type: "Python" bottom: "scores" bottom: "offsets" bottom: "info" top: "rois"
                python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "'feat_stride': 16" } }"""
    net = net_of(definition)
    net.blobs["info"].data[...] = [64, 64, 1]
    assert net.forward()["rois"].shape[1:] == (5,) and net.blobs["rois"].data.max() == 63
    (tmp_path / "rpn").mkdir()
    (tmp_path / "rpn/proposal_layer.py").write_text("import an_absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="an_absent_dependency"):
        net_of(definition)


def test_a_missing_backward_method_is_no_silent_zero():
    with pytest.raises(NotImplementedError, match="Negate has no backward"):
        caffe.get_solver(solver_file(NET + python_layer("Negate", "y", "y") + LOSS)).step(1)


def test_threads_take_turns_on_one_net_while_its_layer_needs_the_gil():
    net, passes = net_of(INPUT + python_layer("Scripted", "x", "y")), []
    net.layers[1].actions["forward"] = lambda: passes.append(threading.Event().wait(1e-4))
    threads = [threading.Thread(target=lambda: [net.forward() for _ in range(50)], daemon=True) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE_SECONDS)
    assert len(passes) == 200


def test_the_command_trains_python_layers_and_shows_their_exceptions():
    def definition(kind, argument):
        return NET + python_layer(kind, "y", "z", argument) + LOSS.replace('"y"', '"z"')

    log = run("-m", "ferrocaffe", "train", "-solver", solver_file(definition("Gain", "1"), "max_iter: 5 display: 5"))
    assert "Iteration 5, loss" in log
    trained = net_of(definition("Gain", "1"))
    trained.copy_from("run_iter_5.caffemodel")
    assert trained.params["Gain"][0].data != 1

    failing = solver_file(definition("Scripted", "forward"), "max_iter: 5")
    log = run("-m", "ferrocaffe", "train", "-minloglevel", "2", "-solver", failing, status=1)
    assert "layer 'Scripted' (Python): Mishap: in forward" in log and "layers.py" in log and "Starting" not in log
