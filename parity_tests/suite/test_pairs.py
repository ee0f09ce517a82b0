"""Every pair agrees in every case, and both of its sides refuse the same bad input."""

import inspect

import numpy as np
import pytest
import torch

import optax_ext
import torch_ref
from parity_tests import Case
from parity_tests.pairs import load_pairs
from parity_tests.pairs._common import FEW_LEAVES
from parity_tests.suite.ours import PAIRS, assert_ok, bound, each

# In float32, the gap between the sides is at most this many times PyTorch's own rounding error.
FLOAT32_MULTIPLE = 4
SMALL_MATRIX = {"tall": (6, 4)}


@each("cases")
def test_float64(pair, case):
    report = pair.compare(case, steps=100, horizon=0)
    assert_ok(report)
    assert report.max_error <= bound(pair, case)


@pytest.mark.slow
@pytest.mark.parametrize("name", load_pairs())
def test_a_thousand_steps(name):
    """The first case of every pair, the twins included."""
    pair = load_pairs()[name]
    report = pair.compare(pair.cases[0], steps=1000, horizon=0)
    assert_ok(report)
    assert report.max_error <= bound(pair, pair.cases[0])


@pytest.mark.parametrize("name", PAIRS)
def test_float32(name):
    pair, leaves = PAIRS[name], {"tall": (24, 17), "tiny": (3, 4)}
    report = pair.compare(pair.cases[0], dtype="float32", steps=250, horizon=0, leaves=leaves)
    assert_ok(report)
    assert report.floor_multiple <= FLOAT32_MULTIPLE


def test_adafactor_past_its_cap():
    # 1 − n^−0.8 passes 0.999 at step 5,624.
    options = dict(learning_rate=1e-3, momentum=None, min_dim_size_to_factor=4)
    assert_ok(
        PAIRS["adafactor_bv"].compare(Case("", options), steps=6000, horizon=0, leaves=SMALL_MATRIX)
    )


def test_radam_after_b2_to_the_minus_n_has_overflowed():
    # c depends only on the count, so both sides skip from step 50 to step 19,950.
    counts = []

    def torch_hook(step, optimizer):
        for param in optimizer.param_groups[0]["params"]:
            if step == 50:
                optimizer.state[param]["step"] = 19_950
            counts.append(optimizer.state[param].get("step"))

    def optax_hook(step, grads, state, params):
        return grads, state._replace(count=state.count + 19_900 * (step == 50))

    case = Case("", dict(learning_rate=1e-3, with_radam=True, b2=0.95))
    hooks = dict(torch_hook=torch_hook, optax_hook=optax_hook)
    assert_ok(PAIRS["xadam"].compare(case, steps=150, horizon=0, leaves=SMALL_MATRIX, **hooks))
    assert max(filter(None, counts)) > 20_000


@pytest.mark.parametrize("name", PAIRS)
def test_zero_gradients_at_first_are_finite_and_equal(name):
    def gradients(params, step):
        return {key: (step >= 2) * (value + np.cos(step)) for key, value in params.items()}

    pair = PAIRS[name]
    assert_ok(pair.compare(pair.cases[0], steps=8, horizon=0, gradients=gradients, **FEW_LEAVES))


@each("bad_inputs")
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


def defaults(function):
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


def test_every_exported_optimizer_has_a_pair():
    assert PAIRS.keys() == {*exported_optimizers(), "config"}
    params = {"kernel": torch.nn.Parameter(torch.ones(2, 2))}
    built = {type(pair.make_torch(params, **pair.cases[0].options)) for pair in PAIRS.values()}
    exported = [getattr(torch_ref, name) for name in torch_ref.__all__]
    assert built >= {export for export in exported if isinstance(export, type)}


@pytest.mark.parametrize("name", exported_optimizers())
def test_every_option_is_varied_by_some_case(name):
    unvaried = {
        option
        for option, default in defaults(getattr(optax_ext, name)).items()
        if all(case.options.get(option, default) == default for case in PAIRS[name].cases)
    }
    # One needs several devices, and `mask` is a second name: see tests/optax_ext. `rounding` needs
    # half-precision weights: see test_stochastic_rounding.py.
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
    pair = load_pairs()["huggingface.adafactor"]
    packed = next(case for case in pair.cases if case.description == "packed")
    assert max(map(max, pair.compare(packed, steps=3, horizon=0).tolerances.values())) < 1e-8
