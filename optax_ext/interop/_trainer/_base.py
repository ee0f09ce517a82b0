"""The model under a PEFT adapter. A checkpoint holds none of its values, and only names it."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import cached_file

from _optax_ext_common import some

from .._problems import Problems
from ._files import read_weights
from ._weights import by_own_names

_REMEDY = (
    "If model is as it was in the run, pass check_base=False. To move the adapter alone, let like "
    "hold only its leaves"
)


class Base(NamedTuple):
    model: nn.Module  # With the adapter.
    stored: Collection[int]  # The `id` of each of its tensors that is from the checkpoint.
    config: dict[str, Any]  # As in adapter_config.json.

    def problems(self, moved: Iterable[Tensor], check_base: bool) -> Iterable[str]:
        """Why some of these tensors of the model may not have the values that the run had."""
        ids = {id(x) for x in moved if not x.is_meta} - set(self.stored)
        held = {k: x for k, x in self.model.state_dict(keep_vars=True).items() if id(x) in ids}
        buffers = [name for name, x in held.items() if not isinstance(x, nn.Parameter)]
        if statistics := list(filter(self._is_running_statistic, buffers)):
            yield (
                f"training changes {some(statistics)}, and PEFT does not save them. Pass the live "
                "Trainer, or buffers={} to leave them out"
            )
        elif check_base and buffers:
            yield f"PEFT does not save {some(buffers)}, which training may change. {_REMEDY}"
        if check_base and (frozen := {k: x for k, x in held.items() if k not in buffers}):
            yield from (f"{reason}. {_REMEDY}" for reason in self._differences(frozen))

    def _is_running_statistic(self, name: str) -> bool:
        module = self.model.get_submodule(name.rpartition(".")[0])
        return getattr(module, "track_running_stats", False)

    def _differences(self, frozen: dict[str, Tensor]) -> Iterable[str]:
        """From the files that the base was loaded from. Nothing is downloaded."""
        if not (name := self.config.get("base_model_name_or_path")):
            yield "the checkpoint names no base model, so the frozen weights cannot be checked"
            return
        unread, revision = Problems(), self.config.get("revision")
        try:
            path = cached_file(name, "config.json", revision=revision, local_files_only=True)
        except OSError:
            path = None
        saved = read_weights(Path(path).parent, unread) if path else {}
        if unread or not saved:
            yield f"the base model {name} cannot be read here, to check the frozen weights against"
            return
        base: Any = getattr(self.model, "get_base_model", lambda: self.model)()
        targets = {
            re.sub(r"\.(base_layer|original_module)(?=\.)", "", key): x
            for key, x in base.state_dict(keep_vars=True).items()
        }
        saved = by_own_names(saved, base, targets)
        same = {id(x) for k, x in targets.items() if k in saved and torch.equal(saved[k].to(x), x)}
        if others := [key for key, x in frozen.items() if id(x) not in same]:
            yield f"the adapter's base is {name}, which lacks the model's values of {some(others)}"
