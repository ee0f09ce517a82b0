"""The records of a run as Markdown."""

from collections import defaultdict

from benchmarks._markdown import table
from benchmarks.gpu._jobs import Record

_CONTENDERS = ("ours", "stock", "foreach", "fused", "loop")


def _grouped(records: list[Record], stage: str, key: str) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        if record["stage"] == stage:
            groups[record[key]].append(record)
    return dict(sorted(groups.items()))


def _worst(records: list[Record], dtype: str, key: str, form: str) -> str:
    values = [r[key] for r in records if r["dtype"] == dtype and r.get(key) is not None]
    return format(max(values), form) if values else ""


def _checks(records: list[Record], stage: str, *columns: tuple[str, str, str]) -> str:
    rows = [
        [name, f"{sum(r['ok'] for r in group)} of {len(group)}"]
        + [_worst(group, *column) for column in columns]
        for name, group in _grouped(records, stage, "name").items()
    ]
    return table([stage, "passed", *(f"{dtype} {key}" for dtype, key, _ in columns)], rows)


def _time(figures: Record | None) -> str:
    if not figures:
        return ""
    share = f" ({figures['share']:.0%})" if figures["share"] else ""
    return f"{1e3 * figures['seconds']:.2f}{share}"


def _failure(record: Record) -> str:
    keys = ("stage", "name", "case", "dtype", "kernel", "model")
    title = ", ".join(record[key] for key in keys if record.get(key))
    return f"FAILED {title}: {record['error'].strip().splitlines()[-1]}"


def markdown(records: list[Record]) -> str:
    """A table for each stage that ran, and a line for each failure."""
    parts, stages = [], {record["stage"] for record in records}
    exact = ("float64", "max_error", ".0e")
    if "pairs" in stages:
        narrow = ((dtype, "floor_multiple", ".1f") for dtype in ("float32", "bfloat16"))
        parts.append(_checks(records, "pairs", exact, *narrow))
    if "moves" in stages:
        parts.append(_checks(records, "moves", exact))
    for model, group in _grouped([r for r in records if r["ok"]], "steps", "model").items():
        rows = [[r["name"], *(_time(r["contenders"].get(k)) for k in _CONTENDERS)] for r in group]
        parts += [
            f"Milliseconds a step on the {model} model. In brackets, the least traffic of a step "
            f"over that time, as a share of {group[0]['bandwidth'] / 1e9:,.0f} GB/s.",
            table(["steps", *_CONTENDERS], rows),
        ]
    failures = [_failure(record) for record in records if not record["ok"]]
    verdict = f"{len(records) - len(failures)} of {len(records)} jobs passed."
    return "\n\n".join([*parts, "\n".join([*failures, verdict])])
