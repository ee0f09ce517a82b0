"""Check the planted ports against their recordings, in a process that cannot import PyTorch.

The ports' files define the PyTorch models too, so those get a mock while they are imported.
"""

import json
import sys
from pathlib import Path
from unittest import mock


def main(folder):
    torch = mock.MagicMock(nn=mock.MagicMock(Module=type("Module", (), {})))
    torch.nn.Module.parameters = lambda _: []
    torch.nn.Module.register_buffer = mock.Mock()
    sys.modules.update({"torch": torch, "torch.nn": torch.nn})
    from tests.parity_tests.model.ports import planted, recurrent

    sys.modules.update({"torch": None, "torch.nn": None})  # Now `import torch` raises.
    from tests.parity_tests.model.recording.recorded import check

    jobs = json.loads((folder / "jobs.json").read_text())
    shapes = [(name, mock.Mock(shape=shape)) for name, shape in jobs["lstm"].items()]
    recurrent.Net.named_parameters = lambda _: shapes  # One port takes its shapes from those.
    reports = [
        check(folder / file, planted.RIGHT[port](*faults)).to_dict()
        for file, port, faults in jobs["ports"]
    ]
    (folder / "reports.json").write_text(json.dumps(reports))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
