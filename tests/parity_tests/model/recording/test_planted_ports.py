"""With no PyTorch, a recording gives what `locate/test_planted_ports.py` asks of the live check."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

from ..ports import recurrent
from ..ports.planted import FAULTS, RIGHT
from .recorded import record

pytestmark = pytest.mark.slow


def test_every_port_gets_the_live_verdict_module_and_cause(tmp_path):
    names = {port: name for name, port in RIGHT.items()}
    cases = [(port, []) for port in names] + [(x.port, [x.fault]) for x in FAULTS]
    files, ports = {}, []
    for port, faults in cases:
        key = port, faults == ["kink"]  # That fault needs a pruned filter in PyTorch's model.
        if key not in files:
            arguments = port(*faults)
            model = str(arguments["torch_model"]), key[1]
            if model not in files:
                files[model] = record(tmp_path / f"{len(files)}.safetensors", arguments)
                assert files[model].stat().st_size < 2e6
            files[key] = files[model]
        ports.append((files[key].name, names[port], faults))
    lstm = {name: p.shape for name, p in recurrent.Net(nn.LSTM).named_parameters()}
    (tmp_path / "jobs.json").write_text(json.dumps({"ports": ports, "lstm": lstm}))
    command = [sys.executable, "-m", f"{__package__}.without_torch", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[4], timeout=1500)

    reports = json.loads((tmp_path / "reports.json").read_text())
    for name, report in zip(RIGHT, reports, strict=False):
        assert report["ok"], (name, report["findings"])
    for planted, report in zip(FAULTS, reports[len(RIGHT) :], strict=True):
        (found,) = report["findings"]
        assert (found["stage"], found["module"]) == (planted.stage, planted.module), planted
        assert planted.cause in found["cause"] if planted.cause else not found["cause"], planted
        assert all(".py:" in found[side] for side in ("torch_source", "jax_source")), planted
        assert 1e-7 < found["size"] <= 2, planted
