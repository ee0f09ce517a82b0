"""Print the report on each right port and fault, or on those that are named, and count them.

Whether a cause is right has to be judged by reading it beside the fault's label.
"""

import argparse
from collections import Counter

from parity_tests import Finding, compare_models

from ._labels import FAULTS, Fault
from ._models import MODELS, build


def _is_at(finding: Finding, fault: Fault) -> bool:
    """Whether it names exactly the fault's module. The loss lies outside any submodule."""
    return finding.module == ("" if fault.module == "loss" else fault.module)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.blind_faults", description=__doc__)
    parser.add_argument("names", nargs="*", help="faults, or models for their right ports")
    names = parser.parse_args().names or [*MODELS, *FAULTS]
    if unknown := [name for name in names if name not in MODELS and name not in FAULTS]:
        parser.error(f"no model or fault is named {unknown[0]}")
    counts = Counter[str]()
    for name in names:
        fault = FAULTS.get(name)
        report = compare_models(**(build(fault.model, name) if fault else build(name)))
        print(f"===== {name}: {fault or 'right port'}\n{report}\n", flush=True)
        if not fault:
            counts.update({"right ports": 1, "right ports that pass": int(report.ok)})
            continue
        counts.update({"faults": 1, "detected": int(not report.ok)})
        for first in report.findings[:1]:
            counts["at the right module"] += _is_at(first, fault)
            counts["with a cause"] += first.cause is not None
    print("\n".join(f"{what}: {count}" for what, count in counts.items()))


if __name__ == "__main__":
    main()
