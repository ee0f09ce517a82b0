"""Every `state_dict` that a release saved goes on loading."""

import pytest
import torch

from tests.checkpoints.torch_states import CASES, build, path, run
from tests.torch_ref.problem import assert_same_path


@pytest.mark.parametrize("name", CASES)
def test_format_1_loads_and_continues(name):
    saved = torch.load(path(name), weights_only=True)
    parts = build(name, [torch.nn.Parameter(p.clone()) for p in saved["params"]])
    for key, part in parts.items():
        part.load_state_dict(saved[key])
    assert_same_path(run(parts, range(5, 10)), saved["five_steps_later"], saved["params"])
