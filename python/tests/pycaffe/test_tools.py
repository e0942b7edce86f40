"""`io`, `proto`, NetSpec, `coord_map`, `draw`, Classifier and Detector."""

import copy
import io
import pickle
import shutil
from pathlib import Path

import caffe
import numpy as np
import pytest
from caffe import coord_map, draw
from caffe import layers as L
from caffe.proto import caffe_pb2
from google.protobuf import text_format

from . import both_caffes
from .support import CHECKOUT, NET, assert_close, net_of, peer_folder, run, write


def picture(pixels):
    """A PPM file of RGB bytes."""
    return b"P6 %d %d 255\n" % pixels.shape[1::-1] + pixels.astype(np.uint8).tobytes()


def test_all_of_it_agrees_with_real_caffe():
    python = peer_folder("FERROCAFFE_REAL_CAFFE") / "bin/python"
    Path("photo.ppm").write_bytes(picture(np.random.randint(256, size=(23, 31, 3))))
    run("-I", shutil.copy(both_caffes.__file__, "."), "real.npz", "photo.ppm", python=python, GLOG_minloglevel="2")
    both_caffes.main("ours.npz", "photo.ppm")
    with np.load("real.npz") as real, np.load("ours.npz") as ours:
        assert real.files == ours.files
        for key in real.files:
            assert_close(ours[key], real[key], 0 if real[key].dtype == np.uint8 else 1e-5, key)


def test_arrays_survive_their_messages():
    floats, pixels = np.random.rand(2, 3, 4).astype(np.float32), np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    for array in (floats, pixels, pixels.transpose()):
        assert np.array_equal(caffe.io.datum_to_array(caffe.io.array_to_datum(array, np.int64(3))), array)
    assert np.array_equal(caffe.io.blobproto_to_array(caffe.io.array_to_blobproto(floats, -floats), return_diff=True), -floats)
    arrays = caffe.io.blobprotovector_str_to_arraylist(caffe.io.arraylist_to_blobprotovector_str([floats, np.float32(2)]))
    assert np.array_equal(arrays[0], floats) and arrays[1] == 2
    encoded = caffe_pb2.Datum(data=picture(np.array([[[1, 2, 3]]])), encoded=True)
    assert caffe.io.datum_to_array(encoded).ravel().tolist() == [3, 2, 1]


def test_an_image_loads_from_a_stream_and_a_damaged_one_is_an_error():
    file = picture(np.array([[[255, 0, 51]]]))
    assert_close(caffe.io.load_image(io.BytesIO(file)), [[[1, 0, 0.2]]])
    Path("cut.ppm").write_bytes(file[:-1])
    with pytest.raises(caffe.FileError, match="cut.ppm"):
        caffe.io.load_image("cut.ppm")


def test_preprocessing_leaves_the_callers_image_alone():
    transformer, image = caffe.io.Transformer({"data": (1, 1, 2, 2)}), np.ones((2, 2, 1), np.float32)
    transformer.set_raw_scale("data", 255)
    assert (transformer.preprocess("data", image) == 255).all() and (image == 1).all()


def test_the_messages_have_the_forks_fields_and_read_our_files():
    layer = text_format.Parse("prior_box_param { min_size: 30 }", caffe_pb2.LayerParameter())
    assert pickle.loads(pickle.dumps(layer)).prior_box_param.min_size == [30] and layer.convolution_param.bias_term
    assert caffe_pb2.LabelMap().item.add(name="cat").name == "cat" and caffe_pb2.TEST == caffe.TEST
    assert L.Normalize(eps=1).to_proto().layer[0].norm_param.eps == 1
    net = net_of()
    net.save("weights")
    stored = caffe_pb2.NetParameter.FromString(Path("weights").read_bytes()).layer[1].blobs[0]
    assert np.array_equal(caffe.io.blobproto_to_array(stored), net.params["hidden"][0].data)


def test_a_spec_may_be_deep_and_names_the_layer_of_a_mistake():
    spec = caffe.NetSpec()
    spec.data = top = L.Input(shape={"dim": np.array([1, 2])})
    for _ in range(3000):
        top = L.Eltwise(top, top)
    assert len(top.to_proto().layer) == 3001 and coord_map.coord_map_from_to(top, spec.data) == (None, 1, 0)
    spec = copy.deepcopy(spec)
    spec.conv = L.Convolution(spec.data, kernal_size=3)
    with pytest.raises(AttributeError, match="layer 'conv'.*kernal_size"):
        spec.to_proto()


def test_a_crop_aligns_sides_that_differ():
    data = L.Input(shape={"dim": [1, 1, 6, 6]})
    filler = {"weight_filler": {"value": 1}, "num_output": 1}
    net = net_of(coord_map.crop(L.Convolution(data, kernel_size=1, pad_h=1, pad_w=3, **filler), data).to_proto())
    image = np.random.rand(1, 1, 6, 6)
    assert_close(net.forward(Input1=image)["Crop1"], image)


def test_context_beyond_the_image_is_the_mean():
    definition = write(NET.replace("dim: 2 dim: 3", "dim: [1, 3, 8, 8]"))
    caffe.Net(definition, caffe.TEST).save("weights")
    detector = caffe.Detector(definition, "weights", mean=[10, 20, 30], raw_scale=100, channel_swap=(2, 1, 0), context_pad=2)
    crop = detector.crop(np.ones((100, 100, 3), np.float32), np.array([0, 0, 39, 39]))
    assert (crop[2:, 2:] == 1).all()
    assert_close(crop[:2], np.broadcast_to([0.3, 0.2, 0.1], (2, 8, 3)))
    assert detector.detect_windows([]) == []


def lenet():
    return text_format.Parse((CHECKOUT / "examples/models/lenet.prototxt").read_text(), caffe_pb2.NetParameter())


def test_a_drawing_has_the_layers_of_its_phase(monkeypatch):
    source = draw.draw_net(lenet(), "TB", "raw", caffe.TRAIN, display_lrm=True).decode()
    assert "training_batch" in source and "accuracy" not in source
    assert r'"conv1\nConvolution\nkernel 5\nlr_mult 1, 2"' in source and "MAX Pooling" in source
    monkeypatch.setenv("PATH", "")
    with pytest.raises(FileNotFoundError, match="Graphviz"):
        draw.draw_net(lenet(), "LR")


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_takes_any_name():
    net = lenet()
    net.layer[2].name = 'a "b" \\'
    draw.draw_net_to_file(net, "net.svg")
    assert "a &quot;b&quot; \\<" in Path("net.svg").read_text()
