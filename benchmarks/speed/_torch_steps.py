"""The steps of `torch_ref`, at the benchmark's options, in the form that suits `torch.compile`.

Compiling a whole step unrolls its loop over the leaves, and takes minutes for each model. So the
maths of one tensor is compiled, once for all sizes. Leaves are flat wherever the maths allows,
options are constants, and what changes between steps is a tensor, so that no step recompiles or
reads a value back to the host. The price is one call from Python for each leaf.

Each step continues from the state of a `torch_ref` optimizer that has taken one step.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def _lion(p: Tensor, g: Tensor, m: Tensor, lr: Tensor) -> None:
    p.sub_(lr * ((0.9 * m + 0.1 * g).sign() + 0.01 * p))
    m.copy_(0.99 * m + 0.01 * g)


def _sophia(p: Tensor, g: Tensor, m: Tensor, h: Tensor, lr: Tensor, debias: Tensor) -> None:
    m.copy_(0.965 * m + 0.035 * g)
    p.sub_(lr * ((debias * m * h.abs().clamp(min=1e-8).rsqrt()).clamp(-0.04, 0.04) + 0.1 * p))


def _sophia_g(p: Tensor, g: Tensor, m: Tensor, h: Tensor, lr: Tensor) -> None:
    m.copy_(0.965 * m + 0.035 * g)
    p.sub_(lr * ((m / (0.04 * 5120 * h.clamp(min=0) + 1e-15)).clamp(-1, 1) + 0.1 * p))


def _adam(p: Tensor, g: Tensor, m: Tensor, v: Tensor, scalars: Tensor) -> None:
    clip, step, eps, decay = scalars
    m.copy_(0.9 * m + 0.1 * (clip * g))
    v.copy_(0.999 * v + 0.001 * (clip * g).square())
    p.sub_(step * m / (v.sqrt() + eps) + decay * p)


def _prodigy_sums(p: Tensor, g: Tensor, s: Tensor, p0: Tensor, d: Tensor) -> tuple[Tensor, Tensor]:
    s.copy_(0.999**0.5 * s + d * d / 1e-6 * g)
    return (g * (p0 - p)).sum(), s.abs().sum()


def _prodigy_descend(p: Tensor, g: Tensor, m: Tensor, v: Tensor, d: Tensor, new_d: Tensor) -> None:
    m.copy_(0.9 * m + 0.1 * d * g)
    v.copy_(0.999 * v + 0.001 * (d * g).square())
    p.sub_(d * m / (v.sqrt() + 1e-8 * new_d))


def _adafactor(p: Tensor, g: Tensor, m: Tensor, stats: list[Tensor], scalars: Tensor) -> None:
    lr, gain = scalars
    if len(stats) == 1:
        u = g * stats[0].lerp_(g.square() + 1e-30, gain).rsqrt()
    else:
        r, c = stats
        j = int(r.shape[1] == 1)
        r.lerp_(g.square().mean(j, keepdim=True) + 1e-30, gain)
        c.lerp_(g.square().mean(1 - j, keepdim=True) + 1e-30, gain)
        u = g * (r / r.mean()).rsqrt() * c.rsqrt()
    m.copy_(m.float().lerp(u.to(m.dtype).float(), 0.1))
    p.sub_(lr * m.to(p.dtype))


def steps(name: str, optimizer: torch.optim.Optimizer, wrap: Wrap) -> Iterator[None]:
    """Take a step at each `next`. `wrap` is applied to the maths of one tensor."""
    group = optimizer.param_groups[0]
    params = group["params"]
    tensors = [(p.detach(), p.grad, optimizer.state[p]) for p in params]
    scalar, lr = params[0].new_tensor, params[0].new_tensor(group["lr"])

    def flat(*keys: str, stride: int = 1) -> list[list[Tensor]]:
        return [
            [x.detach() for x in (p.view(-1)[::stride], g.view(-1)[::stride])]
            + [state[key].view(-1).detach() for key in keys]
            for p, g, state in tensors
        ]

    def over(function: Callable[..., Any], leaves: list[Any]) -> Callable[..., list[Any]]:
        wrapped = wrap(function)
        return lambda *scalars: [wrapped(*leaf, *scalars) for leaf in leaves]

    def shrink(xs: list[Tensor]) -> Tensor:
        return 1 / torch.nn.utils.get_total_norm(xs).clamp(min=1)

    if name.startswith("prodigy"):
        sums = over(_prodigy_sums, flat("s", "p0", stride=group["slice_p"]))
        descend = over(_prodigy_descend, flat("exp_avg", "exp_avg_sq"))
        d, r = scalar(group["d"]), scalar(group["d_numerator"])
        while True:
            progress, size = (torch.stack(xs).sum() for xs in zip(*sums(d), strict=True))
            r = 0.999**0.5 * r + d * d / 1e-6 * progress
            descend(d, d := torch.maximum(d, r / size))
            yield

    if name == "adafactor_bv":
        keys = ("exp_avg_sq", "exp_avg_sq_r", "exp_avg_sq_c")
        leaves = [(p, g, s["exp_avg"], [s[k] for k in keys if k in s]) for p, g, s in tensors]
        run = over(_adafactor, leaves)
    else:
        function, slots = _ELEMENTWISE[name]
        run = over(function, flat(*slots))
    for n in count(2):
        if name == "adafactor_bv":
            run(scalar([group["lr"], max(n**-0.8, 0.001)]))
        elif name == "sophia":
            run(lr, scalar(1 / (1 - 0.965**n)))
        elif name == "xadam":
            run(torch.stack([shrink([g for _, g, _ in tensors]), lr, scalar(1e-8), 0.01 * lr]))
        elif name == "adamw_scale":
            rate, root = lr * shrink([p for p, _, _ in tensors]), (1 - 0.999**n) ** 0.5
            size = rate * root / (1 - 0.9**n)
            run(torch.stack([scalar(1.0), size, scalar(1e-8 * root), 0.01 * rate]))
        else:
            run(lr)
        yield


_ELEMENTWISE: dict[str, tuple[Callable[..., None], list[str]]] = {
    "lion": (_lion, ["exp_avg"]),
    "sophia": (_sophia, ["exp_avg", "hessian"]),
    "sophia_g": (_sophia_g, ["exp_avg", "hessian"]),
    "xadam": (_adam, ["next_m", "next_v"]),
    "adamw_scale": (_adam, ["exp_avg", "exp_avg_sq"]),
}
