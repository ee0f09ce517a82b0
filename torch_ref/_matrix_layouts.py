"""Which axes of a parameter are inputs and outputs, by the class of its layer."""

from torch import nn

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
    known: dict[str, str | None] = {}
    for module in model.modules():
        for key, param in module.named_parameters(recurse=False):
            if "weight" in key and known.get(names[param]) != ADAMW:  # A tied embedding stays so.
                known[names[param]] = _layout(module)
    shapes = {name: tuple(param.shape) for param, name in names.items() if param.requires_grad}
    frozen = [name for name in names.values() if name not in shapes]
    return choose_layouts(shapes, known, checked_layouts(layouts), {}, frozen)


def _layout(module: nn.Module) -> str | None:
    if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
        return "io"  # GPT-2's linear layer.
    return next((x for classes, x in _LAYOUTS.items() if isinstance(module, classes)), None)
