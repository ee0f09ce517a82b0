"""The figures of a run, and their verdicts against the targets."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks._optimizers import MATCHES
from benchmarks.speed._timing import Figures

ADD_TRAFFIC = 12  # Bytes per parameter of θ ← θ + g.
FLOOR = "step / floor (stretch)"


@dataclass
class Result:
    """One optimizer's contenders on one model."""

    model: str
    optimizer: str
    parameters: int
    leaves: int
    largest_leaf: int
    contenders: dict[str, Figures]

    @property
    def bandwidth(self) -> float:
        """Bytes a second, of the faster framework's in-place add."""
        seconds = min(x.seconds for name, x in self.contenders.items() if name.startswith("add"))
        return ADD_TRAFFIC * self.parameters / seconds

    @property
    def floor(self) -> float | None:
        """The seconds that the least memory traffic of a step takes at that bandwidth."""
        traffic = MATCHES[self.optimizer].traffic
        return None if traffic is None else traffic * self.parameters / self.bandwidth


class Verdict(NamedTuple):
    model: str
    optimizer: str
    target: str
    value: float
    limit: float

    @property
    def met(self) -> bool:
        return self.value <= self.limit


def verdicts(results: list[Result], same_device: bool) -> list[Verdict]:
    """Every target that the results bear on. Times on two devices are not compared."""
    base = {result.optimizer: result for result in results if result.model == "base"}
    return [
        Verdict(result.model, result.optimizer, target, value, limit)
        for result in results
        for target, (value, limit) in _targets(result, base, same_device).items()
    ]


def _targets(
    result: Result, base: dict[str, Result], same_device: bool
) -> dict[str, tuple[float, float]]:
    ours, stock = result.contenders["ours"], result.contenders["stock"]
    found = {"step / stock": (ours.seconds / stock.seconds, MATCHES[result.optimizer].ratio or 1)}
    # With many small leaves, steps are bound by the cost of each call and not by memory.
    streaming = result.model != "many"
    for peer, limit in {"torch.compile": 1.0, "fused AdamW": 1.3}.items():
        if same_device and peer in result.contenders and (streaming or peer != "torch.compile"):
            found[f"step / {peer}"] = (ours.seconds / result.contenders[peer].seconds, limit)
    if result.optimizer.startswith("torch_optim."):
        return found

    allowed = max(0.5, 4 * result.largest_leaf / result.parameters)
    found["temporary B/param"] = ((ours.temporary_bytes or 0) / result.parameters, allowed)
    if result.model != "large" and ours.compile_seconds and stock.compile_seconds:
        found["compile / stock"] = (ours.compile_seconds / stock.compile_seconds, 1.0)
    if result.model == "large" and (small := base.get(result.optimizer)):
        growth = ours.seconds / small.contenders["ours"].seconds
        found["time per param / base"] = (growth * small.parameters / result.parameters, 1.2)
    if streaming and result.floor:
        found[FLOOR] = (ours.seconds / result.floor, 1.3)
    return found
