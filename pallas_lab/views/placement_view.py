"""The view of a `Placement`: its tiles beside the chips that hold them."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from jax.sharding import PartitionSpec
from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from pallas_lab.errors import PallasLabError
from pallas_lab.sharding.placement import Placement, index_text
from pallas_lab.views.chip_sheet import ChipSheet, chips_data, ink_on
from pallas_lab.views.host import Output, Payload, View
from pallas_lab.views.tile_sheet import TileSheet

_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
# Other specs are sent in advance up to this many specs times devices, to work with no kernel.
_PREPARED_DEVICES = 4096
_PREPARED_SPECS = 128
_LABELLED_TILES = 16


def _colors(count: int) -> list[str]:
    if count <= len(_PALETTE):
        return list(_PALETTE[:count])
    return [to_hex(colormaps["viridis"](n / (count - 1))) for n in range(count)]


def placed_data(placed: Placement) -> dict[str, Any]:
    """`Placed` in `extension/src/views/sharding/panel.ts`."""
    tiles = range(len(placed.holders))
    return {
        "headline": placed.headline(),
        "facts": placed.facts(),
        "sheet": TileSheet.of(placed.grid).data(),
        "tiles": [index_text(placed.index(tile), placed.shape) for tile in tiles],
        "holders": [sorted(ids) for ids in placed.holders],
        "colors": _colors(len(tiles)),
        "order": placed.device_ids,
        "axes": [(str(name), size) for name, size in placed.assignment.axes],
    }


def _specs(names: list[str], rank: int) -> Iterator[list[list[str]]]:
    """Every way to give some of the axes, in some order, to the dimensions."""
    for count in range(len(names) + 1):
        for used in itertools.permutations(names, count):
            for homes in itertools.combinations_with_replacement(range(rank), count):
                pairs = list(zip(used, homes, strict=True))
                yield [[name for name, home in pairs if home == n] for n in range(rank)]


class PlacementView(View):
    kind = "placement"

    def __init__(self, placed: Placement) -> None:
        self._placed, self.title = placed, placed.headline()
        self._chosen: list[list[str]] | None = None
        self._names = {str(name): name for name, _ in placed.assignment.axes}

    def state(self) -> dict[str, Any]:
        """`spec` has, for each dimension, the names of the mesh axes that cut it."""
        return {"spec": [list(map(str, entries)) for entries in self._placed.assignment.spec]}

    def display(self) -> None:
        """Shows the view, and stores it again whenever its spec is changed."""
        output = Output(self)

        def store(change: Any) -> None:
            self._chosen = change.new
            output.store()

        if output.widget is not None:
            output.widget.observe(store, "spec")

    def _variant(self, spec: Any) -> dict[str, Any]:
        parts = (tuple(self._names.get(name, name) for name in names) for names in spec)
        unreduced = frozenset(self._placed.assignment.unreduced)
        try:
            return placed_data(self._placed.with_spec(PartitionSpec(*parts, unreduced=unreduced)))
        except (PallasLabError, ValueError) as error:
            return {"error": str(error)}

    def content(self) -> Payload:
        placed = self._placed
        most = min(_PREPARED_SPECS, _PREPARED_DEVICES // len(placed.device_ids))
        specs = list(itertools.islice(_specs(list(self._names), len(placed.shape)), most + 1))
        prepared = specs if self._names and len(specs) <= most else []
        variants = [(spec, self._variant(spec)) for spec in prepared]
        variants.append((self.state()["spec"], placed_data(placed)))
        if self._chosen is not None:
            variants.append((self._chosen, self._variant(self._chosen)))
        return Payload(
            {
                "slices": chips_data(placed.topology),
                "shape": placed.shape,
                "axes": list(self._names),
                "variants": {
                    json.dumps(spec, separators=(",", ":"), ensure_ascii=False): variant
                    for spec, variant in variants
                },
            }
        )

    def answer(self, request: Any) -> Payload:
        return Payload(self._variant(request["spec"]))

    def text(self) -> str:
        return repr(self._placed)

    def figure(self) -> Figure:
        placed = self._placed
        figure = Figure(figsize=(8, 3.6), layout="constrained")
        tiles, chips = figure.subplots(1, 2)
        sheet, colors = TileSheet.of(placed.grid), _colors(len(placed.holders))
        tiles.add_collection(
            PolyCollection(
                list(sheet.corners()),
                facecolors=colors,
                edgecolors="white",
                linewidths=1 if len(colors) <= 64 else 0,
            )
        )
        for tile, ids in enumerate(placed.holders if len(colors) <= _LABELLED_TILES else ()):
            label = ", ".join(map(str, sorted(ids)[:4])) + ", ..." * (len(ids) > 4)
            if sheet.width > 0.3 and sheet.height > 0.1:
                label = f"{index_text(placed.index(tile), placed.shape)}\non {label}"
            x, y = sheet.corners()[tile].mean(axis=0)
            tiles.text(x, y, label, ha="center", va="center", size=7, color=ink_on(colors[tile]))
        tiles.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], frame_on=False)
        tiles.set_xlabel(sheet.caption, size=8, color="0.4")
        held = {device: colors[tile] for tile, ids in enumerate(placed.holders) for device in ids}
        ChipSheet(chips, placed.topology).devices(held)
        size = dict(placed.facts())["Per device"]
        title = f"{placed.headline()[:110]}\nPer device: {placed.xla_shape}, {size}"
        figure.suptitle(title, x=0.01, ha="left", size=9, parse_math=False)
        return figure
