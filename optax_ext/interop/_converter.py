"""Running a port's own converter on copies of a PyTorch model."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from optax_ext._mapping import Fill, Split, Trace, trace_converter, trees_of

from ._arrays import tensor_problem
from ._describe import check_module, describe


def run_converter(convert: Any, model: nn.Module, split: Split = trees_of) -> tuple[Any, Trace]:
    """The converted model, and where the converter puts each weight."""
    check_module(model)
    tensors: dict[str, Tensor] = dict([*model.named_parameters(), *model.named_buffers()])
    for name, x in model.named_parameters():
        if fault := tensor_problem(x):
            raise ValueError(f"the converter cannot be given {name}, which {fault}")
    specs = [x for x in describe(model, run_norms=False) if x.name == x.first_name]

    def filled(fill: Fill) -> nn.Module:
        # `deepcopy` takes these in place of the originals. It refuses the result of an operation.
        held = (x for module in model.modules() for x in vars(module).values())
        memo = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor)}
        for spec in specs:
            x = tensors[spec.name]
            new = x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            if (values := fill(spec)) is not None:
                new.view(-1).copy_(torch.as_tensor(values, device="cpu"))
            memo[id(x)] = new if spec.is_buffer else nn.Parameter(new, x.requires_grad)
        return copy.deepcopy(model, memo)

    return trace_converter(convert, specs, filled, split)
