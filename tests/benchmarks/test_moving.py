"""The benchmark of moves runs."""

import re

import pytest

from benchmarks import moving


@pytest.mark.slow
def test_it_times_each_call_for_each_kind_of_run(capsys):
    moving.main(few=10, many=20)
    assert len(re.findall(r"\d\.\d and \d+\.\d", capsys.readouterr().out)) == 4 * len(moving.KINDS)
