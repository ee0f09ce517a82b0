"""Check public ports through their own converters, with no rename, layouts or stack.

Install benchmarks/ports/requirements.txt into a folder with --no-deps, and put that on PYTHONPATH.
"""

import argparse
import time

import torch

from benchmarks._markdown import table
from parity_tests import compare_models

from ._cases import CASES
from ._loading import skip_compiled_operators


def check(name: str) -> list[str]:
    """Print the report on one port, and return its row of the table."""
    torch.manual_seed(0)
    arguments, start = CASES[name](), time.process_time()
    report = compare_models(**arguments)
    print(f"{name}\n{report}\n", flush=True)
    findings = [f"{x.kind} in `{x.module}`" if x.module else str(x.kind) for x in report.findings]
    counts = len(report.gradient_errors), round(time.process_time() - start)
    return [name, "; ".join(findings) or f"Match, to {report.max_error:.0e}", *map(str, counts)]


def main() -> None:
    """Print the table of docs/figures/ports.md."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="check only the ports whose names hold one")
    words = parser.parse_args().words or [""]
    if not (names := [name for name in CASES if any(word in name for word in words)]):
        parser.error(f"the ports are {'; '.join(CASES)}")
    skip_compiled_operators()
    print(table(["Port", "Result", "Gradients compared", "CPU seconds"], list(map(check, names))))


if __name__ == "__main__":
    main()
