"""A run's figures as the tables of the performance page. One that misses its target is bold."""

import math
from collections.abc import Callable, Mapping
from statistics import median

from benchmarks._markdown import table
from benchmarks._optimizers import MATCHES
from benchmarks.optimizer_table import TABLE
from benchmarks.speed._sources import FOR_MATRICES, SOURCES
from benchmarks.timing import ADD_TRAFFIC, GROWTH, MATRICES, Figures, Model

Part = Mapping[str, Mapping[str, Figures]]  # By optimizer, then by contender.

PACKED_STEP, PACKED_COMPILE, UNPACKED_COMPILE = 0.45, 0.3, 0.9
MOST_GROWTH, OVER_FUSED, OVER_NEAREST = 5.0, 1.3, 2.0
MUON_COMPILE = 0.5
BYTES = {"float32": 4, "bfloat16": 2}


def _judged(value: float, target: float) -> str:
    return f"{value:.2f}" if round(value, 2) <= target else f"**{value:.2f}**"


def _ms(figures: Figures) -> str:
    return f"{1e3 * figures.seconds:.1f}"


def _compile(figures: Figures) -> float:
    assert figures.compile_seconds is not None
    return figures.compile_seconds


def _temporary(figures: Figures) -> int:
    assert figures.temporary_bytes is not None
    return figures.temporary_bytes


def _size(model: Model) -> int:
    return sum(map(math.prod, model.shapes))


def _label(name: str) -> str:
    return "`prodigy(slice_p=11)`" if name == "prodigy_slice_11" else f"`{name}`"


def _stock(name: str) -> str:
    return ", ".join(f"`{part}`" for part in MATCHES[name].stock_name.split(" + "))


def _class(name: str) -> str:
    return f"`{TABLE[name].torch_name.removeprefix('torch_ref.')}`"


def _over_stock(name: str, x: Mapping[str, Figures]) -> list[str]:
    target = MATCHES[name].ratio or 1.0
    ratio = _judged(x["ours"].seconds / x["stock"].seconds, target)
    return [_label(name), _stock(name), _ms(x["ours"]), ratio, str(target)]


def _own(part: Part, model: Model) -> str:
    part = {name: x for name, x in part.items() if MATCHES[name].reference}
    header = ["Optimizer", "Stock Optax", "ms", "Over stock", "Target", "Over the floor"]
    header += ["Compile time over stock", "Temporary bytes per parameter, and stock's"]
    compiled = any("torch.compile" in x for x in part.values())
    rows = []
    for name, x in part.items():
        ours, floor = x["ours"], x["add"].seconds * (MATCHES[name].traffic or 0) / ADD_TRAFFIC
        memory = ", ".join(f"{_temporary(x[key]) / _size(model):.2f}" for key in ("ours", "stock"))
        ratios = ours.seconds / floor, _compile(ours) / _compile(x["stock"])
        rows.append([*_over_stock(name, x), *(f"{ratio:.2f}" for ratio in ratios), memory])
        if compiled:
            rows[-1].append(f"{ours.seconds / x['torch.compile'].seconds:.2f}")
    return table(header + ["Over `torch.compile`"] * compiled, rows) if rows else ""


def _twins(part: Part) -> str:
    rows = []
    for name, x in part.items():
        if not MATCHES[name].reference:
            rows.append(_over_stock(name, x))
        if "fused" in x:
            ratio = _judged(x["ours"].seconds / x["fused"].seconds, OVER_FUSED)
            rows.append([_label(name), "PyTorch's, fused", _ms(x["ours"]), ratio, str(OVER_FUSED)])
    return table(["Twin", "Peer", "ms", "Over the peer", "Target"], rows) if rows else ""


def _matrices(parts: Mapping[str, Part]) -> str:
    header = ["Ours", "Peer", "Model", "Ours, ms", "Over the peer", "Target"]
    rows = []

    def add(ours: str, peer: str, model: str, own: float, other: float, target: float) -> None:
        rows.append(
            [ours, peer, model, f"{1e3 * own:.0f}", _judged(own / other, target), str(target)]
        )

    for name, source in FOR_MATRICES.items():
        label, target = _label(name), TABLE[name].peer.ratio
        for model, x in ((model, part[name]) for model, part in parts.items() if name in part):
            peer, theirs = (
                (_stock(name), x["stock"]) if "stock" in x else (source.name, x["source"])
            )
            add(label, peer, model, x["ours"].seconds, theirs.seconds, target)
            if "stock" in x and model == MATRICES[1]:
                times = _compile(x["ours"]), _compile(theirs)
                add(f"{label}, compiling", peer, model, *times, MUON_COMPILE)
            if "source" in x:
                times = x["torch_ref"].seconds, x["source"].seconds
                add(_class(name), source.name, model, *times, source.ratio)
    return table(header, rows)


def _less_memory(part: Part, model: Model) -> str:
    header = ["Optimizer", "8-bit state, bytes"]
    header += ["8-bit step", "Its temporaries, bytes", "Stochastic over nearest"]
    rows = []
    for name, x in part.items():
        size = (x["8bit"].state_bytes or 0) / _size(model)
        coded = x["8bit"].seconds / x["float32"].seconds
        rounded = x["stochastic"].seconds / x["nearest"].seconds
        figures = size, coded, _temporary(x["8bit"]) / _size(model), rounded
        rows.append([_label(name), *(f"{figure:.2f}" for figure in figures)])
    return table(header, rows)


def _many(part: Part) -> str:
    header = ["Optimizer", "Stock's step, ms", "Stock's compile, s"]
    header += [f"Packed step (target {PACKED_STEP})", f"Packed compile (target {PACKED_COMPILE})"]
    header += ["Unpacked step", f"Unpacked compile (target {UNPACKED_COMPILE})"]
    rows = [
        [
            _label(name),
            _ms(x["stock"]),
            f"{_compile(x['stock']):.1f}",
            _judged(x["packed"].seconds / x["stock"].seconds, PACKED_STEP),
            _judged(_compile(x["packed"]) / _compile(x["stock"]), PACKED_COMPILE),
            f"{x['unpacked'].seconds / x['stock'].seconds:.2f}",
            _judged(_compile(x["unpacked"]) / _compile(x["stock"]), UNPACKED_COMPILE),
        ]
        for name, x in part.items()
    ]
    return table(header, rows)


def _growth(part: Part, models: Mapping[str, Model]) -> str:
    header = [f"{len(models[key].shapes):,} leaves, s" for key in GROWTH]
    rows = []
    for name, x in part.items():
        few, many = _compile(x["few"]), _compile(x["many"])
        rows.append([_label(name), f"{few:.1f}", f"{many:.1f}", _judged(many / few, MOST_GROWTH)])
    return table(["Optimizer", *header, f"Growth (target {MOST_GROWTH:g})"], rows)


def _references(parts: Mapping[str, Part]) -> str:
    header = ["Class", "Source", "Model", "Source's step, ms", "Per-tensor", "Foreach", "Target"]
    rows = []
    for name, source in SOURCES.items():
        for model, part in parts.items():
            if x := part.get(name):
                ratios = (x[key].seconds / x["source"].seconds for key in ("per-tensor", "foreach"))
                judged = [_judged(ratio, source.ratio) for ratio in ratios]
                names = [_class(name), source.name, model]
                rows.append([*names, _ms(x["source"]), *judged, str(source.ratio)])
    return table(header, rows)


def _roundings(parts: Mapping[str, Part]) -> str:
    header = ["Class", *(f"{model} (target {OVER_NEAREST:g})" for model in parts)]
    rows: dict[str, list[str]] = {}
    for part in parts.values():
        for name, x in part.items():
            ratio = _judged(x["stochastic"].seconds / x["nearest"].seconds, OVER_NEAREST)
            rows.setdefault(name, [_class(name)]).append(ratio)
    # While the last model is being timed, some rows lack its cell.
    return table(header, [row for row in rows.values() if len(row) == len(header)])


def _temporaries(parts: Mapping[str, Part], model: Model) -> str:
    rows = []
    for name in SOURCES:
        for dtype, part in parts.items():
            if x := part.get(name):
                leaves = {k: _temporary(v) / (BYTES[dtype] * _size(model)) for k, v in x.items()}
                # Half precision is stepped in float32, and may take one such leaf more.
                target = round(leaves["source"] + (4 / BYTES[dtype] if BYTES[dtype] < 4 else 0), 2)
                judged = [_judged(leaves[key], target) for key in ("per-tensor", "foreach")]
                rows.append(
                    [_class(name), dtype, f"{leaves['source']:.2f}", *judged, f"{target:.2f}"]
                )
    return table(
        ["Class", "Parameters", "Source's leaves", "Per-tensor", "Foreach", "Target"], rows
    )


def bandwidth(part: Part, model: Model) -> float:
    """Bytes a second of the in-place add that took turns with the steps."""
    adds = (x["add"].seconds for name, x in part.items() if not MATCHES[name].matrices_only)
    return ADD_TRAFFIC * _size(model) / median(adds)


def markdown(parts: Mapping[str, Part], models: Mapping[str, Model], about: dict[str, str]) -> str:
    """The tables of the parts that ran, under the page's headings."""

    def each(prefix: str, draw: Callable[[Mapping[str, Part]], str]) -> list[str]:
        found = {k.removeprefix(prefix): x for k, x in parts.items() if k.startswith(prefix)}
        return [draw(found)] if found else []

    def large(key: str) -> list[str]:
        return [_own(parts[key], models[key]), _twins(parts[key])] if key in parts else []

    sections = {
        "Method": [table(list(about), [list(about.values())])],
        "Large leaves": large("base"),
        "Muon and SOAP": each("matrices, ", _matrices),
        "The tenfold model": large("large"),
        "Less memory": [_less_memory(parts["memory"], models["base"])] if "memory" in parts else [],
        "Many small leaves": [_many(parts["many"])] if "many" in parts else [],
        "Compile time": [_growth(parts["growth"], models)] if "growth" in parts else [],
        "torch_ref": [
            *each("torch_ref, ", _references),
            *each("rounding, ", _roundings),
            *each("temporaries, ", lambda found: _temporaries(found, models["one leaf"])),
        ],
    }
    blocks = [
        [f"## {title}", *filter(None, tables)] for title, tables in sections.items() if tables
    ]
    return "\n\n".join(text for block in blocks for text in block) + "\n"
