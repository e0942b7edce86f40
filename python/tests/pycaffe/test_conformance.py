"""The cases whose values BVLC Caffe computed. tests/data/conformance/README.md describes them."""

import json
import shutil
from pathlib import Path

import caffe
import numpy as np
import pytest
from caffe.proto import caffe_pb2
from google.protobuf import text_format

from .support import DATA, assert_close, net_of, peer_folder, write

ROOT = DATA / "conformance"
WITH_VALUES = sorted(path.parent for path in ROOT.rglob("tensors.safetensors"))
WITH_STRUCTURE = sorted(path.parent for path in ROOT.rglob("structure.json"))


def case_name(folder):
    return str(folder.relative_to(ROOT))


class Case:
    def __init__(self):
        stored = Path("tensors.safetensors").read_bytes()
        start = 8 + int.from_bytes(stored[:8], "little")
        header = json.loads(stored[8:start])
        self.settings = header.pop("__metadata__")
        self.tensors = {
            key: np.frombuffer(stored[start:][slice(*entry["data_offsets"])], "<f4").reshape(entry["shape"])
            for key, entry in header.items()
        }
        self.iterations = int(self.settings.get("iterations", 0))
        self.recorded = {}

    def with_role(self, role):
        return {key.partition("/")[2]: values for key, values in self.tensors.items() if key.partition("/")[0] == role}

    def build(self):
        stages = [stage for stage in self.settings.get("stages", "").split(",") if stage]
        phase, level = getattr(caffe, self.settings["phase"]), int(self.settings.get("level", 0))
        return caffe.Net("net.prototxt", phase, level, stages, self.settings.get("weights"))

    def set_inputs(self, net):
        for name, values in self.with_role("input").items():
            net.blobs[name].reshape(*values.shape)
            net.blobs[name].data[...] = values

    def run_net(self):
        net = self.build()
        for _ in range(self.iterations):
            self.set_inputs(net)
            net.forward()
            losses = [weight * blob.data.sum() for blob, weight in zip(net._blobs, net._blob_loss_weights) if weight]
            self.recorded["loss"] = np.float32(sum(losses))
            if self.settings.get("backward") == "true":
                for name, values in self.with_role("top_diff").items():
                    net.blobs[name].diff[...] = values
                net.backward()
        return net

    def run_solver(self):
        solver = caffe.get_solver("solver.prototxt")
        if "weights" in self.settings:
            solver.net.copy_from(self.settings["weights"])
        if "restore" in self.settings:
            solver.restore(self.settings["restore"])
        self.set_inputs(solver.net)
        self.recorded["loss"] = [solver._run(1) for _ in range(self.iterations)]
        passes = int(self.settings.get("test_iterations", 0))
        for _ in range(passes):
            for name, values in solver.test_nets[0].forward().items():
                self.recorded[f"test_output/{name}"] = self.recorded.get(f"test_output/{name}", 0) + values / passes
        return solver.net

    def run_data(self):
        net = self.build()
        if memory := self.with_role("memory"):
            net.set_input_arrays(memory["data"], memory["label"])
        for batch in range(self.iterations):
            net.forward()
            self.recorded.update({f"batch/{batch}/{name}": blob.data.copy() for name, blob in net.blobs.items()})
        return net

    def actual(self, net, key):
        role, _, name = key.partition("/")
        if role in ("output", "input_diff"):
            return net.blobs[name].data if role == "output" else net.blobs[name].diff
        if role in ("param_after", "param_diff"):
            layer, _, index = name.rpartition("/")
            return getattr(net.params[layer][int(index)], "data" if role == "param_after" else "diff")
        if role == "blob_file":
            return caffe.io.blobproto_to_array(caffe_pb2.BlobProto.FromString(Path(self.settings["blob_file"]).read_bytes()))
        if role == "written":
            source = f'source: "{write(self.settings["writes"])}" batch_size: {len(self.tensors[key])}'
            return net_of(f'layer {{ name: "in" type: "HDF5Data" top: "{name}" hdf5_data_param {{ {source} }} }}').forward()[name]
        return self.recorded[key]


def test_the_corpus_is_complete():
    assert len({*WITH_VALUES, *WITH_STRUCTURE}) == 328


@pytest.mark.parametrize("folder", WITH_VALUES, ids=case_name)
def test_values(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    case = Case()
    net = getattr(case, "run_" + case.settings["kind"])()
    expected = {key: values for key, values in case.tensors.items() if key.partition("/")[0] not in ("input", "top_diff", "memory")}
    assert expected
    for key, values in expected.items():
        assert_close(case.actual(net, key), values, float(case.settings["tolerance"]), key)


def with_feeds_as_inputs(path, feeds):
    if not feeds:
        return path
    definition = text_format.Parse(path.read_text(), caffe_pb2.NetParameter())
    for layer in (layer for layer in definition.layer if layer.name in feeds):
        layer.type = "Input"
        for shape in feeds[layer.name]:
            layer.input_param.shape.add(dim=shape)
    return write(definition)


@pytest.mark.parametrize("folder", WITH_STRUCTURE, ids=case_name)
def test_structure(folder):
    case = json.loads((folder / "structure.json").read_text())
    path = folder / case["net"] if "net" in case else peer_folder("FERROCAFFE_SHARED", "../shared") / "models" / case["model"]
    for state in case["states"]:
        feeds = state.get("feeds", {})
        net = caffe.Net(with_feeds_as_inputs(path, feeds), getattr(caffe, state["phase"]), state["level"], state["stages"])
        layers = [
            {
                "name": name,
                "type": layer.type,
                "bottoms": net.bottom_names[name],
                "tops": net.top_names[name],
                "params": [list(blob.shape) for blob in layer.blobs],
            }
            for name, layer in zip(net._layer_names, net.layers)
        ]
        assert layers == [{**layer, "type": "Input"} if layer["name"] in feeds else layer for layer in state["layers"]]
        assert [{"name": name, "shape": list(blob.shape)} for name, blob in zip(net._blob_names, net._blobs)] == state["blobs"]
        assert net.outputs == state["outputs"]
        assert {name: weight for name, weight in net.blob_loss_weights.items() if weight} == pytest.approx(state["loss_weights"])
