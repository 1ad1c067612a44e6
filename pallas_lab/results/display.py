"""How a result is shown in a notebook. Results import no view: one hook finds it when asked."""

import abc
import base64
import importlib
import io
import os
from pathlib import Path
from typing import Any


def view_of(result: object, **options: Any) -> Any:
    """The view that `views/lookup.py` lists for a result's type."""
    return importlib.import_module("pallas_lab.views.lookup").find_view(result, **options)


class Viewed:
    """A result with an interactive view."""

    def _view(self) -> Any:
        return view_of(self)

    def plot(self) -> Any:
        """The view as a matplotlib figure."""
        return self._view().figure()

    def widget(self, **state: Any) -> Any:
        """The view as an ipywidget, to lay out or to link to other controls."""
        return self._view().widget(**state)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Writes the view as one page that needs no kernel or network."""
        return self._view().to_html(path)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self._view()._repr_mimebundle_(**options)


class Pictured(abc.ABC):
    """A result that displays as its text and a figure."""

    @abc.abstractmethod
    def plot(self) -> Any:
        """The matplotlib figure."""

    def _ipython_display_(self) -> None:
        """Two outputs, as a front end shows only one form of each."""
        from IPython.display import display

        display({"text/plain": repr(self)}, raw=True)
        picture = io.BytesIO()
        self.plot().savefig(picture, format="png", dpi=96)
        display({"image/png": base64.b64encode(picture.getvalue()).decode()}, raw=True)
