"""Each port at a small size, as the arguments of `compare_models`."""

import importlib
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from . import _loading

Arguments = dict[str, Any]
Call = Callable[[Any, Any], Any]
_TOKENS = np.random.default_rng(0).integers(4, 24, (2, 7))


def _arguments(model: Any, converter: Any, x: Any, in_torch: Call, in_jax: Call) -> Arguments:
    """The loss is a mean of sines, so that no two outputs count alike."""

    def loss(call: Call, xp: Any, model: Any, x: Any) -> Any:
        y = call(model, x).reshape(-1)
        return xp.sin(y + xp.arange(len(y))).mean()

    losses = dict(torch_loss=partial(loss, in_torch, torch), jax_loss=partial(loss, in_jax, jnp))
    return dict(torch_model=model, jax_model=converter, batches=[x], **losses)


def _logits(model: Any, tokens: Any) -> Any:
    return model(tokens)["logits"]


def esm2() -> Arguments:
    esm, port = map(importlib.import_module, ("esm", "esm2quinox"))
    original = esm.ESM2(num_layers=2, embed_dim=16, attention_heads=2)
    return _arguments(
        original, port.from_torch, _TOKENS, _logits, lambda m, x: jax.vmap(m)(x).logits
    )


def gpt_neox() -> Arguments:
    import transformers

    pz = importlib.import_module("penzai.pz")
    port = importlib.import_module("penzai.models.transformer.variants.gpt_neox")
    sizes = dict(hidden_size=32, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    original = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=50, **sizes))
    # The converter reads these under the names that transformers 4 gave them.
    transformers.GPTNeoXConfig.rotary_emb_base, transformers.GPTNeoXConfig.rotary_pct = 10000, 0.25

    def convert(model: Any) -> Any:
        model.embed_out = model.get_output_embeddings()
        return pz.freeze_params(port.gpt_neox_from_huggingface_model(model))

    def call(model: Any, x: Any) -> Any:
        return model(pz.nx.wrap(x, "batch", "seq")).unwrap("batch", "seq", "vocabulary")

    return _arguments(original, convert, _TOKENS, _logits, call)


def vision(name: str) -> Arguments:
    eqxvision, torchvision = _loading.eqxvision()
    ports, key, side = eqxvision.models.classification, jax.random.key(0), 32
    if name == "vit":
        sizes: Any = dict(img_size=32, patch_size=8, embed_dim=16, depth=2, num_heads=2)
        original = importlib.import_module("timm.models").VisionTransformer(**sizes, num_classes=5)
        port = ports.vit.VisionTransformer(**sizes, num_classes=5)
    elif name == "squeezenet":
        original, side = torchvision.squeezenet1_1(num_classes=5), 36
        port = ports.squeezenet.squeezenet1_1(num_classes=5)
    elif name == "convnext":
        stages = (8, 12, 1), (12, None, 1)
        original = torchvision.ConvNeXt(
            [torchvision.convnext.CNBlockConfig(*x) for x in stages], num_classes=5
        )
        port = ports.convnext.ConvNeXt(
            [ports.convnext._CNBlockConfig(*x) for x in stages], num_classes=5, key=key
        )
    else:
        sizes = dict(patch_size=[4, 4], embed_dim=8, depths=[2, 1], num_heads=[2, 2], num_classes=5)
        sizes |= dict(window_size=[4, 4], stochastic_depth_prob=0.0)
        theirs, ours = dict(sizes), dict(sizes, key=key)
        if name == "swin_v2":
            swin = torchvision.swin_transformer
            theirs |= dict(block=swin.SwinTransformerBlockV2, downsample_layer=swin.PatchMergingV2)
            ours |= dict(
                block=ports.swin._SwinTransformerBlockV2,
                downsample_layer=ports.swin._PatchMergingV2,
            )
        original, port = torchvision.SwinTransformer(**theirs), ports.swin.SwinTransformer(**ours)

    def convert(model: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), path := f"{folder}/weights.pt")
            return eqxvision.utils.load_torch_weights(port, path)

    def call(model: Any, images: Any) -> Any:
        return jax.vmap(partial(model, key=key), axis_name="batch")(images)

    images = np.random.default_rng(0).normal(size=(2, 3, side, side))
    return _arguments(original, convert, images, lambda model, x: model(x), call)


def _tunix(original: Any, loader: Any, config: Any) -> Arguments:
    def convert(model: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            return loader.create_model_from_safe_tensors(folder, config)

    def call(model: Any, x: Any) -> Any:
        positions = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape)
        return model(x, positions, None, positions[:, :, None] >= positions[:, None, :])[0]

    importlib.import_module("transformers.utils.logging").disable_progress_bar()
    return _arguments(original, convert, _TOKENS, _logits, call)


_DECODER = dict(vocab_size=50, hidden_size=32, intermediate_size=24, num_hidden_layers=2)
_DECODER |= dict(num_attention_heads=4, head_dim=8, num_key_value_heads=2)
_LLAMA_3_2 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
_LLAMA_3_2 |= dict(original_max_position_embeddings=8192)


def llama(theta: int, **scaling: Any) -> Arguments:
    import transformers

    port, loader = _loading.tunix("llama3", "params")
    rope = dict(rope_type="default", rope_theta=theta) | scaling
    config = transformers.LlamaConfig(
        **_DECODER, rms_norm_eps=1e-5, rope_parameters=rope, max_position_embeddings=2**17
    )
    ported = port.ModelConfig(*(2, 50, 32, 24, 4, 8, 2), rope_theta=theta, norm_eps=1e-5)
    return _tunix(transformers.LlamaForCausalLM(config), loader, ported)


def gemma2() -> Arguments:
    import transformers

    port, loader = _loading.tunix("gemma", "params_safetensors")
    options = dict(query_pre_attn_scalar=8, sliding_window=3, attn_implementation="eager")
    original = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**_DECODER, **options))
    kinds = port.AttentionType.LOCAL_SLIDING, port.AttentionType.GLOBAL
    ported = port.ModelConfig(*(2, 50, 32, 24, 4, 8, 2), 30.0, True, True, kinds, 50.0, 3)
    return _tunix(original, loader, ported)


def unet() -> Arguments:
    name = "models.unet_2d_condition"
    theirs, ours, loader = _loading.diffusers(name, f"{name}_flax", "modeling_flax_pytorch_utils")
    sizes: Any = dict(sample_size=4, block_out_channels=(64,), layers_per_block=1)
    sizes |= dict(cross_attention_dim=12, attention_head_dim=2)
    sizes |= dict(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",))
    port, rng = ours.FlaxUNet2DConditionModel(**sizes), np.random.default_rng(0)
    return _arguments(
        theirs.UNet2DConditionModel(**sizes),
        lambda model: loader.convert_pytorch_state_dict_to_flax(model.state_dict(), port),
        (rng.normal(size=(2, 4, 4, 4)), np.array([3, 500]), rng.normal(size=(2, 3, 12))),
        lambda model, x: model(*x).sample,
        lambda params, x: port.apply({"params": params}, *x).sample,
    )


CASES: dict[str, Callable[[], Arguments]] = {
    "esm2quinox, ESM-2": esm2,
    "penzai, GPT-NeoX": gpt_neox,
    "eqxvision, ViT": partial(vision, "vit"),
    "eqxvision, SqueezeNet": partial(vision, "squeezenet"),
    "eqxvision, ConvNeXt": partial(vision, "convnext"),
    "eqxvision, Swin": partial(vision, "swin"),
    "eqxvision, Swin V2": partial(vision, "swin_v2"),
    "tunix, Llama 3": partial(llama, 500_000),
    "tunix, Llama 3 with a rotary base of 1e6": partial(llama, 1_000_000),
    "tunix, Llama 3 with that base and scaling": partial(llama, 1_000_000, **_LLAMA_3_2),
    "tunix, Gemma 2": gemma2,
    "diffusers, UNet": unet,
}
