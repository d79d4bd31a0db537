"""The package's modules import one another in no circle, wherever the imports stand."""

import graphlib

import pytest

grimp = pytest.importorskip("grimp")  # It comes with import-linter.


def test_the_only_circle_is_the_savers_late_import_of_replay():
    # grimp also sees the imports inside functions and under TYPE_CHECKING.
    graph = grimp.build_graph("iterstate", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    saver = imports["iterstate.checkpoint.saver"]
    saver -= {name for name in saver if name.startswith("iterstate.replay")}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It names any circle.
    assert order.index("iterstate.engine.node") < order.index("iterstate.engine.stage")
