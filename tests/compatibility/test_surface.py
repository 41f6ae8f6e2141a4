"""A program that follows the manual keeps working.

``surface.txt`` lists what the manual shows: a name, then its arguments. Add to it when you document something, on a
line of its own if you like. Take something out only together with an upgrade step in the changelog.
"""

import argparse
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
from airflow.dag_processing.dagbag import DagBag

import mlfleet
from mlfleet import cli
from mlfleet.provider import get_provider_info
from mlfleet.sandbox.pytest_plugin import SandboxRunner
from tests.programs import ROOT
from tests.ui.routes import addresses


def arguments(function):
    """``name=`` is optional, and ``*name`` can be given only by keyword."""
    for each in inspect.signature(function).parameters.values():
        if each.name != "self" and each.kind is not each.VAR_KEYWORD:
            yield f"{'*' * (each.kind is each.KEYWORD_ONLY)}{each.name}{'=' * (each.default is not each.empty)}"


def functions(path, holder):
    for name, each in inspect.getmembers(holder, inspect.isfunction):
        if not name.startswith("_") and each.__module__ == getattr(holder, "__module__", holder.__name__):
            yield f"{path}.{name}", arguments(each)


def exports():
    packages = [each.name for each in pkgutil.iter_modules(mlfleet.__path__, "mlfleet.") if each.ispkg]
    for package in map(importlib.import_module, packages):
        for name in getattr(package, "__all__", ()):
            path, each = f"{package.__name__}.{name}", getattr(package, name)
            if inspect.ismodule(each):
                yield from functions(path, each)
            elif inspect.isclass(each):
                ours = [base for base in reversed(each.__mro__) if base.__module__.startswith("mlfleet.")]
                takes = (word for base in ours if "__init__" in vars(base) for word in arguments(base.__init__))
                yield path, sorted({word.rstrip("="): word for word in takes}.values())
            else:
                yield path, arguments(each)
    yield from functions("mlfleet_sandbox", SandboxRunner)


def flags(path, parser):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags(f"{path} {name}", inner)
        elif action.dest != "help":
            words += [word + "=" * (not action.required) for word in action.option_strings or [action.dest]]
    yield path, words


def surface():
    yield from exports()
    for name in cli.COMMANDS:
        importlib.import_module(f"mlfleet.cli.{name}").configure(parser := argparse.ArgumentParser())
        yield from flags(f"mlfleet {name}", parser)
    for dag in DagBag(ROOT / "dags").dags.values():
        yield f"DAG {dag.dag_id}", sorted(dag.params)
    yield "routes under /mlfleet", [address.rstrip("?") for address in addresses()]
    yield "settings in [mlfleet]", get_provider_info()["config"]["mlfleet"]["options"]
    for each in get_provider_info()["connection-types"]:
        yield f"connection {each['connection-type']}", each["conn-fields"]


def breaks(pinned, offered):
    """Yield each way in which a program that uses only the ``pinned`` names would fail."""
    for name, words in pinned.items():
        if (now := offered.get(name)) is None:
            yield f"{name} is gone"
            continue
        # An argument that was required may become optional.
        yield from (f"{name} has lost {word}" for word in words if word not in now and f"{word}=" not in now)
        if name.startswith("mlfleet"):
            yield from (f"{name} now requires {word}" for word in now if word not in words and not word.endswith("="))


def test_what_the_manual_shows_is_still_offered():
    pinned = {}
    for line in Path(__file__).with_name("surface.txt").read_text().splitlines():
        name, _, words = line.partition(":")
        pinned.setdefault(name, []).extend(words.split())
    assert list(breaks(pinned, {name: list(words) for name, words in surface()})) == []


@pytest.mark.parametrize(
    ("offered", "found"),
    [
        ({"mlfleet.f": ["a=", "b=", "c="]}, []),
        ({}, ["mlfleet.f is gone"]),
        ({"mlfleet.f": ["a"]}, ["mlfleet.f has lost b="]),
        ({"mlfleet.f": ["a", "b=", "c"]}, ["mlfleet.f now requires c"]),
    ],
)
def test_only_a_change_that_breaks_a_program_counts(offered, found):
    assert list(breaks({"mlfleet.f": ["a", "b="]}, offered)) == found
