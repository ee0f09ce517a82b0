"""A U-Net that predicts a mask and a depth."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from flax import nnx
from torch import Tensor, nn

from ._parts import Batch, Port

CHANNELS = 8


class TorchUnet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 3, padding=1, padding_mode="reflect", bias=False)
        self.bn = nn.BatchNorm2d(CHANNELS)
        self.act = nn.LeakyReLU(0.2)
        self.down = nn.Conv2d(CHANNELS, CHANNELS, 3, stride=2, padding=1)
        self.gn = nn.GroupNorm(2, CHANNELS)
        self.pool = nn.AvgPool2d(3, stride=2, padding=1, count_include_pad=False)
        self.mid = nn.Conv2d(CHANNELS, 12, 3, padding=2, dilation=2)
        self.resize = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.up = nn.ConvTranspose2d(12, CHANNELS, 3, stride=2, padding=1, output_padding=1)
        self.out = nn.Conv2d(2 * CHANNELS, 2, 1)

    def forward(self, images: Tensor) -> Tensor:
        skip = self.act(self.bn(self.stem(images)))
        x = self.pool(F.silu(self.gn(self.down(skip))))
        x = self.up(self.resize(F.relu(self.mid(x))))
        return self.out(torch.cat([skip, x], dim=1))


class LeakyRelu(Port):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.leaky_relu(x) if self.has("leaky_slope") else jax.nn.leaky_relu(x, 0.2)


class Pool(Port):
    def __call__(self, x: jax.Array) -> jax.Array:
        include = self.has("pool_counts_padding")
        return nnx.avg_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)), count_include_pad=include)


class Resize(Port):
    def __call__(self, x: jax.Array) -> jax.Array:
        b, h, w, c = x.shape
        if self.has("half_pixel"):
            return jax.image.resize(x, (b, 2 * h, 2 * w, c), "bilinear")
        rows, columns = (
            np.maximum(0, 1 - abs(np.linspace(0, n - 1, 2 * n)[:, None] - np.arange(n)))
            for n in (h, w)
        )
        return jnp.einsum("ih,jw,bhwc->bijc", rows.astype(x.dtype), columns.astype(x.dtype), x)


class Unet(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        padding: Any = "SAME" if self.has("zero_padding") else "REFLECT"
        self.stem = nnx.Conv(3, CHANNELS, (3, 3), padding=padding, use_bias=False, rngs=rngs)
        momentum = 0.1 if self.has("bn_momentum") else 0.9
        self.bn = nnx.BatchNorm(
            CHANNELS, momentum=momentum, use_running_average=self.has("bn_eval"), rngs=rngs
        )
        self.act = LeakyRelu(fault)
        padding = "SAME" if self.has("same_padding") else 1
        self.down = nnx.Conv(CHANNELS, CHANNELS, (3, 3), strides=2, padding=padding, rngs=rngs)
        groups: Any = {"num_groups": None, "group_size": 2} if self.has("group_size") else {}
        self.gn = nnx.GroupNorm(CHANNELS, **{"num_groups": 2} | groups, epsilon=1e-5, rngs=rngs)
        self.pool = Pool(fault)
        dilation = 1 if self.has("dilation_missing") else 2
        self.mid = nnx.Conv(CHANNELS, 12, (3, 3), kernel_dilation=dilation, rngs=rngs)
        self.resize = Resize(fault)
        padding = [(2, 1) if self.has("transpose_padding") else (1, 2)] * 2
        self.up = nnx.ConvTranspose(
            12, CHANNELS, (3, 3), (2, 2), padding=padding, transpose_kernel=True, rngs=rngs
        )
        self.out = nnx.Conv(2 * CHANNELS, 2, (1, 1), rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        skip = self.act(self.bn(self.stem(images)))
        x = self.pool(jax.nn.silu(self.gn(self.down(skip))))
        x = self.up(self.resize(jax.nn.relu(self.mid(x))))
        return self.out(jnp.concatenate([x, skip] if self.has("skip_order") else [skip, x], -1))


def unet_batch(rng: np.random.Generator) -> Batch:
    return {
        "images": rng.normal(size=(2, 3, 12, 12)),
        "mask": (rng.random((2, 12, 12)) < np.array([0.2, 0.6])[:, None, None]).astype(float),
        "depth": rng.normal(size=(2, 12, 12)),
    }


def torch_unet_loss(model: nn.Module, batch: Batch) -> Tensor:
    logits, depth = model(batch["images"]).unbind(1)
    probs, mask = logits.sigmoid(), batch["mask"]
    dice = (2 * (probs * mask).sum((1, 2)) + 1) / ((probs + mask).sum((1, 2)) + 1)
    return 1 - dice.mean() + F.mse_loss(depth, batch["depth"])


def unet_loss(model: Unet, batch: Batch) -> jax.Array:
    out = model(batch["images"].transpose(0, 2, 3, 1))
    probs, mask = jax.nn.sigmoid(out[..., 0]), batch["mask"]
    axes = None if model.has("dice_over_batch") else (1, 2)
    dice = (2 * (probs * mask).sum(axes) + 1) / ((probs + mask).sum(axes) + 1)
    error = optax.l2_loss if model.has("l2_halved") else optax.squared_error
    return 1 - dice.mean() + error(out[..., 1], batch["depth"]).mean()
