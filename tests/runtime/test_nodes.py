"""Emulated nodes, and folders of which each has its own copy."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import harness
from tests.support.programs import marked_places


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identity():
    variables = [
        int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")
    ]
    assert subprocess.check_output(["uname", "-n"], text=True).strip() == socket.gethostname()
    return socket.gethostname(), torch.cuda.device_count(), torch.cuda.current_device(), *variables


def test_each_node_has_its_name_its_gpus_and_its_local_ranks():
    assert harness.run(identity, world_size=4, nodes=2, backend="emulated") == [
        (f"node-{node}", 2, local, local, 2, node, node) for node in (0, 1) for local in (0, 1)
    ]


@pytest.mark.world_size(2, nodes=2)
def test_the_marker_takes_nodes():
    assert socket.gethostname() == f"node-{dist.get_rank()}"


def chooses_by_global_rank():
    torch.cuda.set_device(dist.get_rank())  # <-


def fills_a_cache(variable):
    if os.environ[variable] == "0":
        Path("scratch").mkdir(exist_ok=True)
        torch.save(os.environ["NODE_RANK"], "scratch/tokens.pt")
    dist.barrier()
    return torch.load("scratch/tokens.pt")  # <-


def test_a_gpu_chosen_by_global_rank_fails_on_the_second_node():
    with pytest.raises(RuntimeError, match="invalid device ordinal") as caught:
        harness.run(chooses_by_global_rank, nodes=2, backend="emulated")
    (note,) = caught.value.__notes__
    assert (
        "node-1 (rank 1)" in note
        and "LOCAL_RANK" in note
        and marked_places(chooses_by_global_rank)[0] in note
    )


def test_a_cache_that_only_rank_0_fills_is_missing_on_the_second_node():
    with pytest.raises(FileNotFoundError) as caught:
        harness.run(fills_a_cache, "RANK", nodes=2, node_local="scratch")
    (note,) = caught.value.__notes__
    assert "node-1 (rank 1)" in note and marked_places(fills_a_cache)[0] in note


def test_each_copy_starts_from_the_users_files_lasts_and_harms_nothing():
    Path("scratch").mkdir()
    Path("scratch/tokens.pt").write_text("precious")
    Path("scratch/notes").write_text("mine")
    local = {"world_size": 4, "nodes": 2, "node_local": "scratch"}
    assert harness.run(fills_a_cache, "LOCAL_RANK", **local) == ["0", "0", "1", "1"]

    def looks():
        return torch.load("scratch/tokens.pt"), subprocess.check_output(
            "cd scratch; cat notes; ls", shell=True
        )

    assert harness.run(looks, **local) == [(node, b"minenotes\ntokens.pt\n") for node in "0011"]
    assert harness.run(lambda: os.system("rm -r scratch"), nodes=2, node_local="scratch") == [0, 0]
    assert Path("scratch/tokens.pt").read_text() == "precious" and Path("scratch/notes").exists()


def test_ranks_must_divide_among_the_nodes():
    with pytest.raises(ValueError, match="3 ranks cannot be shared evenly among 2 nodes"):
        harness.run(identity, world_size=3, nodes=2)
