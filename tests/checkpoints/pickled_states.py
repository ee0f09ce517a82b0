"""Optax states as a release pickled them, and a run of bfloat16 weights as it saved one.

`record.py` runs this module on a release's code, and the tests run it on today's. So it uses only
calls that both have, and nothing else from `tests`.
"""

import io
import pickle
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import optim
from torch.optim import lr_scheduler

import optax_ext
import torch_ref
from optax_ext import interop, torch_optim
from tests.checkpoints import FORMAT_1

RATE = 0.05
SHAPES = {"a": (4, 8), "b": (16, 17), "c": (4, 8), "d": (16, 17), "e": (3, 5)}  # Two packs.


def _weights(shape, seed):
    return np.sin(seed + 1.7 * np.arange(np.prod(shape))).reshape(shape)


def _gradient(params):
    return jax.tree.map(lambda p: jnp.sin(3 * p) + p / 2, params)


def train(tx, params, state, steps=4):
    """The metric stands still, so a plateau cuts the rate."""

    @jax.jit
    def step(params, state):
        wide = jax.tree.map(lambda p: p.astype(float), params)
        grads = jax.tree.map(lambda g, p: g.astype(p.dtype), _gradient(wide), params)
        updates, state = tx.update(grads, state, params, grad_fn=_gradient, value=1.0)
        return optax.apply_updates(params, updates), state

    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def _begun_in_jax(make, dtype="float64", shapes=SHAPES):
    def case(**options):
        params = {k: jnp.asarray(_weights(s, ord(k)), dtype) for k, s in shapes.items()}
        tx = optax.with_extra_args_support(make(**options))
        return tx, params, None

    return case


def _layer(seed=0, dtype=torch.float64):
    layer = torch.nn.Linear(3, 4, dtype=dtype)
    for p in layer.parameters():
        p.data = torch.tensor(_weights(p.shape, seed + p.ndim), dtype=dtype)
    return layer


def _groups(layer, **bias):
    return [{"params": [layer.weight]}, {"params": [layer.bias], **bias}]


def _moved(optimizer, scheduler=None, steps_per_epoch=1, **bias):
    def case():
        layer = _layer()
        built = optimizer(_groups(layer, **bias) if bias else layer.parameters(), lr=0.01)
        like = {"kernel": jnp.zeros((3, 4)), "bias": jnp.zeros(4)}
        timing = (
            dict(scheduler=scheduler(built), steps_per_epoch=steps_per_epoch) if scheduler else {}
        )
        run = interop.to_optax(layer, built, like=like, trial=False, **timing)
        return run.tx, run.params, run.opt_state

    return case


def _ours(name, **fixed):
    return lambda **options: getattr(optax_ext, name)(RATE, **fixed, **options)


def _twin(name, **fixed):
    return lambda **options: getattr(torch_optim, name)(RATE, **fixed, **options)


OURS = {
    "adafactor_bv": _ours("adafactor_bv", min_dim_size_to_factor=16),
    "adamw_scale": _ours("adamw_scale"),
    "lion": _ours("lion", weight_decay=0.1),
    "prodigy": _ours("prodigy", d0=0.1),
    "prodigy-sliced": _ours("prodigy", d0=0.1, slice_p=3),
    "sophia": _ours("sophia"),
    "sophia_g": _ours("sophia_g"),
    "xadam": _ours("xadam"),
}
_TWINS = {
    **{
        name: _twin(name)
        for name in (
            "adadelta",
            "adafactor",
            "adagrad",
            "adamax",
            "adamw",
            "muon",
            "nadam",
            "radam",
        )
    },
    "adam": _twin("adam", amsgrad=True),
    "rmsprop": _twin("rmsprop", momentum=0.5, centered=True),
    "sgd": _twin("sgd", momentum=0.9),
    "huggingface.adafactor": lambda: optax_ext.huggingface.adafactor(RATE, b1=0.9),
}
_xadam, _adam = OURS["xadam"], _TWINS["adam"]
_WRAPPED = {
    "sam": lambda: optax_ext.sam(_xadam()),
    "in_layout": lambda: optax_ext.in_layout(_xadam(), partial(jax.tree.map, jnp.transpose)),
    "scale_by_lion": lambda: optax.chain(optax_ext.scale_by_lion(), optax.scale(-RATE)),
    "clipped": lambda: optax.chain(torch_optim.clip_grad_norm(1.0), _adam()),
    "plateau": lambda: torch_optim.reduce_lr_on_plateau(
        torch_optim.adam, RATE, factor=0.5, patience=0, cooldown=2
    ),
    "get_optimizer": lambda: optax_ext.get_optimizer({"optimizer": "adamw_scale"}),
    "huggingface.get_optimizer": lambda: optax_ext.huggingface.get_optimizer(
        {"learning_rate": RATE}, total_steps=12
    ),
}
_sgd = partial(optim.SGD, momentum=0.9)
_decay = partial(lr_scheduler.ExponentialLR, gamma=0.9)

# Each gives a transformation, parameters, and a first state unless `tx.init` makes that.
CASES = {
    **{name: _begun_in_jax(make) for name, make in (OURS | _TWINS | _WRAPPED).items()},
    **{
        f"{name}-packed": _begun_in_jax(partial((OURS | _TWINS)[name], pack=True))
        for name in ("adafactor_bv", "prodigy-sliced", "sophia_g", "adamw")
    },
    **{f"{name}-bfloat16": _begun_in_jax(make, "bfloat16") for name, make in OURS.items()},
    "lion-float16": _begun_in_jax(OURS["lion"], "float16"),
    "adamw-bfloat16": _begun_in_jax(_TWINS["adamw"], "bfloat16"),
    "master_weights": _begun_in_jax(lambda: optax_ext.master_weights(_xadam()), "float16"),
    "per_layer": _begun_in_jax(
        lambda: optax_ext.per_layer(torch_optim.adafactor(RATE), {"a": 0}),
        shapes={"a": (2, 4, 3), "b": (3, 5)},
    ),
    "moved-one_group": _moved(optim.AdamW),
    "moved-masked_groups": _moved(optim.AdamW, weight_decay=0.0),
    "moved-partitioned_groups": _moved(optim.Adamax, lr=0.02),
    "moved-in_layout": _moved(optim.Adafactor),
    "moved-schedule_on_sgd": _moved(_sgd, _decay),
    "moved-cycled_momentum": _moved(
        _sgd, partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20)
    ),
    "moved-by_epoch": _moved(optim.RAdam, _decay, steps_per_epoch=3),
    "moved-by_epoch_in_groups": _moved(_sgd, _decay, steps_per_epoch=3, lr=0.02),
    "moved-plateau": _moved(
        optim.Adam, partial(lr_scheduler.ReduceLROnPlateau, patience=0, cooldown=2), lr=0.02
    ),
    "moved-one_norm": _moved(torch_ref.XAdam, lr=0.02),
}
RELEASES = {
    "7078e8c": [*CASES],
    # Adamax and RAdam had Adam's class, and `ScheduledState` was in another module.
    "07ca6fd": [
        "adamax",
        "radam",
        "moved-partitioned_groups",
        "moved-schedule_on_sgd",
        "moved-cycled_momentum",
        "moved-by_epoch",
        "moved-by_epoch_in_groups",
    ],
}
HALF_RUN = FORMAT_1 / "7078e8c" / "bfloat16_run.zip"


def path(commit, name):
    return FORMAT_1 / commit / f"{name}.pickle"


def by_key(tree):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def contents(name):
    tx, params, state = CASES[name]()
    params, state = train(tx, params, jax.jit(tx.init)(params) if state is None else state)
    if name.startswith("sophia"):
        state = optax_ext.update_hessian(state, jax.tree.map(lambda p: 9 * p * p, params))
    later = train(tx, params, state)[0]
    # As NumPy's arrays, because a pickle of JAX's names that version's private functions.
    saved = dict(params=params, state=state, leaves=by_key(state), later=later)
    return pickle.dumps(jax.device_get(saved), protocol=4)


def half_run():
    """Our own optimizers in each way that a description names one, and a twin beside them."""
    layers = torch.nn.ModuleList(_layer(seed, torch.bfloat16) for seed in range(9))
    weights = (layer.parameters() for layer in layers)
    optimizers = [
        torch_ref.Lion(next(weights), RATE),
        torch_ref.Lion(next(weights), RATE),
        torch_ref.Prodigy(next(weights), d0=RATE),
        torch_ref.XAdam(next(weights), RATE, t_total=20, warmup=0.2),
        torch_ref.AdamWScale(next(weights), RATE),
        torch_ref.AdafactorBigVision(next(weights), RATE),
        torch_ref.Sophia(next(weights), RATE),
        torch_ref.SophiaG(next(weights), RATE),
        optim.AdamW(next(weights), RATE),
    ]
    schedulers = [None] * len(optimizers)
    schedulers[1] = lr_scheduler.OneCycleLR(optimizers[1], 0.2, total_steps=20)
    schedulers[2] = lr_scheduler.ReduceLROnPlateau(optimizers[2])
    schedulers[3] = _decay(optimizers[3])
    run = interop.to_optax(layers, optimizers, scheduler=schedulers, steps_per_epoch=1)
    later, archive = train(run.tx, run.params, run.opt_state)[0], io.BytesIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file,
    ):
        run.save(folder)
        for entry in sorted(Path(folder).rglob("*")):
            file.write(entry, Path("run", entry.relative_to(folder)))
        file.writestr("later", b"".join(x.tobytes() for x in jax.tree.leaves(later)))
    return archive.getvalue()
