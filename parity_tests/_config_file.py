"""Read a training config from YAML, JSON or TOML, without running or expanding anything."""

import functools
import io
import json
import os
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from _optax_ext_common import require
from _optax_ext_common.config import setting_of

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
_KEY_PART = rb"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
# tomllib takes quadratic time over a key with thousands of dots.
_DEEP_TOML_KEY = re.compile(rb"(?m)(?:^|[\[{,])[ \t]*+(?:%s\.[ \t]*+){%d}" % (_KEY_PART, MAX_DEPTH))
_OCTAL = re.compile(r"[-+]?0+[1-7][0-7]+")  # From 00 to 07, the base makes no difference.


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a YAML, JSON or TOML file as a dict, ready for either side's `get_optimizer`.

    The file's bytes go to the parser of its format as they are. YAML may build plain data only.

    Raises:
        ValueError: With one line that names the file and the cause. A file is refused if it is
            over 1 MB, is nested more than 32 deep, gives a key twice, or gives a setting a number
            such as 0100 or 1:30, which YAML reads in another base.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "train.yaml")
        ...     _ = path.write_text("optimizer: lion")
        ...     read_config(path)
        {'optimizer': 'lion'}
    """
    try:
        return _read(Path(path))
    except RecursionError:
        cause = f"it is nested more than {MAX_DEPTH} deep"
    except OSError as error:
        cause = error.strerror or str(error)
    except ValueError as error:
        cause = " ".join(str(error).split())
    raise ValueError(f"cannot read {os.fspath(path)}: {cause}")


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("it is larger than the limit of 1 MB")
    parsers = {".yaml": _yaml, ".yml": _yaml, ".json": _json, ".toml": _toml}
    if path.suffix.lower() not in parsers:
        raise ValueError(f"its name must end in one of {', '.join(parsers)}")
    try:
        config = parsers[path.suffix.lower()](data)
    except ValueError as error:
        if "\N{NO-BREAK SPACE}".encode() in data:  # It comes with pasted text, and cannot be seen.
            raise ValueError(f"{error}. The file holds a no-break space") from None
        raise
    _check_depth(config)
    if not isinstance(config, dict):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise ValueError(f"it must hold keys and their values, and holds {found}")
    return config


def _check_depth(value: Any, depth: int = 0) -> None:
    if isinstance(value, dict | list):
        if depth == MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _json(data: bytes) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"{twice[0]} is given twice")
        return dict(pairs)

    try:
        return json.loads(data, object_pairs_hook=table)
    except json.JSONDecodeError as error:  # Its message does not show what stands there.
        around = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise ValueError(f"{error}, near {around!r}") from None


def _toml(data: bytes) -> Any:
    if _DEEP_TOML_KEY.search(data):
        raise RecursionError
    try:
        return tomllib.load(io.BytesIO(data))
    except ValueError as error:  # Its message gives a place, and these causes cannot be seen there.
        rule = "TOML must be UTF-8 with no byte-order mark, and its lines must end in LF or CRLF"
        raise ValueError(f"{error}. {rule}") from None


def _yaml(data: bytes) -> Any:
    require("parity_tests", "yaml")
    import yaml

    @functools.cache
    def size(node: Any) -> int:
        """With every alias expanded."""
        if node.id == "scalar":
            return 1 + len(node.value)
        items = node.value if node.id == "sequence" else [x for pair in node.value for x in pair]
        return 1 + sum(map(size, items))

    try:
        if (root := yaml.compose(data, yaml.SafeLoader)) is None:
            return None
        if size(root) > 2 * MAX_BYTES:
            raise ValueError("its aliases expand past the limit of 1 MB")
        _check_nodes(root, ())
        return yaml.safe_load(data)
    except yaml.MarkedYAMLError as error:
        marks = (error.context, error.context_mark), (error.problem, error.problem_mark)
        raise ValueError(": ".join(_placed(text, mark) for text, mark in marks if text)) from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # The last two: a wrong tag.
        raise ValueError(f"not valid YAML in UTF-8: {error}") from None


def _placed(text: str, mark: Any) -> str:
    """The line is quoted, so that a tab shows."""
    if mark is None:
        return text
    return f"{text} at line {mark.line + 1}, {mark.get_snippet(indent=0).splitlines()[0]!r}"


def _check_nodes(node: Any, path: tuple[str, ...]) -> None:
    """Refuse a key given twice, and a setting that YAML would read in base 8 or 60."""
    if node.id == "sequence":
        for item in node.value:
            _check_nodes(item, path)
    elif node.id == "mapping":
        lines: dict[str, int] = {}
        for key, value in node.value:
            if key.id != "scalar" or key.tag.endswith(":merge"):  # A merged key may be overridden.
                _check_nodes(value, path)
                continue
            here, line = (*path, key.value), key.start_mark.line + 1
            if key.value in lines:
                first = lines[key.value]
                raise ValueError(f"{'.'.join(here)} is given twice, on lines {first} and {line}")
            lines[key.value] = line
            _check_nodes(value, here)
    elif node.tag.endswith((":int", ":float")) and any(map(setting_of, path[-2:])):
        is_octal = node.tag.endswith(":int") and _OCTAL.fullmatch(node.value.replace("_", ""))
        if is_octal or ":" in node.value:
            raise ValueError(
                f"{'.'.join(path)} is {node.value}, which YAML reads in base "
                f"{8 if is_octal else 60}: write a plain decimal number"
            )
