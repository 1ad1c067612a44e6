"""Several views, one above the other, that share a piece of state."""

from collections.abc import Sequence

import ipywidgets
from IPython.display import display

from pallas_lab.views.widget import ViewWidget


class LinkedViews(ipywidgets.VBox):
    """A box of named views. On its own in a cell each is stored, and so outlives its kernel."""

    def __init__(self, panels: Sequence[tuple[str, ViewWidget]], shared: str) -> None:
        super().__init__([w for name, panel in panels for w in (ipywidgets.Label(name), panel)])
        self._panels = panels
        for _, panel in panels[1:]:
            ipywidgets.link((panels[0][1], shared), (panel, shared))

    def _ipython_display_(self) -> None:
        for name, panel in self._panels:
            display({"text/plain": name}, raw=True)
            display(panel)
