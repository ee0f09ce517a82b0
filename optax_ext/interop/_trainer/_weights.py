"""A copy of the model that has a checkpoint's weights."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from optax_ext._wording import some

from .. import _internals
from .._mapping import bare
from .._problems import Problems
from ._files import read_json, read_tensors

_ADAPTER_FILE = "adapter_model.safetensors"
# With one of these, making the model would fetch something or run code from elsewhere.
_OUTSIDE = {"auto_map", "quantization_config", "backbone", "architecture"}


class Weights(NamedTuple):
    tensors: dict[str, Tensor]  # By the names that they were saved under.
    adapter: str | None = None  # PEFT saves its adapter, and not the frozen weights under it.


def read_weights(folder: Path, model: nn.Module | None, problems: Problems) -> Weights:
    configs = getattr(model, "peft_config", {})
    adapters = list(configs)
    if len(adapters) > 1:
        problems.append(f"the model has several adapters, {some(adapters)}; pass the live Trainer")
    elif adapters:
        own = folder / adapters[0]  # Any but the default one is saved in a folder of its name.
        path = (own if own.is_dir() else folder) / _ADAPTER_FILE
        _check_adapter(path.with_name("adapter_config.json"), configs[adapters[0]], problems)
        return Weights(read_tensors(path, problems), adapters[0])
    elif any(folder.rglob("adapter_config.json")):
        problems.append(
            f"{folder} holds a PEFT adapter without its base model. Pass the model that "
            "peft.get_peft_model gave the Trainer, or one made in the same way"
        )
    else:
        return Weights(read_tensors(folder / "model.safetensors", problems))
    return Weights({})


def _check_adapter(path: Path, config: Any, problems: Problems) -> None:
    """These options leave no trace in the weights' shapes."""
    saved = read_json(path, problems) or {}
    for key in ("lora_alpha", "alpha_pattern", "use_rslora"):
        if key in saved and saved[key] != (own := getattr(config, key, None)):
            problems.append(f"the model has {key}={own!r}, but the run had {saved[key]!r}")


def model_from_config(folder: Path, problems: Problems) -> nn.Module:
    """One of transformers' own models, on the meta device."""
    path, keys = folder / "config.json", set[str]()

    def without_kernels(value: Any) -> Any:
        """A config can name kernels on the hub, which the model would download and run."""
        if isinstance(value, list):
            return list(map(without_kernels, value))
        if not isinstance(value, dict):
            return value
        keys.update(key for key in value if value[key])
        kept = (key for key in value if "_implementation" not in key and not key.startswith("_"))
        return {key: without_kernels(value[key]) for key in kept}

    config = without_kernels(read_json(path, problems) if path.exists() else {})
    problems.refuse()
    match config:
        case {"architectures": [str(name)]}:
            cls: Any = getattr(transformers, name, None)
        case _:
            cls = None
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        problems.append(f"{folder} names none of transformers' own models; pass model")
    elif outside := sorted(keys & _OUTSIDE):
        problems.append(f"{path} has {some(outside)}, which is not followed here; pass model")
    problems.refuse()
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return cls(cls.config_class.from_dict(config))
    except Exception as error:  # A model checks its config with errors of any class.
        raise ValueError(f"{path} does not give a {cls.__name__} ({error}); pass model") from error


def load_weights(
    model: nn.Module, weights: Weights, problems: Problems
) -> tuple[nn.Module, set[int]]:
    """The copy, and the `id` of each of its tensors that is from the checkpoint."""
    held = model.state_dict(keep_vars=True)
    held = {bare(name): x for name, x in held.items() if isinstance(x, Tensor)}
    targets = {bare(name): x for name, x in model.named_buffers()} | held
    saved = {bare(key): x for key, x in weights.tensors.items()}
    if weights.adapter is None:
        saved = _converted(saved, model, targets)
    else:
        targets |= {bare(key): x for key, x in _adapter_tensors(model, weights.adapter).items()}

    new: dict[int, Tensor] = {}
    for key in (key for key in saved if key in targets):
        old, value = targets[key], saved[key]
        if value.shape != old.shape:
            shapes = f"{tuple(value.shape)} in the checkpoint, but {tuple(old.shape)} in the model"
            problems.append(f"{key} is {shapes}")
        elif id(old) in new and not torch.equal(new[id(old)], value):
            problems.append(f"{key} is tied in the model, but not in the checkpoint")
        if isinstance(old, nn.Parameter):
            value = nn.Parameter(value, old.requires_grad and value.is_floating_point())
        new[id(old)] = value
    needed = (name for name, x in held.items() if x.requires_grad or weights.adapter is None)
    if missing := [name for name in needed if id(held[name]) not in new]:
        remedy = ". PEFT saves only an adapter's own weights; pass the live Trainer"
        problems.append(
            f"the model has {some(missing)}, which the checkpoint lacks"
            + remedy * (weights.adapter is not None)
        )
    if extra := [key for key in saved if key not in targets]:
        problems.append(f"the checkpoint has {some(extra)}, which the model lacks")
    return _internals.with_tensors(model, new), set(map(id, new.values()))


def _adapter_tensors(model: nn.Module, adapter: str) -> dict[str, Tensor]:
    """The model's own tensors, under the names that PEFT saves them by."""
    from peft import get_peft_model_state_dict

    tensors = model.state_dict(keep_vars=True)
    own = get_peft_model_state_dict(model, tensors, adapter, save_embedding_layers=False)
    # A prompt is saved as its encoder's output, which is the weight if that is a plain table.
    encoder = getattr(model, "prompt_encoder", {adapter: nn.Module()})[adapter]
    if len(table := list(encoder.parameters())) == 1:
        own["prompt_embeddings"] = table[0]
    return own


def _converted(
    saved: dict[str, Tensor], model: nn.Module, targets: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """transformers saves some models as they were first published: renamed, or in pieces."""
    if not isinstance(model, transformers.PreTrainedModel):
        return saved
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result, pending = {}, dict[str, Any]()
    for key in sorted(saved, key=loading.dot_natural_key):  # Experts are joined in this order.
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, targets
        )
        if name not in targets or pattern is None:
            result[name if name in targets else key] = saved[key]
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(by_pattern[pattern])
        pending[name].add_tensor(name, key, pattern, saved[key])
    for name, converter in pending.items():
        tensors = converter.convert(name, model=model, config=model.config)
        result |= {key: x[0] if isinstance(x, list) else x for key, x in tensors.items()}
    return result
