"""The view of each kind of result. A view is imported only when its result is shown."""

import pkgutil
from typing import Any

_VIEWS = {
    "CompileReport": "compiler:CompilerView",
    "TransferLog": "transfers:TransfersView",
    "Placement": "placement_view:PlacementView",
    "ReshardPlan": "reshard:ReshardView",
    "Run": "debugger:Debugger",
    "Shardings": "shardings:ShardingsView",
    "Verification": "differences:DifferenceMap",
}


def find_view(result: object, **options: Any) -> Any:
    name = next(kind.__name__ for kind in type(result).__mro__ if kind.__name__ in _VIEWS)
    return pkgutil.resolve_name(f"pallas_lab.views.{_VIEWS[name]}")(result, **options)
