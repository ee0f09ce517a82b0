"""Which axes of a parameter are inputs and outputs, by the class of its layer."""

from collections import defaultdict

from torch import nn

from _optax_ext_common import packages_of
from _optax_ext_common.layouts import ADAMW, Layouts, checked_layouts, choose_layouts

_LAYOUTS = {
    (nn.Embedding, nn.EmbeddingBag): ADAMW,
    (nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase): "oi",
    (nn.Conv1d, nn.Conv2d, nn.Conv3d): "oi...",
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): "ioi...",
}


def muon_layouts(model: nn.Module, layouts: Layouts = None) -> dict[str, str]:
    """What :class:`Muon` does with each trainable parameter, given the same ``layouts``.

    Args:
        model: The module to train.
        layouts: Overrides the choice. It maps names or glob patterns to ``"adamw"`` or a layout,
            and the first match holds. In a layout, the letter before ``...`` repeats as needed.

    Returns:
        For each name, ``"adamw"``, or Muon's layout. That has a letter for each axis: ``o`` for
        outputs, ``i`` for inputs, and ``b`` for separate matrices such as experts.

    Raises:
        ValueError: If a parameter's axes or the last layer cannot be told. It says what to pass.

    >>> import torch_ref
    >>> model = nn.Sequential(nn.Conv1d(4, 8, 3, bias=False), nn.Linear(8, 2))
    >>> torch_ref.muon_layouts(model, {"1.*": "adamw"})
    {'0.weight': 'oii', '1.weight': 'adamw', '1.bias': 'adamw'}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    names = {param: name for name, param in model.named_parameters()}
    uses = defaultdict(list)
    for module in model.modules():
        for key, param in module.named_parameters(recurse=False):
            uses[names[param]].append(_layout(module, key))
    known = {name: ADAMW if ADAMW in x else x[-1] for name, x in uses.items()}
    is_tied = any(ADAMW in x and "oi" in x for x in uses.values())
    shapes = {name: tuple(param.shape) for param, name in names.items()}
    frozen = dict.fromkeys(name for param, name in names.items() if not param.requires_grad)
    return choose_layouts(shapes, known, checked_layouts(layouts), {}, frozen, is_tied)


def _layout(module: nn.Module, key: str) -> str | None:
    if "transformers" in packages_of(module):
        kind = type(module).__name__
        if key == "weight" and kind == "Conv1D":  # GPT-2's linear layer.
            return "io"
        if key == "weight" and kind.lower().endswith("topkrouter"):
            return "oi"
        if key.endswith("_proj") and hasattr(module, "is_transposed"):  # Experts.
            return "bio" if module.is_transposed else "boi"
    layouts = (x for classes, x in _LAYOUTS.items() if isinstance(module, classes))
    return next(layouts, None) if "weight" in key else None
