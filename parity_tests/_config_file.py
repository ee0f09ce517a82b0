"""Read a training config from YAML, JSON or TOML, without running or expanding anything."""

import codecs
import json
import os
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from optax_ext._config._keys import could_be_read
from parity_tests._extras import require

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
# tomllib takes quadratic time over a key with thousands of dots.
_DEEP_TOML_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_KEY_PART}\.[ \t]*+){{{MAX_DEPTH}}}", re.M)
_TOML_KEY = re.compile(rf"[ \t]*+((?:{_KEY_PART}\.[ \t]*+)*+{_KEY_PART})=")
_OCTAL = re.compile(r"[-+]?0+[1-7][0-7]+")  # From 00 to 07, the base makes no difference.


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    # Every value that matters is ASCII, so a legacy encoding can only spoil a comment or a title.
    return data.decode("utf-8-sig", errors="replace")


def _check_depth(value: Any, depth: int = 0) -> None:
    if isinstance(value, dict | list):
        if depth == MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _check_yaml(events: Any) -> None:
    """Refuse deep nesting, and aliases that expand past the size limit, before building either."""
    import yaml

    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if len(opened) > MAX_DEPTH:
            raise RecursionError
        if total > 2 * MAX_BYTES:
            raise ValueError("its aliases expand past the limit of 1 MB")


def _check_nodes(node: Any, path: tuple[str, ...] = ()) -> None:
    """Refuse a key given twice, and a setting that YAML 1.1 would read in base 8 or 60."""
    import yaml

    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(item, path)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[tuple[str, str], int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if key.tag.endswith(":merge"):  # What it brings in may be overridden.
                _check_nodes(value, path)
                continue
            if (key.tag, name) in lines:
                label, first = ".".join((*path, name)), lines[key.tag, name]
                raise ValueError(f"{label} is given twice, on lines {first} and {line}")
            lines[key.tag, name] = line
            _check_nodes(value, (*path, name))
    elif path and node.tag.endswith((":int", ":float")) and could_be_read(path):
        is_octal = node.tag.endswith(":int") and _OCTAL.fullmatch(node.value.replace("_", ""))
        if is_octal or ":" in node.value:
            raise ValueError(
                f"{'.'.join(path)} is {node.value}, which YAML reads in base "
                f"{8 if is_octal else 60}: write a plain decimal number"
            )


def _yaml(text: str) -> Any:
    require("yaml")
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_yaml(yaml.parse(text, loader))
        for node in yaml.compose_all(text, loader):
            _check_nodes(node)
        documents = [doc for doc in yaml.load_all(text, loader) if doc is not None]
    except yaml.MarkedYAMLError as error:
        where = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{where}") from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # The last two: a wrong tag.
        raise ValueError(f"not valid YAML: {error}") from None
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} YAML documents, and must hold one")
    return documents[0] if documents else None


def _toml(text: str) -> Any:
    if _DEEP_TOML_KEY.search(text):
        raise RecursionError
    try:
        return tomllib.loads(text + "\n")  # With the last line ended, an error has a line number.
    except tomllib.TOMLDecodeError as error:
        # tomllib gives the line on which the second value ends, and not its key.
        if found := re.match(r"Cannot overwrite a value \(at line (\d+)", str(error)):
            for line in reversed(text.split("\n")[: int(found[1])]):
                if line.startswith("["):  # A table's header, which the message will quote.
                    break
                if key := _TOML_KEY.match(line):
                    raise ValueError(f"{key[1].strip()} is given twice") from None
        raise


def _json(text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        counts = Counter(key for key, _ in pairs)
        if twice := [key for key, count in counts.items() if count > 1]:
            raise ValueError(f"{twice[0]} is given twice")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=table)


_PARSERS: dict[str, Any] = {".yaml": _yaml, ".yml": _yaml, ".json": _json, ".toml": _toml}


def _culprit(text: str, message: str) -> str:
    """Quote the line that a parser's message names, so that a tab or an odd space shows."""
    found, lines = re.search(r"line (\d+)", message), text.split("\n")
    quoted = (
        f", in {lines[int(found[1]) - 1][:80]!r}" if found and int(found[1]) <= len(lines) else ""
    )
    return quoted + "; the file holds a no-break space" * ("\xa0" in text)


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("it is larger than the limit of 1 MB")
    if path.suffix.lower() not in _PARSERS:
        raise ValueError(f"its name must end in one of {', '.join(_PARSERS)}")
    text = re.sub(r"\r+\n?", "\n", _decode(data))
    try:
        config = _PARSERS[path.suffix.lower()](text) if text.strip() else None
    except ValueError as error:
        raise ValueError(f"{error}{_culprit(text, str(error))}") from None
    _check_depth(config)
    if not isinstance(config, dict):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise ValueError(f"it must hold keys and their values, and holds {found}")
    return config


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a YAML, JSON or TOML file as a dict, ready for either side's `get_optimizer`.

    A byte-order mark and any line endings are accepted. YAML may build plain data only.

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
