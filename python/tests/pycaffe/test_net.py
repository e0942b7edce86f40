import gc
import weakref
from pathlib import Path
from xml.etree import ElementTree

import caffe
import numpy as np
import pytest

from .support import LOSS, NET, assert_close, by_hand, net_of, write

MEMORY = """layer { name: "in" type: "MemoryData" top: "data" top: "label"
                    memory_data_param { batch_size: 2 channels: 1 height: 1 width: 3 } }"""


def test_every_form_of_the_constructor_loads_weights():
    source, file = net_of(), Path(write(NET))
    source.save(Path("binary"))
    source.save_hdf5("hdf5")
    for net in [caffe.Net(file, "binary", caffe.TEST), caffe.Net(network_file=str(file), phase=caffe.TEST, weights=Path("hdf5"))]:
        assert (net.params["y"][0].data == source.params["y"][0].data).all()


def test_a_range_of_layers_runs_from_a_written_blob():
    net = net_of()
    net.blobs["hidden"].data[...] = [-1, 2, -3, 4]
    result = net.forward(["x"], start="relu", end="relu")
    assert list(result) == ["active", "x"] and (result["active"] == [0, 2, 0, 4]).all()


@pytest.mark.parametrize("samples", [1, 2, 5])
def test_all_samples_run_in_batches(samples):
    net, x = net_of("force_backward: true " + NET), np.random.randn(samples, 3)
    values, gradients = net.forward_backward_all(["hidden"], x=x, y=np.ones((samples, 1)))
    assert (net.forward_all(x=list(x))["y"] == values["y"]).all() and len(values["hidden"]) == samples
    net.blobs["x"].reshape(samples, 3)
    assert_close(values["y"], net.forward(x=x)["y"])
    assert_close(gradients["x"], net.backward(y=np.ones((samples, 1)))["x"])


def test_a_loss_is_given_for_each_batch():
    assert net_of(NET + LOSS).forward_all(x=np.ones((6, 3)))["loss"].shape == (3,)


def test_memory_data_keeps_its_arrays_and_sees_writes_to_them():
    net, data = net_of(MEMORY), np.zeros((4, 1, 1, 3), np.float32)
    net.set_input_arrays(data, [0, 1, 2, 3])
    data += 5
    del data
    assert [net.forward()["label"].ravel().tolist() for _ in range(3)] == [[0, 1], [2, 3], [0, 1]]
    assert (net.blobs["data"].data == 5).all()


def test_a_parameter_can_be_replaced_by_another_nets():
    net, other = net_of(), net_of()
    net.params["y"][0] = other.params["y"][0]
    other.params["y"][0].data[...] = 3
    assert_close(net.forward()["y"], np.full((2, 1), 4 * 0.5 * 3))


def test_callbacks_surround_each_layer_and_change_no_result():
    net, events = net_of(NET + LOSS, caffe.TRAIN), []
    for name in ("before_forward", "after_forward", "before_backward", "after_backward"):
        getattr(net, name)(lambda layer, name=name, net=net: events.append((name, net._layer_names[layer])))
    net.forward(x=np.ones((2, 3)))
    net.backward(start="y", end="relu")
    assert events[:3] == [("before_forward", "in"), ("after_forward", "in"), ("before_forward", "hidden")]
    assert events[12:] == [(when + "_backward", layer) for layer in ("y", "relu") for when in ("before", "after")]
    assert_close(net.blobs["y"].data, by_hand(net))
    net = weakref.ref(net)
    gc.collect()
    assert net() is None


def test_a_net_draws_itself_without_its_inserted_splits():
    net = net_of(NET + 'layer { name: "a<b" type: "TanH" bottom: "hidden" top: "other" }')
    texts = list(ElementTree.fromstring(net._repr_svg_().encode()).itertext())
    assert any(layer.type == "Split" for layer in net.layers)
    assert "a<b" in texts and "2×4" in " ".join(texts) and "split" not in " ".join(texts)


@pytest.mark.parametrize(
    ("mistake", "kind", "fact"),
    [
        (lambda net: caffe.Net("absent.prototxt", caffe.TEST), OSError, "absent.prototxt"),
        (lambda net: caffe.Net(write(NET), 2), caffe.ArgumentError, "phase is 2"),
        (lambda net: caffe.Net(write(NET), "weights"), TypeError, "needs a phase"),  # type: ignore[call-overload]
        (lambda net: net_of("layer { typo: 1 }"), RuntimeError, "typo"),
        (lambda net: net_of("layer { name: 'a' type: 'Relu' }"), caffe.DefinitionError, "did you mean 'ReLU'"),
        (lambda net: net.copy_from(write("no weights")), caffe.FileError, "prototxt"),
        (lambda net: net.save("absent/net"), caffe.FileError, "absent/net"),
        (lambda net: net.forward(end="absent"), ValueError, "no layer 'absent'"),
        (lambda net: net.forward(["absent"]), KeyError, "no blob 'absent'"),
        (lambda net: net.forward(start="y", end="hidden"), caffe.ArgumentError, "range"),
        (lambda net: net.forward(z=np.ones(1)), caffe.ArgumentError, r"inputs are \['x'\]"),
        (lambda net: net.forward(x=np.ones((1, 3))), caffe.ShapeError, r"\(1, 3\), but the blob has \(2, 3\)"),
        (lambda net: net.forward(x=np.ones((2, 4))), caffe.ShapeError, r"\(2, 4\)"),
        (lambda net: net.forward_all(x=[]), caffe.ShapeError, "samples"),
        (lambda net: net.blobs["x"].reshape(-1), ValueError, "-1"),
        (lambda net: net.blobs["x"].reshape(1 << 20, 1 << 20), caffe.ShapeError, "1048576"),
        (lambda net: net.blobs["x"].reshape(1.5), TypeError, "float"),
        (lambda net: (net.blobs["x"].reshape(2, 4), net.forward()), caffe.ShapeError, "layer 'hidden'"),
        (lambda net: net.params["y"].add_blob(1), caffe.StateError, "setup"),
        (lambda net: net.set_input_arrays([], []), caffe.StateError, "no MemoryData"),
        (lambda net: net_of(MEMORY).set_input_arrays(np.ones((2, 3)), [0, 1]), caffe.ShapeError, r"\[2, 1, 1, 3\]"),
        (lambda net: net.share_with(caffe.Net._of(net.blobs["x"]._handle)), TypeError, "another kind"),
        (lambda net: caffe.set_device(-1), caffe.ArgumentError, "negative"),
    ],
)
def test_a_mistake_names_its_cause_and_leaves_the_net_usable(mistake, kind, fact):
    net = net_of()
    with pytest.raises(kind, match=fact):
        mistake(net)
    net.blobs["x"].reshape(2, 3)
    assert_close(net.forward(x=np.ones((2, 3)))["y"], by_hand(net))
