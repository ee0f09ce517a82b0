"""Both factories read a config as the recipe that it states, or say what they do not follow."""

import dataclasses
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import optax_ext
from optax_ext import torch_optim
from optax_ext._config._optimizers import FACTORIES, shared_options
from optax_ext._config._recipe import read_recipe
from parity_tests.pairs.config import PAIRS
from parity_tests.pairs.torch_optim import MUON_BOUND
from tests.parity_tests.config_sides import STEPS, in_optax, in_torch, optax_travel, torch_travel
from torch_ref._config._optimizers import CLASSES, options_of

ADAMW = dict(optimizer="adamw")
COSINE = dict(ADAMW, lr_scheduler="cosine", total_steps=10)
OURS = dict(COSINE, learning_rate=5e-5, beta1=0.5, beta2=0.6, eps=0.1, weight_decay=0.3)
OURS |= dict(warmup_steps=2)
ARGUMENTS = dict(lr="5e-5", betas=[0.5, 0.6], eps=0.1, weight_decay=0.3)
SCHEDULE = dict(lr_scheduler="cosine", num_warmup_steps=2, max_steps=10)


def named(warned):
    """The keys in get_optimizer's warning."""
    listing = re.sub(r" \(.*?\)(?=;|$)", "", warned[0].partition(": ")[2]) if warned else ""
    return set(re.split("[,;] ", listing)) - {""}


def assert_same_recipe(config, ours):
    """Both sides read `config` as they read `ours`. Returns the keys that they warn of."""
    optax_side, torch_side = in_optax(config), in_torch(config)
    assert optax_side.warned == torch_side.warned
    np.testing.assert_array_equal(
        torch_travel(*torch_side.parts), torch_travel(*in_torch(ours).parts)
    )
    # Optax's transformation is built from these alone, and comparing them needs no compiling.
    defaults = {"lr_scheduler": "constant", "total_steps": ours.get("total_steps")}
    assert defaults | read_recipe(config).settings == defaults | ours
    return named(optax_side.warned)


def test_lr_is_the_rate(x64):
    config = {"optimizer": "adamw", "lr": 5e-5}
    assert float(in_optax(config).parts[1](0)) == 5e-5
    assert in_torch(config).parts[1].param_groups[0]["lr"] == 5e-5


@dataclasses.dataclass
class Table:
    name: str = "AdamW"
    args: object = None

    @property
    def device(self):
        pytest.fail("an unrelated property was run")


SPELLINGS = {
    "short": dict(ADAMW, **ARGUMENTS, **SCHEDULE),
    "adam_": dict(
        ADAMW,
        base_lr=5e-5,
        adam_beta1=0.5,
        adam_beta2=0.6,
        adam_epsilon=0.1,
        wd=0.3,
        lr_scheduler_type="cosine",
        warmup_ratio=0.2,
        num_training_steps=10,
    ),
    "a ratio as warmup_steps": OURS | dict(warmup_steps=0.11),
    "spaces": {f" {key} ": value for key, value in OURS.items()},
    "hyphens": {key.replace("_", "-"): value for key, value in OURS.items()},
    "camel case": {key.title().replace("_", ""): value for key, value in OURS.items()},
    "both, in agreement": OURS | ARGUMENTS,
    "a pair as text": dict(ADAMW, **ARGUMENTS | {"betas": "(0.5, 0.6)"}, **SCHEDULE),
    "under optim": dict(optim=OURS, model=dict(name="adam", eps=1e-5)),
    "in any section": dict(run=dict(stage=OURS)),
    "the table alone": dict(name="adamw", **ARGUMENTS, **SCHEDULE),
    "two tables": dict(
        optimizer=dict(name="adamw", **ARGUMENTS),
        scheduler=dict(name="cosine_with_warmup", warmup_steps=2, total_steps=10),
    ),
    "class paths": dict(
        optimizer=dict(class_path="torch.optim.AdamW", init_args=ARGUMENTS),
        lr_scheduler=dict(_component_="a.b.get_cosine_schedule_with_warmup"),
        train=dict(lr_warmup_steps=2, max_steps=10),
    ),
    "type and params": dict(optimizer=dict(type="AdamW", params=ARGUMENTS), **SCHEDULE),
    "objects": SimpleNamespace(optimizer=Table(args=SimpleNamespace(**ARGUMENTS)), **SCHEDULE),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_with_one_meaning_is_read(spelling):
    assert assert_same_recipe(SPELLINGS[spelling], OURS) == set()


@pytest.mark.parametrize(
    ("base", "extra", "keys"),
    [
        (ADAMW, dict(grad_clip=1.0, max_grad_norm=1, clip_grad_norm=2, gradientClipping=1), None),
        (COSINE, dict(final_cosine=1e-5, warmup_iters=5, lr_decay_iters=9, decay_lr=False), None),
        (COSINE, dict(warmup_epochs=5, warmup_lr=1e-6, layer_decay=0.7, embedding_lr=1), None),
        (
            ADAMW,
            dict(lerning_rate=1, weight_decy=1, wamrup_steps=1, total_step=1, optimzer=1),
            None,
        ),
        (ADAMW, dict(momentum=0.9, epsilon=1e-6, gamma=0.1, milestones=[3], min_lr=1e-5), None),
        (ADAMW, dict(lr="auto", adam_beta1="${beta}", warmup_ratio=0.1), None),
        (ADAMW, dict(lr_scheduler_type="cosine"), None),
        (ADAMW, dict(scheduler="onecycle", opt="O2", wd="runs/a"), None),
        (COSINE, dict(max_steps=20, warmup_ratio=0.15), None),
        (dict(COSINE, warmup_steps=5), dict(warmup_ratio=0.001), None),
        (dict(optimizer="adafactor_bv"), dict(beta1=0.5, beta2=0), None),
        (dict(optimizer="lion"), dict(eps=1e-8), None),
        (dict(optimizer="prodigy"), dict(safeguard_warmup=True, use_bias_correction=True), None),
        (COSINE, dict(lr_scheduler_kwargs=dict(T_mult=2)), {"lr_scheduler_kwargs.T_mult"}),
        (ADAMW, dict(model=dict(lr=0.1), groups=[dict(wd=0)]), {"model.lr", "groups.0.wd"}),
        (dict(ADAMW, learning_rate=0.1), dict(train=dict(lr=0.2)), {"train.lr"}),
        (ADAMW, dict(optimizer=dict(name="adamw", odd=1, batch_size=8)), {"optimizer.odd"}),
        (
            ADAMW,
            dict(scheduler=dict(type="WarmupLR", params=dict(units="tokens"))),
            {"scheduler.type", "scheduler.params.units"},
        ),
    ],
)
def test_a_setting_that_is_not_used_is_named(base, extra, keys):
    assert assert_same_recipe(base | extra, base) == (keys or set(extra))


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (dict(opt="sgd"), {"opt"}),
        (dict(opt="lion"), {"opt"}),
        (dict(optim="adafactor"), {"optim"}),
        (dict(optimizer=dict(name="adamw"), training=dict(warmup_steps=5)), {"lr_scheduler"}),
        (dict(optimizer=dict(type="Adam", params=dict(weight_decay=0.1))), {"optimizer.type"}),
        (dict(ADAMW, scheduler="linear", total_steps=9), {"scheduler"}),
        (dict(ADAMW, lr_scheduler_type="polynomial", total_steps=9), {"lr_scheduler_type"}),
        (dict(optim="adamw_torch"), {"weight_decay", "max_grad_norm", "lr_scheduler_type"}),
        (
            dict(COSINE, lr_scheduler="linear", lr_scheduler_kwargs={"eta_min": 0.1}),
            {"lr_scheduler_kwargs.eta_min"},
        ),
        (
            dict(optimizer="xadam", lr=1, optimizer_kwargs={"t_total": 9}),
            {"optimizer_kwargs.t_total"},
        ),
        (dict(optimizer={"_target_": "torch.optim.Adafactor"}), set()),
    ],
)
def test_what_another_trainer_would_run_differently_is_named(config, keys):
    assert named(in_optax(config).warned) == named(in_torch(config).warned) == keys


def test_unrelated_keys_and_settings_that_are_off_stay_quiet():
    words = (
        "batch_size seed epochs eval_steps save_steps logging_steps gradient_accumulation_steps "
        "beta alpha lora_alpha layer_norm_eps ema_decay bn_momentum clip_qkv opt_level log_lr "
        "save_optimizer weight_dtype total_tokens num_steps temperature gradient_checkpointing "
        "learning_starts noise_schedule optimize num_train_epochs max_seq_len colr lrelu_slope"
    )
    config = dict.fromkeys(words.split(), 3) | dict(
        ADAMW,
        grad_clip=0,
        max_grad_norm=None,
        max_steps=-1,
        nesterov=False,
        optim_args="",
        model=dict(eps=1e-5, momentum_bn=0.1, beta1_noise=1),
        eval=dict(max_steps=5),
        profiler=dict(warmup_steps=3),
        zero_optimization=dict(offload_optimizer=dict(device="cpu")),
    )
    config["itself"] = config
    assert assert_same_recipe(config, ADAMW) == set()


@pytest.mark.parametrize("name", ["linear", "cosine", "constant", "constant_with_warmup"])
def test_lr_scheduler_type_is_the_trainers_schedule(name, x64):
    config = dict(ADAMW, lr=1, lr_scheduler_type=name, warmup_ratio=0.25, max_steps=9)
    theirs = transformers.get_scheduler(name, torch.optim.SGD([torch.ones(1)], lr=1), 3, 9)
    expected = [theirs.lr_lambdas[0](step) for step in range(STEPS)]
    (_, schedule), warned = in_optax(config)
    assert named(warned) == ({"warmup_ratio"} if name == "constant" else set())
    np.testing.assert_allclose([schedule(step) for step in range(STEPS)], expected, atol=1.1e-8)
    _, optimizer, scheduler = in_torch(config).parts
    for rate in expected:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, abs=1.1e-8)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("side", [in_optax, in_torch])
@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (dict(optimizer_kwargs=dict(b1=0.5, beta1=0.7)), "beta1 once, .*b1 and .*beta1"),
        (dict(optimizer_kwargs=dict(betas=[0.5, 0.6], b2=0.7)), "beta2 once, .*betas and .*b2"),
        (dict(lr=1, learning_rate=2), "learning_rate once, .* learning_rate and lr"),
        ({"eps": 1, "eps ": 2}, "eps once"),
        (dict(betas=[0.5, 0.6], adam_beta1=0.7), "betas and adam_beta1"),
        (dict(opt="sgd"), "optimizer and opt"),
        (dict(betas=[0.5]), "betas must be two numbers"),
        (dict(lr="fast"), "learning_rate must be .*'fast'"),
        (dict(warmup_ratio=2), "warmup_ratio must be"),
        (dict(optimizer="adamwscale"), "nanoT5's.* another algorithm"),
        (dict(optimizer=None, a=ADAMW, b=ADAMW), "each of a, b: pass one section"),
    ],
)
def test_an_error_names_the_key(side, extra, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        side(ADAMW | extra)


def test_real_training_arguments_draw_only_the_warning_about_clipping():
    args = transformers.TrainingArguments(max_steps=10, warmup_steps=0.25, use_cpu=True)
    assert named(in_optax(args).warned) == named(in_torch(args).warned) == {"max_grad_norm"}
    assert read_recipe(args).settings["warmup_steps"] == 3


def test_every_twin_has_a_name_and_the_same_options_on_both_sides():
    classes = {name.lower() for name in torch.optim.__all__}
    assert FACTORIES.keys() == CLASSES.keys() > classes & set(torch_optim.__all__) > {"sgd", "muon"}
    assert {n: shared_options(n) for n in FACTORIES} == {n: options_of(n) for n in CLASSES}


def test_the_pairs_cases_are_followed_in_full():
    assert {read_recipe(case.options).complaint() for case in PAIRS["config"].cases} == {None}


def test_a_schedule_alone_does_not_repeat_the_optimizers_warning():
    optax_ext.get_schedule(dict(optimizer="lion", eps=0.1))
    with pytest.warns(UserWarning, match=r"followed: warmup_epochs \(not read\)$"):
        optax_ext.get_schedule(dict(optimizer="lion", eps=0.1, warmup_epochs=1))


def pick(*options):
    return st.sampled_from(options)


def entry(keys, *values):
    return st.tuples(pick(*keys.split("|")), pick(*values))


OPTIONS = st.one_of(
    entry("beta1|b1|adam_beta1|Beta_2|b2 ", 0.5, "0.5", 0.7, 0, None),
    entry("betas|opt_betas", [0.5, 0.7], "(0.5, 0.7)"),
    entry("eps|epsilon|e|weight_decay|wd|weightDecayRate", 0.1, "1e-1", 0),
    entry("momentum|rho|alpha|dampening|beta3|d_coef", 0.5, 0.9, None),
    entry("amsgrad|maximize|centered|foreach", "true", False),
    entry("batch_size|bs|ns_steps|slice_p", 2, "3"),
)
SETTINGS = st.one_of(
    OPTIONS,
    entry("lr|learning_rate|LR|base_lr", 0.01, "1e-2", 0.02, "auto"),
    entry("lr_scheduler|lr_scheduler_type|sched", "Cosine", "linear", "polynomial", "constant"),
    entry("warmup_steps|num_warmup_steps|warmup_iters|wamrup_steps", 0, 2, "3", 0.25),
    entry("warmup_ratio|min_lr|eta_min|power|grad_clip|max_grad_norm", 0, 0.25, 0.001),
    entry("total_steps|max_steps|max_iters|num_train_epochs", 8, "1e1"),
    entry("seed|ema_decay|save_optimizer|name|type", 1, "cosine", ""),
)
MISTAKES = entry(
    "lr|beta1|betas|eps|wd|momentum|nesterov|warmup_steps|warmup_ratio|total_steps|lr_scheduler"
    "|scheduler|opt|optimizer_kwargs",
    *(-1, "nan", "many", [1, 2, 3]),
)
TABLES = "optimizer_kwargs|lr_scheduler_kwargs|optim|train|scheduler|model|logging"


@st.composite
def configs(draw):
    name = draw(pick(*FACTORIES, "torch.optim.SGD", "adamw_torch", "lamb"))
    config = dict(draw(st.lists(SETTINGS, max_size=5)))
    for table in draw(st.lists(pick(*TABLES.split("|")), max_size=2)):
        inside = OPTIONS if table == "optimizer_kwargs" else SETTINGS
        config[table] = dict(draw(st.lists(inside, max_size=2)))
    table = dict(draw(st.lists(OPTIONS, max_size=2)))
    ways = [{"optimizer": name}, {"opt": name}, {"optimizer": table | {"name": name}}]
    config |= draw(pick(*ways, {"optimizer": {"type": name, "params": table}}))
    if draw(pick(False, False, False, True)):
        config.update([draw(MISTAKES)])
    return draw(pick(config, {"stage": config, "seed": 1}, SimpleNamespace(**config)))


def outcome(side, config):
    try:
        return side(config)
    except (TypeError, ValueError) as error:
        return error


def assert_read_alike(config, *, train):
    optax_side, torch_side = outcome(in_optax, config), outcome(in_torch, config)
    failed = [isinstance(side, Exception) for side in (optax_side, torch_side)]
    assert failed[0] == failed[1], (optax_side, torch_side)
    if failed[0]:
        if "config must set" in f"{optax_side}{torch_side}":
            assert str(optax_side) == str(torch_side)
        return
    assert optax_side.warned == torch_side.warned
    settings = read_recipe(config).settings
    travel = torch_travel(*torch_side.parts)
    np.testing.assert_array_equal(travel, torch_travel(*in_torch(settings).parts))
    if train:
        bound = {"muon": MUON_BOUND, "adafactor_bv": 1e-3}.get(settings["optimizer"], 1e-9)
        gap = np.linalg.norm(optax_travel(*optax_side.parts) - travel)
        assert gap <= bound * np.linalg.norm(travel)


def test_the_two_sides_agree_on_results_warnings_and_errors(search, x64):
    """Only the first config of each draw is compiled, which is most of the cost."""

    @search
    @given(st.lists(configs(), min_size=20, max_size=20))
    def check(drawn):
        for index, config in enumerate(drawn):
            assert_read_alike(config, train=index == 0)

    check()
