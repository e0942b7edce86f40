"""Writes this folder's files with h5py: links of every kind, in each of HDF5's ways to store a group."""

from typing import List

import h5py
import numpy as np


def floats(values: List[float]) -> np.ndarray:
    return np.array(values, dtype=np.float32)


def add_links(group: h5py.Group, own_file: str) -> None:
    group["store/values"] = floats([1, 2])
    group["store/relative"] = h5py.SoftLink("./values")
    group["soft"] = h5py.SoftLink("/store/values")
    group["chain"] = h5py.SoftLink("store/relative")
    group["folder"] = h5py.SoftLink("/store")
    group["dangling"] = h5py.SoftLink("/absent")
    group["cycle"] = h5py.SoftLink("/cycle")
    if own_file:
        group["external"] = h5py.ExternalLink("symbol_table.h5", "/chain")
        group["moved"] = h5py.ExternalLink("/no/longer/here/symbol_table.h5", "/soft")
        group["no_file"] = h5py.ExternalLink("absent.h5", "/values")
        group["no_object"] = h5py.ExternalLink("symbol_table.h5", "/absent")
        group["external_cycle"] = h5py.ExternalLink(own_file, "/external_cycle")


with h5py.File("symbol_table.h5", "w") as file:
    add_links(file, "")
with h5py.File("user_block.h5", "w", userblock_size=512) as file:
    add_links(file, "user_block.h5")
with h5py.File("dense.h5", "w", libver="latest", track_order=True) as file:
    add_links(file, "dense.h5")
    for index in range(100):
        file[f"copy{index}"] = h5py.SoftLink("/soft")

with h5py.File("linked.caffemodel.h5", "w") as file:
    file["store/0"] = floats([3])
    file["data/soft"] = h5py.SoftLink("/store")
    file["data/blobs/0"] = h5py.SoftLink("/store/0")
    file["data/blobs/1"] = h5py.ExternalLink("symbol_table.h5", "/soft")
with h5py.File("cycle.caffemodel.h5", "w") as file:
    file["data/layer/back"] = h5py.SoftLink("/data")
with h5py.File("raw_names.caffemodel.h5", "w") as file:
    for name, value in [(b"caf\xe8", 1), (b"caf\xe9", 2)]:
        file.require_group("data").create_group(name)["0"] = floats([value])
