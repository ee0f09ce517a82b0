"""A convolutional network with BatchNorm, in NNX, Linen and Equinox."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(2, 4, 3, stride=2, padding=1)
        self.bn = nn.BatchNorm2d(4)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.conv2 = nn.Conv2d(4, 6, 3, padding=1, bias=False)
        self.act = nn.ReLU(inplace=True)
        self.drop = nn.Dropout(0.2)
        self.fc = nn.Linear(6 * 3 * 3, 5)

    def forward(self, x):
        x = self.pool(functional.silu(self.bn(self.conv1(x))))
        return self.fc(self.drop(self.act(self.conv2(x)).flatten(1)))


def arguments(model, logits, faults, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    net = Net()
    if "kink" in faults:  # A pruned filter gives inputs of exactly 0.
        net.conv2.weight.data[0] = 0

    def jax_loss(model, batch):
        out, state = logits(model, batch[0])
        targets = jax.nn.one_hot(batch[1], 5)
        targets = targets if "smoothing" in faults else optax.smooth_labels(targets, 0.1)
        out = jax.nn.softmax(out) if "softmax" in faults else out
        loss = optax.softmax_cross_entropy(out, targets).mean()
        return loss if state is None else (loss, state)

    return dict(
        torch_model=net,
        jax_model=model,
        batches=[(rng.normal(size=(4, 2, 12, 12)).astype("float32"), rng.integers(0, 5, 4))],
        torch_loss=lambda net, b: functional.cross_entropy(net(b[0]), b[1], label_smoothing=0.1),
        jax_loss=jax_loss,
    )


def momentum(faults):
    return 0.1 if "momentum copied" in faults else 0.99 if "momentum default" in faults else 0.9


def after_norm(x, conv2, drop, faults):
    """The middle of both Flax ports, with the channels last."""
    x = jax.nn.relu(x) if "activation" in faults else jax.nn.silu(x)
    x = linen.max_pool(x, (3, 3), (2, 2), "SAME" if "pool" in faults else ((1, 1), (1, 1)))
    x = jnp.maximum(conv2(x), 0) if "kink" in faults else jax.nn.relu(conv2(x))
    x = x if "flatten" in faults else x.transpose(0, 3, 1, 2)
    return drop(x.reshape(len(x), -1))


class NnxNet(nnx.Module):
    def __init__(self, faults, rngs):
        self.faults = faults
        padding = "SAME" if "padding" in faults else 1
        self.conv1 = nnx.Conv(2, 4, (3, 3), 2, padding=padding, rngs=rngs)
        self.bn = nnx.BatchNorm(
            4,
            momentum=momentum(faults),
            epsilon=1e-3 if "eps" in faults else 1e-5,
            use_running_average="frozen statistics" in faults,
            rngs=rngs,
        )
        padding = "CIRCULAR" if "circular" in faults else "SAME"
        self.conv2 = nnx.Conv(4, 6, (3, 3), padding=padding, use_bias=False, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.fc = nnx.Linear(54, 5, rngs=rngs)

    def __call__(self, x):
        x = self.bn(self.conv1(x.transpose(0, 2, 3, 1)))
        return self.fc(after_norm(x, self.conv2, self.drop, self.faults))


def nnx_port(*faults, seed=0):
    model = nnx.eval_shape(lambda: NnxNet(faults, nnx.Rngs(seed)))
    model.drop.rngs = nnx.Rngs(seed).dropout
    return arguments(model, lambda model, x: (model(x), None), faults, seed)


class LinenNet(linen.Module):
    faults: tuple

    @linen.compact
    def __call__(self, x):
        padding = "SAME" if "padding" in self.faults else 1
        x = linen.Conv(4, (3, 3), 2, padding, name="conv1")(x.transpose(0, 2, 3, 1))
        x = linen.BatchNorm(False, momentum=momentum(self.faults), dtype=jnp.float32, name="bn")(x)
        conv2 = linen.Conv(6, (3, 3), use_bias=False, name="conv2")
        x = after_norm(x, conv2, linen.Dropout(0.2, deterministic=False), self.faults)
        return linen.Dense(5, name="fc")(x)


def linen_port(*faults, seed=0):
    net, key = LinenNet(faults), jax.random.key(seed)

    def logits(variables, x):
        return net.apply(variables, x, mutable="batch_stats", rngs={"dropout": key})

    return arguments(jax.eval_shape(net.init, key, jnp.zeros((1, 2, 12, 12))), logits, faults, seed)


class EquinoxNet(eqx.Module):
    conv1: eqx.nn.Conv2d
    bn: eqx.nn.BatchNorm
    pool: eqx.nn.Pool
    conv2: eqx.nn.Conv2d
    drop: eqx.nn.Dropout
    fc: eqx.nn.Linear

    def __init__(self, faults, key):
        self.conv1 = eqx.nn.Conv2d(2, 4, 3, 2, "SAME" if "padding" in faults else 1, key=key)
        self.bn = eqx.nn.BatchNorm(4, "batch", momentum=momentum(faults), mode="batch")
        self.pool = (eqx.nn.AvgPool2d if "average" in faults else eqx.nn.MaxPool2d)(3, 2, 1)
        self.conv2 = eqx.nn.Conv2d(4, 6, 3, padding=1, use_bias=False, key=key)
        self.drop = eqx.nn.Dropout(0.2)
        self.fc = eqx.nn.Linear(54, 5, key=key)

    def __call__(self, x, state):
        x, state = self.bn(self.conv1(x), state)
        x = jax.nn.relu(self.conv2(self.pool(jax.nn.silu(x))))
        return self.fc(self.drop(x.ravel(), key=jax.random.key(0))), state


def equinox_port(*faults, seed=0):
    def logits(both, x):
        return jax.vmap(both[0], (0, None), (0, None), axis_name="batch")(x, both[1])

    both = eqx.nn.make_with_state(EquinoxNet)(faults, jax.random.key(seed))
    return arguments(both, logits, faults, seed)
