"""Each side, on gradients of its own, follows the runs recorded from other people's code."""

import json
from pathlib import Path

import numpy as np
import pytest

from parity_tests._optimizer._stepping import OptaxRunner, Sides, TorchRunner
from parity_tests.pairs._common import TORCH_NAMES, hessian_every, matrices
from parity_tests.suite.one_side import trajectory
from parity_tests.suite.ours import PAIRS

FOLDER = Path(__file__).parent / "golden"
CASES = json.loads((FOLDER / "cases.json").read_text())
with np.load(FOLDER / "traces.npz") as file:
    TRACES = dict(file)
START = {key.split("/")[1]: TRACES[key] for key in sorted(TRACES) if key.startswith("start/")}
OPTAX_NAMES = {torch_name: name for name, torch_name in TORCH_NAMES.items()}
RECORDED = {
    *("lion", "sophia", "sophia_g", "prodigy", "adafactor_bv", "xadam", "adamw_scale"),
    *("sam", "config"),
}
BASES = {"Lion": "lion", "AdamWScale": "adamw_scale"}


def gradients(params, step):
    return {
        name: TRACES[f"curvature/{name}"] * (value - TRACES[f"target/{name}"])
        + TRACES[f"noise/{name}"] * np.sin(TRACES[f"phase/{name}"] * (step + 1))
        for name, value in params.items()
    }


def flatten(leaves):
    return np.concatenate([np.ravel(leaves[name]) for name in START])


def pair_options(case):
    if "config" in case:
        return case["config"]
    options = {OPTAX_NAMES.get(key, key): value for key, value in case["options"].items()}
    if "betas" in options:
        options["b1"], options["b2"] = options.pop("betas")
    if "ramp_steps" in case:
        options["ramp_steps"] = case["ramp_steps"]
    if case.get("decay_matrices_only"):
        options["weight_decay_mask"] = matrices
    if "sam" in case:
        options |= {"base": BASES[case["optimizer"]], **case["sam"]}
    return options


def test_no_recording_has_gone_missing():
    assert len(CASES) == 58
    assert {case["name"].split("-")[0] for case in CASES} == RECORDED


@pytest.mark.parametrize("side", ["per-tensor", "foreach", "optax"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_recorded_run_is_reproduced(case, side, device):
    assert_reproduced(case, side, device, START, gradients)


@pytest.mark.slow
@pytest.mark.parametrize("case", [x for x in CASES if "config" not in x], ids=lambda x: x["name"])
def test_a_recorded_run_is_reproduced_when_packed(case, device):
    # No two recorded leaves are alike. Each is packed with zeros, which add nothing to any sum.
    idle = {f"idle {name}": np.zeros_like(value) for name, value in START.items()}

    def with_idle(params, step):
        return gradients({name: params[name] for name in START}, step) | idle

    assert_reproduced(case, "optax", device, START | idle, with_idle, pack=True)


def assert_reproduced(case, side, device, start, gradients, **options):
    name, tolerance = case["name"], case["tolerance"]
    pair, options = PAIRS[name.split("-")[0]], pair_options(case) | options

    def make_torch(params):
        made = pair.make_torch(params, **options)
        for group in (made[0] if isinstance(made, tuple) else made).param_groups:
            group["foreach"] = side == "foreach"
        return made

    sides = Sides(
        make_torch,
        pair.make_optax(**options),
        named=True,
        closure="sam" in case or options.get("optimizer") == "sam_adamw",
        **(hessian_every(case["hessian_every"]) if "hessian_every" in case else {}),
    )
    runner = OptaxRunner if side == "optax" else TorchRunner
    steps = trajectory(runner, sides, start, gradients, case["steps"], device)
    path = np.array([flatten(params) for params in steps])

    distances = TRACES[f"distance/{name}"]
    travelled = np.linalg.norm(path - flatten(START), axis=1)
    np.testing.assert_allclose(travelled, distances, rtol=0, atol=tolerance * distances.max())
    assert np.linalg.norm(path[-1] - TRACES[f"end/{name}"]) <= tolerance * distances[-1]
