"""Two gloo ranks on loopback equal one process. One launch runs every scenario."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.torch_ref import two_ranks
from tests.torch_ref.problem import assert_same_path


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", two_ranks.__name__, str(rank), str(folder)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=900) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize("scenario", two_ranks.SCENARIOS)
@pytest.mark.slow
def test_two_ranks_equal_one_process(results, scenario):
    for result in (of_rank[scenario] for of_rank in results):
        if isinstance(result, str):
            pytest.fail(result, pytrace=False)
        start, end, expected = result
        assert_same_path(end, expected, start)
