"""A program that was written against a release still runs: every call in it means the same."""

import hashlib
import json

import pytest

from tests.project.api_record import RECORDS, parameters, public_api

# Each release, and how the SHA-256 of its record begins.
RELEASES = {"07ca6fd": "663f60c4d5aaaf13", "7078e8c": "84e5243007f50617"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_calls(old, new):
    """The ways in which a call with the old parameters could fail or change with the new."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now and name.startswith("_"):  # No program may have passed it.
            continue
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        is_looser = new_kind == "POSITIONAL_OR_KEYWORD" and not kind.startswith("VAR")
        if (new_kind != kind and not is_looser) or (kind in POSITIONAL and new_place != place):
            yield f"{name} is passed differently"
        if default not in (None, new_default):
            yield f"{name} defaulted to {default}"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def breaks(released, current):
    found = [f"{name} is gone" for name in released if name not in current]
    for name in released.keys() & current.keys():
        if released[name] is not None and current[name] is None:
            found.append(f"{name} cannot be called")
        elif released[name] is not None:
            found += [f"{name}: {text}" for text in broken_calls(released[name], current[name])]
    return found


@pytest.mark.parametrize("release", RELEASES)
def test_the_api_is_compatible_with_the_release(release):
    text = (RECORDS / f"{release}.json").read_text()
    assert hashlib.sha256(text.encode()).hexdigest().startswith(RELEASES[release])
    assert breaks(json.loads(text), public_api()) == []


def test_every_record_is_checked():
    assert {path.stem for path in RECORDS.iterdir()} == RELEASES.keys()


@pytest.mark.parametrize(
    ("new", "wanted"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a=0, b=1, c=2: None, []),
        (lambda a, b=1: None, ["f: c is gone"]),
        (lambda a, b=1, *, c=3: None, ["f: c defaulted to 2"]),
        (lambda a, b, *, c=2: None, ["f: b defaulted to 1"]),
        (lambda a, *, b=1, c=2: None, ["f: b is passed differently"]),
        (lambda a, d=0, b=1, *, c=2: None, ["f: b is passed differently"]),
        (lambda a, b=1, *, c=2, d: None, ["f: d is new and required"]),
        (3, ["f cannot be called"]),
    ],
)
def test_an_addition_passes_and_a_change_fails(new, wanted):
    released = {"f": parameters(lambda a, b=1, *, c=2: None)}
    assert breaks(released, {"f": parameters(new), "g": None}) == wanted
    assert breaks(released, {}) == ["f is gone"]
