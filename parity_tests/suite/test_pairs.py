"""Every pair agrees in every case, and both of its sides refuse the same bad input."""

import inspect
import re

import numpy as np
import pytest
import torch

import optax_ext
import torch_ref
from optax_ext import huggingface, torch_optim
from parity_tests import Case
from parity_tests.pairs._common import FEW_LEAVES, defaults
from parity_tests.suite.ours import ALL_PAIRS, PAIRS, assert_agrees, assert_ok

# Other tests take the rest of these pairs' cases, or follow their schedules step by step.
TESTED_ELSEWHERE = "cycl|restarts|get_scheduler|plateau|torchao"
TWINS = [x for x in ALL_PAIRS if x in {f"torch_optim.{y.lower()}" for y in torch.optim.__all__}]


def each(rows):
    """Run a test on each (name of a pair, case)."""
    rows = [pytest.param(ALL_PAIRS[x], case, id=f"{x}: {case.description}") for x, case in rows]
    return pytest.mark.parametrize(("pair", "case"), rows)


@each(
    (name, case)
    for name, pair in ALL_PAIRS.items()
    for case in (pair.cases[:1] if re.search(TESTED_ELSEWHERE, name) else pair.cases)
)
def test_float64(pair, case):
    assert_agrees(pair, case, steps=30)


@pytest.mark.parametrize("case", ALL_PAIRS["torch_optim.reduce_lr_on_plateau"].cases[1:])
def test_a_plateau_down_to_its_last_cut(case):
    assert_agrees(ALL_PAIRS["torch_optim.reduce_lr_on_plateau"], case, steps=160)


@pytest.mark.slow
@pytest.mark.parametrize("pair", ALL_PAIRS.values(), ids=ALL_PAIRS)
def test_a_thousand_steps(pair):
    assert_agrees(pair, pair.cases[0], steps=1000)


@pytest.mark.parametrize("name", [*PAIRS, *TWINS, "huggingface.adafactor"])
@pytest.mark.slow
def test_float32(name):
    """The gap between the sides is a few times PyTorch's own rounding error."""
    pair = ALL_PAIRS[name]
    options = {"leaves": {"tall": (24, 17), "tiny": (3, 4)}} if name in PAIRS else {}
    case = pair.cases[0 if name in PAIRS else 1]
    report = pair.compare(case, dtype="float32", steps=40, horizon=0, **options)
    assert_ok(report)
    assert report.floor_multiple <= (4 if name in PAIRS else 8)


@pytest.mark.parametrize(
    ("name", "options", "skipped"),
    [
        # 1 − n^−0.8 passes the cap of 0.999 at step 5,624.
        ("adafactor_bv", dict(momentum=None, min_dim_size_to_factor=4), 5_610),
        ("xadam", dict(learning_rate=1e-3, with_radam=True, b2=0.95), 20_000),  # β₂⁻ⁿ overflows.
        # Its own rate turns to 1/√n at step 10,000.
        ("huggingface.adafactor", {}, 9_990),
        ("huggingface.adafactor", dict(warmup_init=True), 9_990),
        ("huggingface.adafactor", dict(warmup_init=True), 10**6),
    ],
)
def test_a_branch_that_comes_late(name, options, skipped):
    """It depends only on the count, so both sides skip steps after their first."""
    counts = []

    def torch_hook(step, optimizer):
        for param in optimizer.param_groups[0]["params"] if step == 1 else ():
            optimizer.state[param]["step"] += skipped
            counts.append(int(optimizer.state[param]["step"]))

    def optax_hook(step, grads, state, params):
        return grads, state._replace(count=state.count + skipped) if step == 1 else state

    hooks = dict(torch_hook=torch_hook, optax_hook=optax_hook)
    assert_agrees(ALL_PAIRS[name], Case("", options), steps=30, leaves={"w": (6, 4)}, **hooks)
    assert counts == [skipped + 1]


@pytest.mark.parametrize("name", PAIRS)
def test_zero_gradients_at_first_are_finite_and_equal(name):
    def gradients(params, step):
        return {key: (step >= 2) * (value + np.cos(step)) for key, value in params.items()}

    pair = PAIRS[name]
    assert_ok(pair.compare(pair.cases[0], steps=8, horizon=0, gradients=gradients, **FEW_LEAVES))


@each((name, case) for name, pair in PAIRS.items() for case in pair.bad_inputs)
def test_both_sides_refuse_bad_input(pair, case):
    with pytest.raises((ValueError, TypeError), match=case.description):
        pair.make_torch({"kernel": torch.nn.Parameter(torch.ones(2, 2))}, **case.options)
    with pytest.raises((ValueError, TypeError), match=case.description):
        pair.make_optax(**case.options)


def exported_optimizers():
    """The exports that take a learning rate, and the wrapper `sam`."""
    exports = {name: getattr(optax_ext, name) for name in optax_ext.__all__}
    functions = {name: export for name, export in exports.items() if inspect.isfunction(export)}
    return [n for n, f in functions.items() if "learning_rate" in defaults(f)] + ["sam"]


def test_every_exported_optimizer_has_a_pair():
    assert PAIRS.keys() == {*exported_optimizers(), "config"}
    params = {"kernel": torch.nn.Parameter(torch.ones(2, 2))}
    built = {type(pair.make_torch(params, **pair.cases[0].options)) for pair in PAIRS.values()}
    exported = [getattr(torch_ref, name) for name in torch_ref.__all__]
    assert built >= {export for export in exported if isinstance(export, type)}


FACTORIES = {
    **{name: getattr(optax_ext, name) for name in exported_optimizers()},
    **{f"torch_optim.{x}": getattr(torch_optim, x) for x in torch_optim.__all__ if x.islower()},
    "huggingface.adafactor": huggingface.adafactor,
}


@pytest.mark.parametrize("name", sorted(FACTORIES.keys() - {"torch_optim.report_metric"}))
def test_every_option_is_varied_by_some_case(name):
    unvaried = {
        option
        for option, default in defaults(FACTORIES[name]).items()
        if all(case.options.get(option, default) == default for case in ALL_PAIRS[name].cases)
    }
    # One needs several devices, and `mask` is a second name: see tests/optax_ext. `rounding` needs
    # half-precision weights: see test_stochastic_rounding.py.
    if name in ("muon", "soap"):  # These two describe a JAX model: see tests/optax_ext.
        unvaried -= {"mesh", "stack"}
    assert unvaried <= ({"axis_name"} if name == "sam" else {"axis_name", "mask", "rounding"})


def test_every_name_in_the_config_has_a_case():
    configs = [
        {k.lower(): str(v).lower() for k, v in c.options.items()} for c in PAIRS["config"].cases
    ]
    for key in ("optimizer", "lr_scheduler"):
        with pytest.raises(ValueError, match="must be one of") as error:
            optax_ext.get_optimizer({"optimizer": "lion", key: "?"})
        names = str(error.value).split("one of ")[1].split(", got")[0].split(", ")
        assert {config.get(key, "constant") for config in configs} | {"constant"} >= set(names)


def test_a_pack_of_float32_placeholders_does_not_loosen_the_tolerance():
    pair = ALL_PAIRS["huggingface.adafactor"]
    packed = next(case for case in pair.cases if case.description == "packed")
    assert max(map(max, pair.compare(packed, steps=3, horizon=0).tolerances.values())) < 1e-8
