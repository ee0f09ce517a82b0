"""The runs of nanochat's Muon and of SOAP in golden/matrix_optimizers.npz."""

from pathlib import Path

import numpy as np

from parity_tests.suite.one_side import trajectory


def recorded(case):
    """The start, the gradients of each step and the parameters after it, each by leaf."""
    with np.load(Path(__file__).parent / "golden" / "matrix_optimizers.npz") as file:
        return [
            {key.split("/")[2]: file[key] for key in file if key.startswith(f"{case}/{part}/")}
            for part in ("start", "grads", "params")
        ]


def replay_error(case, runner_class, sides, device="cpu"):
    """One side's largest error in any leaf and step, as a share of the distance travelled."""
    start, grads, params = recorded(case)
    steps = len(next(iter(grads.values())))

    def gradients(_, step):
        return {name: leaf[step] for name, leaf in grads.items()}

    path = list(trajectory(runner_class, sides, start, gradients, steps, device))
    errors = [
        np.linalg.norm(found[name] - wanted[step]) / np.linalg.norm(wanted[-1] - start[name])
        for step, found in enumerate(path)
        for name, wanted in params.items()
    ]
    return np.max(errors)
