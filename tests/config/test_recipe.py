"""Both sides follow a config in our format whole, or refuse it."""

import dataclasses
import inspect
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import torch_ref
from _optax_ext_common.config import IMPLEMENTATION, OPTIONS, is_for_trainer, read_recipe
from optax_ext import huggingface, torch_optim
from optax_ext._config._factories import FACTORIES
from tests.config.sides import STEPS, in_optax, in_torch, optax_travel, torch_travel
from torch_ref._config._optimizers import CLASSES

ADAMW = dict(optimizer="adamw")
COSINE = dict(ADAMW, lr_scheduler="cosine", total_steps=10)
OURS = dict(COSINE, learning_rate=5e-5, beta1=0.5, beta2=0.6, eps=0.1, weight_decay=0.3)
OURS |= dict(warmup_steps=2, max_grad_norm=0.5)
ARGUMENTS = dict(lr="5e-5", betas=[0.5, 0.6], eps=0.1, weight_decay=0.3, grad_clip=0.5)
SCHEDULE = dict(lr_scheduler="cosine", num_warmup_steps=2, max_steps=10)


def refusal(config):
    """The message with which both sides refuse a config."""
    messages = set()
    for side in (in_optax, in_torch):
        with pytest.raises((TypeError, ValueError)) as error:
            side(config)
        messages.add(str(error.value))
    (message,) = messages
    return message


def test_lr_is_the_rate(x64):
    config = {"optimizer": "adamw", "lr": 5e-5}
    assert float(in_optax(config)[1](0)) == 5e-5
    assert in_torch(config)[1].param_groups[0]["lr"] == 5e-5


@dataclasses.dataclass
class WithProperties:
    optimizer: str = "AdamW"

    def __getattr__(self, key):
        try:
            return (ARGUMENTS | SCHEDULE)[key]
        except KeyError:
            raise AttributeError(key) from None

    @property
    def lr(self):
        return 5e-5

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
        gradient_clip_val=0.5,
        lr_scheduler_type="cosine",
        warmup_ratio=0.2,
        num_training_steps=10,
    ),
    "a ratio as warmup_steps": OURS | dict(warmup_steps=0.11),
    "spaces": {f" {key} ": value for key, value in OURS.items()},
    "hyphens": {key.replace("_", "-"): value for key, value in OURS.items()},
    "camel case": {key.title().replace("_", ""): value for key, value in OURS.items()},
    "capitals": {key.upper(): str(value).upper() for key, value in OURS.items()},
    "both, in agreement": OURS | ARGUMENTS,
    "a pair as text": dict(ADAMW, **ARGUMENTS | {"betas": "(0.5, 0.6)"}, **SCHEDULE),
    "a class": OURS | dict(optimizer="torch.optim.AdamW", lr_scheduler="cosine_with_warmup"),
    "the Trainer's name": OURS | dict(optimizer="adamw_torch_fused"),
    "NumPy's numbers": OURS | dict(total_steps=np.int32(10), beta1=np.array(0.5)),
    "a namespace": SimpleNamespace(**OURS),
    "an object": WithProperties(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_with_one_meaning_is_read(spelling):
    assert read_recipe(SPELLINGS[spelling]) == OURS


def test_a_lazy_config_may_lack_only_an_unrelated_value():
    class Lazy(dict):
        def __getitem__(self, key):
            if self.get(key) == "???":
                raise LookupError(key)
            return self.get(key)

    assert read_recipe(Lazy(ADAMW, output="???")) == ADAMW
    with pytest.raises(LookupError, match="lr"):
        read_recipe(Lazy(ADAMW, lr="???"))


@pytest.mark.parametrize(
    ("extra", "keys"),
    [
        (dict(final_cosine=1e-5, warmup_iters=5, lr_decay_iters=9, decay_lr=False), None),
        (dict(warmup_epochs=5, warmup_lr=1e-6, layer_decay=0.7, embedding_lr=1), None),
        (dict(lerning_rate=1, weight_decy=1, wamrup_steps=1, total_step=1, optimzer=1), None),
        (dict(max_grad_nrom=1, grad_clip_value=1, clip_mode="agc", use_grad_clip=False), None),
        (dict(clip_by_global_norm=1, gradient_clip_algorithm="value", max_norm=1), None),
        (dict(epsilon=1e-6, gamma=0.1, milestones=[3], l2=0.1, l2_reg=0.1), None),
        (dict(model=dict(lr=0.1), groups=[dict(wd=0)]), {"model.lr", "groups.0.wd"}),
        (dict(train=dict(grad_clip=1, batch_size=8)), {"train.grad_clip"}),
        (dict(optimizer=dict(class_path="torch.optim.AdamW")), {"optimizer.class_path"}),
        (dict(lr_scheduler=dict(_component_="cosine")), {"lr_scheduler._component_"}),
        (
            dict(scheduler=dict(type="WarmupLR", params=dict(units="tokens"))),
            {"scheduler.type", "scheduler.params.units"},
        ),
        (  # DeepSpeed's AdamW has no decay by default.
            dict(train_batch_size=16, optimizer=dict(type="AdamW", params=dict(lr=1.0))),
            {"optimizer.type", "optimizer.params.lr"},
        ),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_with_the_keys_to_write(extra, keys):
    found = re.search(
        r"not followed: (.*)\. Leave .* keys optimizer, learn", refusal(ADAMW | extra)
    )
    assert set(found[1].split(", ")) == (keys or set(extra))


def test_a_section_is_read_only_if_it_is_named():
    config = dict(seed=1, run=dict(stage=OURS))
    assert "If a section holds them all (run.stage), pass that section" in refusal(config)
    assert read_recipe(config["run"]["stage"]) == OURS


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (dict(optimizer_kwargs=dict(b1=0.5, beta1=0.7)), "beta1 once, .*b1 and .*beta1"),
        (dict(optimizer_kwargs=dict(betas=[0.5, 0.6], b2=0.7)), "beta2 once, .*betas and .*b2"),
        (dict(lr=1, learning_rate=2), "learning_rate once, .* lr and learning_rate"),
        ({"eps": 1, "eps ": 2}, "eps once"),
        (dict(betas=[0.5, 0.6], adam_beta1=0.7), "betas and adam_beta1"),
        (dict(max_grad_norm=1, clip_grad=False), "max_grad_norm and clip_grad"),
        (dict(COSINE, max_steps=20), "total_steps and max_steps"),
        (dict(opt="O2"), "optimizer and opt"),
        (dict(betas=[0.5]), "betas must be two numbers"),
        (dict(lr="auto"), "learning_rate must be .*'auto'"),
        (dict(adam_beta1="${beta}"), "beta1 must be"),
        (dict(optimizer="adamwscale"), "nanoT5's.* another algorithm"),
        (dict(momentum=0.9), "adamw has no option momentum"),
        (dict(rounding="nearest"), "adamw has no option rounding"),
        (
            dict(optimizer="adafactor_bv", adam_beta1=0.5),
            "no option beta1, so leave out adam_beta1",
        ),
        (dict(optimizer="lion", eps=1e-6), "lion has no option eps"),
        (dict(optimizer="adafactor", eps=1e-6), "adafactor has no option eps"),
        (dict(optimizer="rmsprop", alpha=0.9), "alpha. Leave .* go in optimizer_kwargs"),
        (dict(state_dtype="8-bit"), "state_dtype must be one of 8bit"),
        (dict(min_lr=1e-5), "only lr_scheduler cosine has eta_min, so leave out min_lr"),
        (dict(COSINE, lr_scheduler_kwargs=dict(power=2)), "only lr_scheduler polynomial"),
        (dict(COSINE, lr_scheduler_kwargs=dict(T_mult=2)), "got T_mult"),
        (dict(scheduler="onecycle"), "lr_scheduler must be one of"),
        (dict(lr_scheduler_type="cosine"), "total_steps is required"),
        (dict(warmup_ratio=0.1), "needs total_steps"),
        (dict(COSINE, warmup_ratio=2), "warmup_ratio must be"),
        (dict(COSINE, warmup_ratio=0.15), "1.5 steps, which trainers round differently"),
        (dict(COSINE, warmup_steps=5, warmup_ratio=0.1), "give one"),
    ],
)
def test_an_error_names_the_key(extra, cause):
    assert re.search(cause, refusal(ADAMW | extra))


AS_TRAINER = dict(optimizer="adamw_torch", weight_decay=0, max_grad_norm=1, total_steps=9)


@pytest.mark.parametrize(
    ("config", "cause", "remedy"),
    [
        (dict(opt="sgd"), "write optimizer: sgd", dict(optimizer="sgd")),
        (dict(opt="lion"), "write optimizer: lion", dict(optimizer="lion")),
        (dict(optim="adafactor"), "huggingface", dict(optimizer="adafactor")),
        (
            dict(ADAMW, scheduler="linear", total_steps=9),
            "write lr_scheduler: polynomial",
            dict(ADAMW, lr_scheduler="polynomial", total_steps=9),
        ),
        (
            dict(ADAMW, lr_scheduler_type="polynomial", total_steps=9),
            "write lr_scheduler: polynomial",
            dict(ADAMW, lr_scheduler="polynomial", total_steps=9),
        ),
        (
            dict(AS_TRAINER, lr_scheduler="constant", warmup_steps=2),
            "our name for the optimizer",
            dict(AS_TRAINER, lr_scheduler="constant", warmup_steps=2, optimizer="adamw"),
        ),
        (
            dict(optimizer="adamw_torch", total_steps=9),
            "must also give weight_decay and max_grad_norm and lr_scheduler",
            dict(AS_TRAINER, lr_scheduler="linear"),
        ),
    ],
)
def test_what_another_trainer_would_run_differently_is_refused(config, cause, remedy):
    assert cause in refusal(config)
    assert in_optax(remedy)
    assert in_torch(remedy)


@pytest.mark.parametrize(
    "config",
    [
        dict(learning_rate=1e-4, lr_scheduler_type="cosine", num_train_epochs=3, max_steps=100),
        dict(learning_rate=1e-4, OPTIM="ADAMW_TORCH", max_steps=100),
        dict(learning_rate=1e-4, optim="sgd", per_device_train_batch_size=1, max_steps=100),
        transformers.TrainingArguments(max_steps=10, warmup_steps=0.25, use_cpu=True),
    ],
)
def test_the_trainers_arguments_are_sent_to_its_twin(config):
    assert is_for_trainer(config)
    assert "give it to optax_ext.huggingface.get_optimizer" in refusal(config)
    assert huggingface.get_optimizer(config)


def test_a_config_with_no_optimizer_may_be_the_trainers_too():
    assert "huggingface.get_optimizer" in refusal(dict(learning_rate=1e-4, max_steps=100))


def test_a_trainers_file_must_give_its_rate():
    grpo = dict(num_generations=8, beta=0.04, lr_scheduler_type="constant", max_steps=50)
    with pytest.raises(ValueError, match="must give learning_rate, since TRL"):
        huggingface.get_optimizer(grpo)
    assert huggingface.get_optimizer(grpo | dict(learning_rate=1e-6))


def test_an_option_of_one_framework_is_followed_there_and_refused_in_the_other():
    masked = dict(ADAMW, optimizer_kwargs=dict(mask=dict(kernel=False, bias=True)))
    assert not np.array_equal(optax_travel(*in_optax(masked)), optax_travel(*in_optax(ADAMW)))
    with pytest.raises(ValueError, match="no option weight_decay_mask in PyTorch"):
        in_torch(masked)
    scheduled = dict(optimizer="xadam", lr=1, optimizer_kwargs={"t_total": 9})
    assert in_torch(scheduled)[1].param_groups[0]["t_total"] == 9
    with pytest.raises(ValueError, match="no option t_total in Optax"):
        in_optax(scheduled)


def test_unrelated_keys_and_settings_that_are_off_are_ignored():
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
        warmup_epochs=0,
        use_8bit_adam=False,
        optim_args="",
        model=dict(eps=1e-5, momentum_bn=0.1, beta1_noise=1),
        eval=dict(max_steps=5),
        profiler=dict(warmup_steps=3),
        zero_optimization=dict(offload_optimizer=dict(device="cpu")),
    )
    config["itself"] = config
    assert read_recipe(config) == ADAMW


@pytest.mark.parametrize("name", ["linear", "cosine", "constant", "constant_with_warmup"])
def test_lr_scheduler_type_is_the_trainers_schedule(name, x64):
    config = dict(ADAMW, lr=1, lr_scheduler_type=name, warmup_ratio=0.25, max_steps=9)
    if name == "constant":  # The Trainer ignores its warm-up.
        assert "constant schedule of Hugging Face's Trainer is not ours" in refusal(config)
        del config["warmup_ratio"]
    theirs = transformers.get_scheduler(name, torch.optim.SGD([torch.ones(1)], lr=1), 3, 9)
    expected = [theirs.lr_lambdas[0](step) for step in range(STEPS)]
    _, schedule = in_optax(config)
    np.testing.assert_allclose([schedule(step) for step in range(STEPS)], expected, atol=1.1e-8)
    _, optimizer, scheduler = in_torch(config)
    for rate in expected:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, abs=1.1e-8)
        optimizer.step()
        scheduler.step()


def test_the_readers_options_are_those_of_both_frameworks():
    twins = {name.lower() for name in torch.optim.__all__} & set(torch_optim.__all__)
    assert OPTIONS.keys() == FACTORIES.keys() == CLASSES.keys() > twins > {"sgd", "muon"}
    added = {"sam_adamw": {"rho", "adaptive"}, "muon": {"beta1", "beta2"}}
    optaxs_own = {"learning_rate", "mask", "weight_decay_mask", "pack", "like_torchao"}
    for name, factory in FACTORIES.items():
        parameters = inspect.signature(factory).parameters
        defaults = {re.sub(r"^b(\d)", r"beta\1", k): p.default for k, p in parameters.items()}
        assert (
            defaults.keys() - optaxs_own - IMPLEMENTATION | added.get(name, set()) == OPTIONS[name]
        )
        kwargs = {key: defaults.get(key, 0) for key in OPTIONS[name]}
        config = dict(optimizer=name, lr=1, optimizer_kwargs=kwargs)
        assert torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)


def pick(*options):
    return st.sampled_from(options)


def entry(keys, *values):
    return st.tuples(pick(*keys.split("|")), pick(*values))


KWARGS = st.one_of(
    entry("beta1|b1|adam_beta1|Beta_2|b2 ", 0.5, "0.5", 0.7, 0, None),
    entry("betas|opt_betas", [0.5, 0.7], "(0.5, 0.7)"),
    entry("eps|epsilon|e|weight_decay|wd|weightDecayRate", 0.1, "1e-1", 0),
    entry("momentum|rho|alpha|dampening|beta3|d_coef", 0.5, 0.9, None),
    entry("amsgrad|maximize|centered|foreach", "true", False),
    entry("batch_size|bs|ns_steps|slice_p", 2, "3"),
)
SETTINGS = st.one_of(
    KWARGS,
    entry("lr|learning_rate|LR|base_lr", 0.01, "1e-2", 0.02),
    entry("lr_scheduler|lr_scheduler_type|sched", "Cosine", "linear", "polynomial", "constant"),
    entry("warmup_steps|num_warmup_steps", 0, 2, "3", 0.25),
    entry("warmup_ratio|min_lr|eta_min|grad_clip|max_grad_norm", 0, 0.25, 0.5),
    entry("seed|ema_decay|save_optimizer|name|type", 1, "cosine", ""),
)
MISTAKES = entry(
    "lr|beta1|betas|eps|wd|momentum|nesterov|warmup_steps|warmup_ratio|total_steps|lr_scheduler"
    "|scheduler|opt|optimizer_kwargs|grad_clip",
    *(-1, "nan", "many", [1, 2, 3]),
)


@st.composite
def configs(draw):
    config = dict(optimizer=draw(pick(*FACTORIES, "torch.optim.SGD")), total_steps=8)
    config |= dict(draw(st.lists(SETTINGS, max_size=3)))
    config["optimizer_kwargs"] = dict(draw(st.lists(KWARGS, max_size=1)))
    if draw(pick(False, False, False, True)):
        config.update([draw(MISTAKES)])
    return draw(pick(config, SimpleNamespace(**config)))


def outcome(side, config):
    try:
        return side(config)
    except (TypeError, ValueError) as error:
        return error


def test_the_two_sides_agree_on_results_and_refusals(search, x64):
    """Only the last config of each draw that is followed is compiled, which is most of the cost."""

    @search
    @given(st.lists(configs(), min_size=20, max_size=20))
    def check(drawn):
        followed = []
        for config in drawn:
            sides = outcome(in_optax, config), outcome(in_torch, config)
            assert isinstance(sides[0], Exception) == isinstance(sides[1], Exception), sides
            if not isinstance(sides[0], Exception):
                recipe = read_recipe(config)
                assert read_recipe(recipe) == recipe
                followed.append((recipe["optimizer"], *sides))
        for name, optax_side, torch_side in followed[-1:]:
            travel = torch_travel(*torch_side)
            # These two round to bfloat16 inside a step, and nothing here lifts that.
            bound = {"muon": 2e-2, "adafactor_bv": 1e-3}.get(name, 1e-9)
            gap = np.linalg.norm(optax_travel(*optax_side) - travel)
            assert gap <= bound * np.linalg.norm(travel)

    check()
