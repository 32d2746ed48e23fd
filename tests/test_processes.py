"""Two processes on loopback, held to one process and to each other."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import two_processes
from two_processes import EXACT, X, Y

import pyro_genuq as gq

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def launch(folder, device):
    """What each rank found, under the variables that torchrun sets."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(gq.__file__).parents[1]), *sys.path]),
    }
    command = [sys.executable, two_processes.__file__, device]
    ranks = [
        subprocess.Popen(command, cwd=folder, env=shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [process.wait(600) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    return [torch.load(folder / f"found{rank}.pt", "cpu") for rank in "01"]


def identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def check(folder, device):
    first, second = launch(folder, device)

    # Rank 1 starts from other weights and another seed, and some of its shares are empty.
    for name in EXACT:
        identical(first[name], second[name])
        alone = two_processes.exact(name)
        torch.testing.assert_close(
            first[name], alone, atol=1e-7, rtol=1e-7, msg=(name + ": {}").format
        )

    identical(first["methods"], second["methods"])
    draws = first["noise"] + second["noise"]
    assert len(set(draws)) == len(draws) >= 8
    assert len(set(first["shuffled"] + second["shuffled"])) == 40

    for whole, broken, steps in (first["resumed"], second["resumed"]):
        torch.testing.assert_close(
            broken, first["resumed"][0], atol=0 if device == "cpu" else 1e-6, rtol=0
        )
        identical(whole, first["resumed"][0])
        assert steps == 5 * 2 + 2  # only the broken epoch was taken again

    causes = ["different data"] * 3 + ["or splits", "settings", "methods or networks", "infinite"]
    for found in (first, second):
        for cause, message in zip(causes, found["refusals"], strict=True):
            assert cause in message
    assert "distributed=False" in first["refusals"][0] and "Process 1" in first["refusals"][-1]

    torch.manual_seed(1)
    own = two_processes.fitted(two_processes.plain(), X + 1, Y)
    torch.testing.assert_close(second["own"], own, atol=1e-3, rtol=1e-3)

    assert first["commands"][0][0] == 0 and "Saved model0" in first["commands"][0][1]
    assert second["commands"][0] == (0, "")
    assert all(
        f["commands"][1][0] == 1 and "exists" in f["commands"][1][1] for f in (first, second)
    )
    written = {path.name for path in folder.iterdir() if path.suffix not in (".pt", ".npz")}
    assert written == {"model0", "whole0", "broken0"}
    assert gq.load(folder / "model0").sample(X, 2).isfinite().all()


# One test, since pytest-xdist would repeat a shared launch in each of its workers.
def test_two_processes_train_as_one(tmp_path):
    check(tmp_path, "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_two_processes_train_as_one_on_a_gpu(tmp_path):
    check(tmp_path, "cuda")
