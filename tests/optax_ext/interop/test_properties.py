"""A run that nobody chose is exact there and back, or is refused with every object unchanged."""

import inspect
import warnings
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import torch
from hypothesis import event, given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler as lr

from benchmarks.optimizer_table import TABLE, in_train_mode
from optax_ext import interop
from tests.optax_ext.interop import setups, small
from tests.optax_ext.interop.network import error, snapshot, weights

FLAG = st.booleans()
DTYPES = st.sampled_from([torch.float64, torch.float32, torch.bfloat16])
# An optimizer gets those of these options that its class takes.
OPTIONS = dict(
    **dict.fromkeys(["amsgrad", "maximize", "centered", "decoupled_weight_decay"], FLAG),
    **dict.fromkeys(["caution", "legacy", "compound", "with_radam", "use_bias_correction"], FLAG),
    **dict.fromkeys(["weight_decay", "weight_decay_rate"], st.sampled_from([0.0, 0.1])),
    momentum=st.sampled_from([0.5, 0.9]),
    nesterov=FLAG,
    relative_step=st.just(False),  # Since a rate is given.
    scale_parameter=FLAG,
    slice_p=st.integers(1, 3),
    d0=st.just(1e-2),
    layouts=st.just("oi..."),
    ns_dtype=st.just("float32"),
    normuon_beta=st.sampled_from([None, 0.9]),
    min_dim_size_to_factor=st.sampled_from([2, 16]),
)
SCHEDULERS = {
    "none": lambda optimizer: None,
    "exponential": partial(lr.ExponentialLR, gamma=0.9),
    "steps": partial(lr.MultiStepLR, milestones=[2.0, 5.0], gamma=0.5),
    "restarts": partial(lr.CosineAnnealingWarmRestarts, T_0=3, T_mult=2),
    "warm cosine": setups.warm_cosine,
    "one cycle": partial(lr.OneCycleLR, max_lr=0.02, total_steps=20, cycle_momentum=False),
}
KNOWN_REFUSALS = ("one estimate for all groups", "mixes dtypes", "nesterov=False in bfloat16")


class Draw(NamedTuple):
    name: str
    options: dict
    dtypes: tuple
    strided: bool
    second_group: dict | None
    scheduler: str
    every: int
    step: int

    def make(self, seed):
        is_matrix = TABLE[self.name].matrices_only
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            first = nn.Linear(4, 5, bias=False) if is_matrix else nn.Conv2d(2, 4, 3)
            layers = first, nn.Linear(4, 3, bias=not is_matrix)
        model = nn.Sequential(*map(nn.Module.to, layers, self.dtypes))
        if self.strided:
            model.to(memory_format=torch.channels_last)
            model[1].weight.data = model[1].weight.data.T.contiguous().T
        groups = [{"params": list(model.parameters())}]
        if self.second_group is not None:
            groups = [{"params": list(layer.parameters())} for layer in model]
            groups[1] |= self.second_group
        rate = 1.0 if self.name == "prodigy" else 0.01
        optimizer = in_train_mode(TABLE[self.name].torch_class(groups, lr=rate, **self.options))
        return model, optimizer, SCHEDULERS[self.scheduler](optimizer)

    def train(self, objects, steps):
        small.train(*objects, steps, every=self.every)


@st.composite
def draws(draw):
    name = draw(st.sampled_from(list(TABLE)))
    accepted = inspect.signature(TABLE[name].torch_class).parameters
    options = {key: draw(values) for key, values in OPTIONS.items() if key in accepted}
    if kernel := draw(st.sampled_from([None, *(k for k in ("foreach", "fused") if k in accepted)])):
        options[kernel] = True
    dtype = draw(DTYPES)
    seconds = [None, {}, {"weight_decay": 0.0}] + [{"lr": 0.004}, {"eps": 1e-5}] * (
        "eps" in accepted
    )
    return Draw(
        name,
        options,
        dtypes=(dtype, draw(st.just(dtype) | DTYPES)),
        strided=draw(FLAG),
        second_group=draw(st.sampled_from(seconds[: 4 if "adafactor" in name else None])),
        scheduler=draw(st.sampled_from(list(SCHEDULERS))),
        every=draw(st.sampled_from([1, 1, 3])),
        step=draw(st.integers(0, 8)),
    )


def flax_like(model):
    def leaves(layer):
        kernel = (*layer.weight.shape[2:], *layer.weight.shape[1::-1])
        return {"kernel": kernel} | ({} if layer.bias is None else {"bias": kernel[-1:]})

    return [small.shapes(**leaves(layer)) for layer in model]


def check(draw):
    stayed, back = draw.make(seed=0), draw.make(seed=1)
    if draw.name == "prodigy" and "lr" in (draw.second_group or {}):
        draw = draw._replace(step=0)  # PyTorch cannot step it either.
    draw.train(stayed, range(draw.step))
    before, start = snapshot(*stayed), weights(stayed[0], float)
    timing = dict(scheduler=stayed[2], steps_per_epoch=draw.every, step=draw.step)
    try:
        run = interop.to_optax(*stayed[:2], like=flax_like(stayed[0]), **timing)
    except ValueError as refusal:
        event("refused")
        assert any(cause in str(refusal) for cause in KNOWN_REFUSALS), refusal  # noqa: PT017
        assert snapshot(*stayed) == before
        return
    event("moved")
    assert snapshot(*stayed) == before

    interop.to_torch(
        run.params,
        run.opt_state,
        *back[:2],
        scheduler=back[2],
        steps_per_epoch=draw.every,
        tx=run.tx,
    )
    later = range(draw.step, draw.step + 3)
    for objects in (stayed, back):
        draw.train(objects, later)
    is_double = draw.dtypes == (torch.float64, torch.float64)
    has_scalars = draw.name.startswith(("prodigy", "schedule_free")) or draw.options.get("compound")
    if not is_double and has_scalars:
        # Their Python scalars go through float32, and a bfloat16 weight may then round another way.
        assert error(weights(back[0], float), weights(stayed[0], float), start) < 1e-2
    else:
        assert snapshot(back[0], None) == snapshot(stayed[0], None)

    if is_double:
        moved = {
            f"{index}.{'weight' if key == 'kernel' else key}": np.asarray(leaf)
            for index, layer in enumerate(small.go_on(run, later)[0])
            for key, leaf in layer.items()
        }
        moved = {k: x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T for k, x in moved.items()}
        assert error(moved, weights(stayed[0]), start) <= TABLE[draw.name].tolerance


def test_a_drawn_run_is_exact_there_and_back_or_refused(search):
    @search
    @given(draws())
    def each(draw):
        with jax.enable_x64(True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
            check(draw)

    each()
