"""What the examples' command lines share: a problem is one line, and exit status 2."""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn


def fail(message: object, status: int = 2) -> NoReturn:
    line = " ".join(str(message).splitlines())
    print(f"{Path(sys.argv[0]).name}: {line}", file=sys.stderr)
    raise SystemExit(status)


@contextmanager
def needs_extra() -> Iterator[None]:
    """Around the imports that the base install does not bring."""
    try:
        yield
    except ModuleNotFoundError as error:
        fail(f"needs {str(error.name).partition('.')[0]}: pip install 'optax-ext[examples]'")


@contextmanager
def reading_input() -> Iterator[None]:
    """Around code whose errors are about what the user gave it."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        fail(error)


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def error(self, message: str) -> NoReturn:
        fail(message)

    def number(self, flag: str, default: float, help: str, *, least: float = 1) -> None:
        """Add a finite option of its default's type."""

        def parse(text: str) -> float:
            value = type(default)(text)
            limit = 2**31 if isinstance(value, int) else math.inf
            if not least <= value < limit:
                raise argparse.ArgumentTypeError(f"must be in [{least}, {limit}), got {text}")
            return value

        parse.__name__ = type(default).__name__  # For "invalid int value".
        self.add_argument(
            flag, type=parse, default=default, metavar="N", help=f"{help} ({default})"
        )
