"""What ``state_dtype: 8bit`` means in PyTorch, where only torchao's Adam and AdamW have it."""

from typing import Any

from torch.optim import Optimizer

HAVE_EIGHT_BITS = ("adam", "adamw")
EIGHT_BIT_NAMES = {
    "adamw_torch_8bit": "adamw",
    "torchao.optim.adamw8bit": "adamw",
    "torchao.optim.adam8bit": "adam",
}


def is_eight_bit(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "8bit"


def eight_bit_adam(name: str, groups: list[dict[str, Any]], options: dict[str, Any]) -> Optimizer:
    """torchao's optimizer, from the arguments of the ``torch.optim`` class of that name."""
    for key in ("amsgrad", "maximize"):
        if options.get(key):
            raise ValueError(f"{key} must be false with state_dtype 8bit, since torchao lacks it")
    try:
        from torchao.optim import Adam8bit, AdamW8bit
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "state_dtype 8bit needs torchao: pip install torchao", name="torchao"
        ) from error
    own = {key: options[key] for key in ("lr", "betas", "eps", "weight_decay") if key in options}
    if name == "adam" and options.get("decoupled_weight_decay"):
        return AdamW8bit(groups, **{"weight_decay": 0.0} | own)
    return (AdamW8bit if name == "adamw" else Adam8bit)(groups, **own)
