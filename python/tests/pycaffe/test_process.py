"""The GIL, signals, forks, and a GPU as far as tests/stand-ins can play one. Each test has a process of its own."""

import json
import os
import shutil
import subprocess

import pytest

from .support import CHECKOUT, run, run_script

# Forks, and fails unless `child` returns.
IN_CHILD = """
import os, sys, traceback
def in_child(child):
    if (pid := os.fork()) == 0:
        try:
            child()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""


def run_forking(text, **variables):
    return run_script(f"        exec({IN_CHILD!r})" + text, **variables)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    subprocess.run([CHECKOUT / "tests/stand-ins/build.sh", folder], check=True)
    return {
        "LD_LIBRARY_PATH": str(folder / "driver"),
        "FERROCAFFE_CUDA_PATH": f"{folder}/cuda13:{folder}/nccl",
        "FERROCAFFE_CACHE_DIR": str(folder / "cache"),
        "FERROCAFFE_CPU_FALLBACK": "0",
    }


def test_another_thread_runs_during_solve_and_ctrl_c_ends_it_with_a_snapshot():
    run_script("""
        import signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        solver = caffe.get_solver(solver_file(settings="max_iter: 2000000000"))
        def interrupt():
            while solver.iter == 0:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            solver.solve()
        stopped_at = solver.iter
        solver.step(1)
        solver.restore(f"run_iter_{stopped_at}.solverstate")
        assert solver.iter == stopped_at
    """)


def test_old_and_new_cpu_nets_work_on_all_threads_after_a_fork():
    run_forking("""
        wide = NET.replace("num_output: 4", "num_output: 512").replace("dim: 2 dim: 3", "dim: 256 dim: 256")
        net, x = net_of(wide), np.random.randn(256, 256)
        expected = net.forward(x=x)["y"].copy()
        def child():
            assert (net.forward(x=x)["y"] == expected).all()
            assert len(os.listdir("/proc/self/task")) == 3
            new = net_of(wide)
            new.share_with(net)
            assert (new.forward(x=x)["y"] == expected).all()
        in_child(lambda: (child(), in_child(child)))
        assert (net.forward(x=x)["y"] == expected).all()
    """, FERROCAFFE_THREADS="3", OPENBLAS_NUM_THREADS="1")  # fmt: skip


def test_what_needs_the_parents_threads_is_an_error_after_a_fork():
    run_forking("""
        import threading
        source = f'source: "{DATA}/conformance/formats/lmdb_raw/db" backend: LMDB batch_size: 2'
        definition = f'layer {{ name: "d" type: "Data" top: "d" data_param {{ {source} }} }}'
        nets = {"reading": net_of(definition), "busy": net_of(INPUT + python_layer("Scripted", "x", "y"))}
        first = nets["reading"].forward()["d"].copy()
        inside, forked = threading.Event(), threading.Event()
        nets["busy"].layers[1].actions["forward"] = lambda: (inside.set(), forked.wait())
        threading.Thread(target=nets["busy"].forward, daemon=True).start()
        inside.wait()
        def child():
            for name in list(nets):
                with pytest.raises(caffe.StateError, match="forked.*build"):
                    nets.pop(name).forward()
            assert (net_of(definition).forward()["d"] == first).all()
        in_child(child)
        forked.set()
        nets["busy"].forward()
    """)


def test_a_gpu_is_an_error_after_a_fork_that_follows_its_start(stand_ins):
    run_forking("""
        in_child(lambda: (caffe.set_mode_gpu(), net_of().forward()))
        caffe.set_mode_gpu()
        net = net_of()
        net.forward()
        def child():
            for use in [net.forward, net_of().forward, caffe.set_mode_gpu, lambda: caffe.set_device(0), lambda: net.blobs["y"].data]:
                with pytest.raises(caffe.DeviceError, match="forked.*spawn"):
                    use()
            caffe.set_mode_cpu()
            new = net_of()
            assert_close(new.forward()["y"], by_hand(new))
        in_child(child)
        net.forward()
    """, **stand_ins)  # fmt: skip


def test_a_view_is_fetched_from_a_gpu_after_each_pass(stand_ins):
    """The stand-in computes nothing, so its results are the zeros of new memory."""
    run_script("""
        net = net_of()
        views = net.forward(["hidden"])
        assert all(view.any() for view in views.values())
        caffe.set_mode_gpu()
        for _ in range(4):
            net.forward()
            assert not any(view.any() for view in views.values())
            for view in views.values():
                view[...] = 1
        caffe.set_mode_cpu()
        net.forward()
        assert_close(views["y"], by_hand(net))
    """, **stand_ins)  # fmt: skip


def test_nvidias_wheels_are_found_on_the_path(stand_ins, tmp_path):
    shutil.copytree(stand_ins["FERROCAFFE_CUDA_PATH"].split(":")[0], "site/nvidia/cu13/lib")
    variables = {**stand_ins, "FERROCAFFE_CUDA_PATH": "", "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{tmp_path}/site"}
    assert "site/nvidia/cu13/lib/libcudnn" in run_script("caffe.set_device(0); print(open('/proc/self/maps').read())", **variables)


def test_without_a_gpu_asking_for_one_is_an_error():
    run_script("""
        for use in [caffe.set_mode_gpu, lambda: caffe.set_device(0), caffe.NCCL.new_uid]:
            with pytest.raises(caffe.DeviceError, match="no usable GPU"):
                use()
        assert not caffe.has_nccl() and net_of().forward()
    """, CUDA_VISIBLE_DEVICES="", FERROCAFFE_CPU_FALLBACK="0")  # fmt: skip


def test_the_command_starts_the_doctors_probe_and_needs_no_numpy():
    log = run("-X", "importtime", "-m", "ferrocaffe", "-version")
    assert "ferrocaffe 0." in log and "numpy" not in log
    assert "Probe" not in json.dumps(json.loads(run("-m", "ferrocaffe", "doctor", "--json", CUDA_VISIBLE_DEVICES="")))
