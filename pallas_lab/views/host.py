"""The base class of every view, and the three places where a view can appear.

To add a view:

1. Write `extension/src/views/<kind>/index.ts`. It exports `mount: Mount<Data>` and imports its own
   CSS, scoped under `.pl-<kind>`. `extension/tests/example/` is a small but complete one, and
   `kit/host.ts` says what `mount` is given.
2. In `extension/`, run `npm run build:views -- <kind>`. JupyterLab needs no rebuild.
3. Subclass `View`: set `kind`, and write `content`, `text` and `figure`. Add `state` for what the
   user can move or select, and `answer` for data that is too large to send in advance.

A view at the end of a cell then draws live, draws again when the saved notebook is reopened with no
kernel, and leaves a picture and text for GitHub, nbconvert and terminals. Another object displays
as a view by returning `view._repr_mimebundle_(**kwargs)` from its own `_repr_mimebundle_`.
"""

import abc
import base64
import collections
import html
import io
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pallas_lab.errors import PallasLabError
from pallas_lab.files import replacing
from pallas_lab.views.payload import Payload, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pallas_lab.views.widget import ViewWidget

__all__ = ["Payload", "View"]

MIME_TYPE = "application/vnd.pallas-lab.view.v1+json"
_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"

STORED_LIMIT_BYTES = 4 * 2**20
"""The most data that one output stores in a notebook, besides its picture and text."""

STORED_PACKED_BYTES = STORED_LIMIT_BYTES // 4 * 3  # Base64 writes three bytes as four.

LIVE_OUTPUTS = 32
"""How many of the latest outputs stay connected. Each one keeps its view's data in memory."""

_live_outputs: collections.deque["ViewWidget"] = collections.deque()

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{title}</title>
<body style="margin: 16px; background: light-dark(#fff, #111)">
<main></main>
<noscript><pre>{text}</pre></noscript>
<script type="application/json" id="view">{view}</script>
<script type="module">
const {{ script, saved }} = JSON.parse(document.getElementById("view").textContent);
const view = await import(URL.createObjectURL(new Blob([script], {{ type: "text/javascript" }})));
view.showSaved(document.querySelector("main"), saved, null, new AbortController().signal);
</script>
</html>
"""


class View(abc.ABC):
    """Something drawn by the TypeScript in `extension/src/views/<kind>/`."""

    kind: ClassVar[str]
    title: str = "Pallas Lab"

    @abc.abstractmethod
    def content(self) -> Payload:
        """What the view draws: `host.data` and `host.arrays` in the browser."""

    @abc.abstractmethod
    def text(self) -> str:
        """The form for terminals."""

    def figure(self) -> "Figure | None":
        """The form for GitHub and nbconvert. Build it with `Figure()`, not with pyplot."""
        return None

    def state(self) -> dict[str, Any]:
        """Initial JSON values of what both sides may change, such as `cursor` and `selection`."""
        return {}

    def answer(self, request: Any) -> Payload:
        """Serves `host.ask(request)`, possibly on another thread while a cell runs.

        The message of an exception reaches the view as the rejection of its request.
        """
        raise PallasLabError("This view has no further data.")

    def reduced_content(self) -> Payload | None:
        """What a notebook stores when `content` is over the limit. By default, the picture only.

        While the kernel runs, the view is mounted a second time with the whole content.
        """
        return None

    def widget(self, **state: Any) -> "ViewWidget":
        """A new ipywidget, with a trait for each entry of `state()`. Keywords set their values."""
        initial = self.state()
        if unknown := sorted(state.keys() - initial.keys()):
            known = ", ".join(initial) or "none"
            raise PallasLabError(f"This view has no state {unknown[0]!r}. It has: {known}.")
        return self._widget(self.content().pack(), initial | state)

    def standalone(self) -> dict[str, Any]:
        """The JSON from which the view draws in full, with no kernel."""
        return self._saved(self.content().pack(), complete=True)

    def html(self) -> str:
        """One page that needs no kernel, server or network."""
        page = {"script": self._script(), "saved": self.standalone()}
        view = json.dumps(page).replace("<", "\\u003c")
        return _PAGE.format(title=html.escape(self.title), text=html.escape(self.text()), view=view)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Writes `html()` to `path`. A failure leaves any earlier file as it was."""
        page = self.html().encode()
        with replacing(path) as file:
            file.write(page)
        return Path(path).expanduser()

    def png(self) -> bytes | None:
        figure = self.figure()
        if figure is None:
            return None
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=96)
        return picture.getvalue()

    def __repr__(self) -> str:
        return self.text()

    def _repr_mimebundle_(
        self, include: Collection[str] | None = None, exclude: Collection[str] | None = None
    ) -> dict[str, Any]:
        return self._bundle(None, include, exclude)

    def _bundle(
        self,
        widget: "ViewWidget | None",
        include: Collection[str] | None = None,
        exclude: Collection[str] | None = None,
    ) -> dict[str, Any]:
        """The forms of an output that is connected to `widget`, or else to a new one."""

        def wanted(mime_type: str) -> bool:
            return (not include or mime_type in include) and mime_type not in (exclude or ())

        bundle: dict[str, Any] = {"text/plain": self.text()}
        if _in_terminal():
            return bundle
        if wanted("image/png") and (picture := self.png()):
            bundle["image/png"] = base64.b64encode(picture).decode()
        if wanted(MIME_TYPE) and widget is None and _in_batch():
            bundle[MIME_TYPE] = self._stored(self.content().pack())
        elif wanted(MIME_TYPE):
            if widget is None:
                widget = self._widget(self.content().pack(), self.state())
                _live_outputs.append(widget)
                if len(_live_outputs) > LIVE_OUTPUTS:
                    _live_outputs.popleft().close()
            link = {"state": widget.current_state(), "model_id": widget.model_id}
            bundle[MIME_TYPE] = self._stored(widget._payload) | link
            # For front ends without our extension, such as VS Code.
            bundle[_WIDGET_MIME_TYPE] = {
                "version_major": 2,
                "version_minor": 1,
                "model_id": widget.model_id,
            }
        return bundle

    def _script(self) -> str:
        path = Path(__file__).with_name("static") / f"{self.kind}.js"
        if not path.is_file():
            raise PallasLabError(f"{path} is not built. In a checkout, run `python3 dev.py build`.")
        return path.read_text(encoding="utf-8")

    def _widget(self, packed: bytes, state: dict[str, Any]) -> "ViewWidget":
        from pallas_lab.views.widget import ViewWidget  # ipywidgets is slow to import.

        return ViewWidget(self, packed, state)

    def _saved(self, packed: bytes | None, *, complete: bool) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "state": plain(self.state()),
            "payload": None if packed is None else base64.b64encode(packed).decode(),
            "complete": complete,
        }

    def _stored(self, packed: bytes) -> dict[str, Any]:
        if len(packed) <= STORED_PACKED_BYTES:
            return self._saved(packed, complete=True)
        reduced = self.reduced_content()
        smaller = packed if reduced is None else reduced.pack()
        return self._saved(smaller if len(smaller) <= STORED_PACKED_BYTES else None, complete=False)


class Output:
    """A display of a view that can be stored again, so that a saved notebook has what it shows."""

    def __init__(self, view: View) -> None:
        from IPython.display import display

        self._view = view
        self.widget = None if _in_terminal() or _in_batch() else view.widget()
        self._handle = display(view._bundle(self.widget), raw=True, display_id=True)

    def store(self) -> None:
        if self.widget is not None:
            self.widget._payload = self._view.content().pack()
        if self._handle is not None:
            self._handle.update(self._view._bundle(self.widget), raw=True)


def _in_terminal() -> bool:
    from IPython.core.getipython import get_ipython

    shell = get_ipython()
    return shell is not None and not hasattr(shell, "kernel")


def _in_batch() -> bool:
    """Whether a tool such as nbconvert runs the cell: it declares that nobody can type input.

    Given a widget, it would store the widget's script and export that in place of the picture.
    """
    from IPython.core.getipython import get_ipython

    request = getattr(get_ipython(), "parent_header", None) or {}
    return request.get("content", {}).get("allow_stdin") is False
