"""The four models, each as the arguments of `compare_models`."""

from typing import Any

import numpy as np
import torch
from flax import nnx

from ._decoder import Decoder, TorchDecoder, decoder_loss, torch_decoder_loss
from ._experts import Experts, TorchExperts, experts_loss, torch_experts_loss
from ._parts import token_batch
from ._unet import TorchUnet, Unet, torch_unet_loss, unet_batch, unet_loss
from ._vit import TorchVit, Vit, torch_vit_loss, vit_batch, vit_loss

MODELS: dict[str, tuple[Any, ...]] = {
    "decoder": (TorchDecoder, Decoder, torch_decoder_loss, decoder_loss, token_batch),
    "experts": (TorchExperts, Experts, torch_experts_loss, experts_loss, token_batch),
    "vit": (TorchVit, Vit, torch_vit_loss, vit_loss, vit_batch),
    "unet": (TorchUnet, Unet, torch_unet_loss, unet_loss, unet_batch),
}


def build(model: str, fault: str | None = None) -> dict[str, Any]:
    """Returns the arguments of `compare_models` for a model, with one fault or none."""
    torch_class, jax_class, torch_loss, jax_loss, make_batch = MODELS[model]
    torch.manual_seed(0)
    return {
        "torch_model": torch_class(),
        "jax_model": nnx.eval_shape(lambda: jax_class(fault, nnx.Rngs(0))),
        "batches": [make_batch(np.random.default_rng(0))],
        "torch_loss": torch_loss,
        "jax_loss": jax_loss,
    }
