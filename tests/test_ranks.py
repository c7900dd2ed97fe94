"""Two local gloo ranks against one process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpytorch_affine as ga
from gpytorch_affine._support.parallel import Team

from .oracle import assert_close


def test_two_ranks_match_one_process_and_notice_trouble(tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    program = [*launch, "-m", "tests.ranks_program", tmp_path]
    done = subprocess.run(program, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for name, expected in ranks[0]["alone"].items():
        first, second = (saved["shared"][name] for saved in ranks)
        if name.endswith("panels"):
            assert first == second == expected / 2
            continue
        for mine, theirs, alone in zip(first, second, expected, strict=True):
            assert torch.equal(mine, theirs), name
            assert_close(mine, alone, 1e-6 if name in ("fit", "grown fit", "exact fit", "cg") else 1e-10)
    for case in ("different data", "different points"):
        assert all("different data or parameters" in saved[case] for saved in ranks)
    assert "lost contact" in torch.load(tmp_path / "after_death.pt")


def test_sharing_needs_a_process_group():
    with pytest.raises(ValueError, match="torchrun"):
        ga.share_work()


def test_a_group_without_a_backend_for_the_model_says_so():
    torch.distributed.init_process_group("cuda:gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="on the cpu, but the process group has only 'cuda:gloo'"):
            Team(None, 0, 2).check_same(torch.ones(3))
    finally:
        torch.distributed.destroy_process_group()
