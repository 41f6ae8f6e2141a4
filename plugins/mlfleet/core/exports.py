"""A package's public names, imported on first use."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any


def on_first_use(package: str, usual: str, **others: str) -> Callable[[str], Any]:
    """Return a package's ``__getattr__``. Each name in its ``__all__`` is in ``usual``, unless ``others`` has it."""

    def load(name: str) -> Any:
        if name not in import_module(package).__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{others.get(name, usual)}"), name)

    return load
