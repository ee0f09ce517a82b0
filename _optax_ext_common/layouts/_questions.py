"""The errors that ask the user for layouts."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from ._letters import Shape


def question(
    text: str, given: Mapping[str, str], answers: Mapping[str, tuple[str, str]]
) -> ValueError:
    """An error that ends in a whole `layouts`. Each answer is a value's code and a comment."""
    lines = [f"    {key!r}: {layout!r}," for key, layout in given.items()]
    lines += [f"    {key!r}: {code},  # {comment}" for key, (code, comment) in answers.items()]
    return ValueError("\n".join([f"{text}:", "layouts={", *lines, "}"]))


def folded(paths: Collection[str], shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The paths' shapes, with one pattern for layers that differ only in their numbers."""
    groups = defaultdict(list)
    for path in paths:
        groups[re.sub(r"(?<![^._])\d+(?=\.)", "*", path)].append(path)
    found: dict[str, Shape] = {}
    for pattern, group in groups.items():
        is_exact = sum(fnmatchcase(path, pattern) for path in shapes) == len(group) > 1
        is_alike = len({shapes[path] for path in group}) == 1
        keys = {pattern: group[0]} if is_exact and is_alike else {x: x for x in group}
        found |= {key: shapes[path] for key, path in keys.items()}
    return found
