"""The process that holds one compiler: `python -m ..._worker TARGET FOLDER NAME...`."""

import json
import sys
from pathlib import Path

from benchmarks._optimizers import MATCHES
from benchmarks.accelerators._checks import checks_for, measure, save_programs
from benchmarks.accelerators._eight_bit import EIGHT_BIT, eight_bit_row, save_eight_bit
from benchmarks.accelerators._faults import FAULTS, WHOLE_COPY
from benchmarks.accelerators._packed import PACKED, PACKED_FUSIONS, packed_fusions, packed_row

PLANTED = "planted faults"


def main(target: str, folder: Path, names: list[str]) -> None:
    """Write the checks of these optimizers, and of the planted faults, to TARGET.json."""
    checks = checks_for(target)
    rows = {}
    for name in names:
        match = MATCHES[name]
        rows[name] = {check: measure(check, match, target) for check in checks}
        save_programs(name, match, target, folder)
        if name in PACKED:
            rows[name] |= packed_row(name, target, folder)
        if name in EIGHT_BIT:
            rows[name] |= eight_bit_row(EIGHT_BIT[name], target)
            save_eight_bit(name, target, folder)
        failed = ", ".join(check for check, result in rows[name].items() if not result.ok)
        print(f"{target}: {name}: {f'FAILED {failed}' if failed else 'ok'}", flush=True)
    rows[PLANTED] = {check: measure(check, FAULTS[check], target) for check in checks}
    rows[PLANTED][PACKED_FUSIONS] = packed_fusions(FAULTS["fusions"], target)
    rows[PLANTED] |= eight_bit_row(WHOLE_COPY, target)
    (folder / f"{target}.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
