"""Arrows point down. ``lint-imports`` checks the layers; these check what it cannot see."""

import graphlib
import re
from pathlib import Path

import grimp

import mlfleet.core


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("mlfleet", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200  # A circle raises, and is named.


def test_core_imports_no_system_through_a_string():
    core = Path(mlfleet.core.__file__).parent
    systems = "|".join(file.parent.name for file in core.parent.glob("*/system.py"))
    naming = {file.name for file in core.rglob("*.py") if re.search(rf'"mlfleet\.({systems})\b', file.read_text())}
    assert naming == {"migrations.py"}  # Stored paths, which are data.
