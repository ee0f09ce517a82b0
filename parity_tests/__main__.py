"""The `optax-parity` command."""

import argparse
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from _optax_ext_common import require
from parity_tests._optimizer import DEFAULT_STEPS, DTYPES
from parity_tests._report import printable, write_json

_SETTINGS = ("steps", "horizon", "dtype", "tolerance", "seed", "device")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def _count(text: str) -> int:
    return 0 if text == "0" else _positive(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="optax-parity",
        description="Check that optimizers or models do the same in PyTorch and in JAX.",
        epilog="Exits 0 for a match, 1 for a mismatch, and 2 if it could not run.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the built-in pairs")
    check = commands.add_parser("check", help="compare pairs step by step", epilog=parser.epilog)
    add = check.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help="a built-in pair (default: all), module:pair or module:port",
    )
    add("--config", action="append", default=[], metavar="FILE", help="a YAML, JSON or TOML config")
    add("--total-steps", type=_positive, metavar="N", help="of a config that counts in epochs")
    add("--steps", type=_positive, help=f"steps per case (default: {DEFAULT_STEPS})")
    add("--horizon", type=_count, help="the rates must agree up to this step; 0 looks no further")
    add("--dtype", type=str.lower, choices=DTYPES, help="default: float64")
    add("--tolerance", type=float, help="default: 1e-9 in float64, otherwise measured")
    add("--seed", type=int, help="of the problem (default: 0)")
    add("--device", help="a PyTorch device (default: cpu)")
    add("--jobs", type=_positive, default=1, metavar="N", help="processes for built-in pairs")
    add("--json", type=Path, metavar="FILE", help="save every report")
    add("--plot", type=Path, metavar="FILE", help="save a plot of error against step")
    return parser


def _withdraw_verdict(args: argparse.Namespace) -> None:
    """Overwrite an earlier run's JSON at once, so that it cannot pass for this run's."""
    if not args.json or not args.json.is_file():
        return
    targets = [*args.config, *args.names]  # Each may name a part of its file, after a colon.
    for path in [*targets, *(target.rpartition(":")[0] for target in targets)]:
        if Path(path).is_file() and args.json.samefile(path):
            raise ValueError(f"--json would overwrite {path}")
    write_json({"ok": False, "errors": ["the run did not finish"], "reports": []}, args.json)


def _run(args: argparse.Namespace) -> bool:
    if args.command == "check":
        _withdraw_verdict(args)
        if args.jobs > 1 and (args.config or any(":" in name for name in args.names)):
            raise ValueError("--jobs is only for the built-in pairs")
    if args.command == "list" or not any(":" in name for name in args.names):
        require("parity_tests", "torch")  # Only a user's own target can be a recording.
    require("parity_tests", "rich")
    from parity_tests import _cli  # It loads the frameworks, which takes a while.

    if args.command == "list":
        _cli.list_pairs(_cli.find_targets())
        return True
    targets = _cli.find_targets(args.names, args.config, args.total_steps)
    settings = {key: value for key in _SETTINGS if (value := getattr(args, key)) is not None}
    is_all = not args.names and not args.config
    return _cli.check(targets, settings, args.json, args.plot, fold=is_all, jobs=args.jobs)


@contextlib.contextmanager
def _no_interrupt_lost() -> Iterator[None]:
    """Repeat an interrupt that lands in a callback, such as JAX's in the garbage collector."""
    usual = sys.unraisablehook

    def hook(lost: Any) -> None:
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        else:
            usual(lost)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Return 0 for a match, 1 for a mismatch, and 2 if it could not run."""
    try:
        with _no_interrupt_lost():
            return 0 if _run(_parser().parse_args(argv)) else 1
    except KeyboardInterrupt:
        cause = "interrupted"
    except (ValueError, ImportError, OSError) as error:
        cause = str(error)
    except Exception as error:  # Python's own exit code would read as a mismatch.
        cause = f"{type(error).__name__}: {error}"
    line = printable(" ".join(cause.split()))
    print(f"optax-parity: {line if len(line) <= 800 else line[:800] + '...'}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
