"""A program written against a release keeps working.

An `interface_*.json` file may lose only a name that the manual never showed.
"""

import itertools
import json
from pathlib import Path

import pytest

from tests.released.interface import current_interface

RELEASES = sorted(Path(__file__).parent.glob("interface_*.json"))


@pytest.fixture(scope="module")
def current():
    return current_interface()


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def takes_every_call(old, new):
    """Returns whether each call that fits the parameters `old` means the same under `new`."""

    def positional(parameters):
        return list(itertools.takewhile(lambda each: each[0] != "*", parameters))

    def defaults(parameters):
        parts = (each.partition("=") for each in parameters if each != "*")
        return {name: equals + default for name, equals, default in parts}

    before, after = defaults(old), defaults(new)
    order = list(defaults(positional(old)))
    return (
        list(defaults(positional(new)))[: len(order)] == order
        and all(name in after and default in ("", after[name]) for name, default in before.items())
        and all(after[name] or name[0] == "*" for name in after.keys() - before.keys())
    )


def test_every_released_name_and_key_is_there(released, current):
    assert sorted(set(released["names"]) - set(current["names"])) == []


def test_every_released_class_keeps_its_base(released, current):
    assert {name: current["bases"].get(name) for name in released["bases"]} == released["bases"]


@pytest.mark.parametrize("kind", ["parameters", "commands"])
def test_every_released_call_and_command_line_means_the_same(released, current, kind):
    now = {name: current[kind].get(name, []) for name in released[kind]}
    broken = {
        n: (old, now[n]) for n, old in released[kind].items() if not takes_every_call(old, now[n])
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b=1 c=2 * x y=3 z=4 **kwargs", True),
        ("a=0 b=1 * y=3 x=0", True),
        ("a b=1 x y=3", True),
        ("a c=2 b=1 * x y=3", False),
        ("a * b=1 x y=3", False),
        ("a b=2 * x y=3", False),
        ("a b=1 * x y", False),
        ("a b=1 * x", False),
        ("a b=1 * x y=3 z", False),
    ],
)
def test_only_optional_additions_pass(new, fits):
    assert takes_every_call(["a", "b=1", "*", "x", "y=3"], new.split()) == fits
