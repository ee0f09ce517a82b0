"""A copy of the model that has a checkpoint's weights."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from _optax_ext_common import some
from optax_ext._mapping import bare

from .. import _internals
from .._problems import Problems, refuse
from ._files import read_json, read_weights

# With one of these, making the model would fetch something or run code from elsewhere.
_OUTSIDE = {"auto_map", "quantization_config", "backbone", "architecture"}


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    adapter: str | None = None  # PEFT saves its adapter, and not the frozen weights under it.
    adapter_config: Any = None


def read_model_or_adapter(folder: Path, model: nn.Module | None, problems: Problems) -> Weights:
    """The tensors have the names that they were saved under."""
    configs = getattr(model, "peft_config", {})
    if len(configs) > 1:
        refuse(f"the model has several adapters, {some([*configs])}; pass the live Trainer")
    for name, config in configs.items():
        if (folder / name).is_dir():  # Any adapter but the default one has a folder of its name.
            folder = folder / name
        saved = read_json(folder / "adapter_config.json", problems) or {}
        for key in ("lora_alpha", "alpha_pattern", "use_rslora"):  # Shapes do not show these.
            if key in saved and saved[key] != (own := getattr(config, key, None)):
                problems.append(f"the model has {key}={own!r}, but the run had {saved[key]!r}")
        return Weights(read_weights(folder, problems, adapter=True), name, saved)
    if any(folder.rglob("adapter_config.json")):
        refuse(
            f"{folder} holds a PEFT adapter without its base model. Pass the model that "
            "peft.get_peft_model gave the Trainer, or one made in the same way"
        )
    return Weights(read_weights(folder, problems))


def model_from_config(folder: Path, config: Any) -> nn.Module:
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

    config = without_kernels(config)
    match config:
        case {"architectures": [str(name)]}:
            cls: Any = getattr(transformers, name, None)
        case _:
            cls = None
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        refuse(f"{folder} names none of transformers' own models; pass model")
    if outside := sorted(keys & _OUTSIDE):
        refuse(f"{path} has {some(outside)}, which is not followed here; pass model")
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return cls(cls.config_class.from_dict(config))
    except Exception as error:  # A model checks its config with errors of any class.
        raise ValueError(f"{path} does not give a {cls.__name__} ({error}); pass model") from error


def as_from_pretrained(model: nn.Module, saved: Mapping[str, Tensor], trained: int) -> None:
    """Change a new model as loading would. `trained` counts the parameters in the optimizer."""
    first: dict[int, str] = {}
    for name, param in list(model.named_parameters(remove_duplicate=False)):
        # T5's config always ties the head, but loading unties it if the saved weights differ.
        other = first.setdefault(id(param), name) if name in saved else name
        if other != name and not torch.equal(saved[other], saved[name]):
            module, _, attribute = name.rpartition(".")
            untied = nn.Parameter(torch.empty_like(param), param.requires_grad)
            model.get_submodule(module).register_parameter(attribute, untied)
    # Loading unfreezes what a constructor froze, such as Whisper's table of positions. A run from
    # random weights has it frozen still.
    floats = [x for x in model.parameters() if x.is_floating_point()]
    for param in floats if len(floats) == trained else ():
        param.requires_grad_()


def renamed(weights: Weights, model: nn.Module) -> Weights:
    """With the names of the model's own tensors."""
    saved = {bare(key): x for key, x in weights.tensors.items()}
    if weights.adapter is None:
        saved = by_own_names(saved, model, _tensors(model))
    return weights._replace(tensors=saved)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    held = model.state_dict(keep_vars=True)
    return {bare(name): x for name, x in held.items() if isinstance(x, Tensor)}


def load_weights(
    model: nn.Module, weights: Weights, problems: Problems
) -> tuple[nn.Module, set[int]]:
    """The copy, and the `id` of each of its tensors that is from the checkpoint."""
    held, saved = _tensors(model), weights.tensors
    targets = {bare(name): x for name, x in model.named_buffers()} | held
    if weights.adapter is None:
        saved = _unsaved_tables(model, saved) | saved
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
            if value.requires_grad and _internals.has_hooks(old):
                value.register_hook(lambda _: None)  # The copy lacks the hooks, so mark it.
        new[id(old)] = value
    needed = (name for name, x in held.items() if x.requires_grad or weights.adapter is None)
    if missing := [name for name in needed if id(held[name]) not in new]:
        problems.append(
            f"the model has {some(missing)}, which the checkpoint lacks. If the run trained "
            "weights that it did not save, pass the live Trainer"
        )
    # A safetensors file has no checksum, so this is the only damage to its values that shows.
    trained = (k for k, x in held.items() if x.requires_grad and id(x) in new)
    if broken := [name for name in trained if not new[id(held[name])].isfinite().all()]:
        problems.append(
            f"{some(broken)} has values that are not finite, so the file is damaged or the run "
            "had diverged. Pass an earlier checkpoint"
        )
    if extra := [key for key in saved if key not in targets]:
        problems.append(f"the checkpoint has {some(extra)}, which the model lacks")
    return _internals.with_tensors(model, new), set(map(id, new.values()))


def _unsaved_tables(model: nn.Module, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Marian computes its table of positions when it is loaded, and never saves it."""
    dtype = next((x.dtype for x in saved.values() if x.is_floating_point()), None)
    modules: dict[str, Any] = {f"{bare(name)}.weight": x for name, x in model.named_modules()}
    return {
        key: module.create_weight().to(dtype)
        for key, module in modules.items()
        if hasattr(module, "create_weight") and key not in saved and not module.weight.requires_grad
    }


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


def by_own_names(
    saved: dict[str, Tensor], model: nn.Module, targets: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """transformers saves some models as they were first published: renamed, or in pieces."""
    if not isinstance(model, transformers.PreTrainedModel):
        return saved
    if transformers.__version__.startswith("4."):  # The release to read its own folders with.
        for pattern, new in _internals.checkpoint_renames(model).items():
            saved = {k if k in targets else re.sub(pattern, new, k): x for k, x in saved.items()}
        return saved
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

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
