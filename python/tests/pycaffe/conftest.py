import caffe
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def own_folder_and_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caffe.set_random_seed(1)
    np.random.seed(1)


@pytest.fixture
def debug_log(monkeypatch, capfd):
    """A function that returns the log since its last call. That has each new plan, and each replay."""
    monkeypatch.setenv("GLOG_v", "1")
    caffe.init_log(0)
    yield lambda: capfd.readouterr().err
    monkeypatch.delenv("GLOG_v")
    caffe.init_log(0)
