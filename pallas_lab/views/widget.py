"""The anywidget that carries a view, and answers its requests from the kernel."""

from collections.abc import Mapping
from typing import Any, Protocol

import anywidget
import traitlets

from pallas_lab.errors import PallasLabError
from pallas_lab.views.payload import Payload, plain


class Shown(Protocol):
    """What a widget needs of its `View`."""

    def answer(self, request: Any) -> Payload: ...

    def _script(self) -> str: ...

    def _bundle(self, widget: "ViewWidget", include: Any = None, exclude: Any = None) -> Any: ...


class ViewWidget(anywidget.AnyWidget):
    """A view as an ipywidget. Each entry of the view's state is a synced trait of that name."""

    _payload = traitlets.Bytes().tag(sync=True)
    _state_names: Any = traitlets.List().tag(sync=True)

    def __init__(self, view: Shown, packed: bytes, state: Mapping[str, Any]) -> None:
        self._esm = view._script()
        self._shown = view
        super().__init__(_payload=packed, _state_names=list(state))
        self.add_traits(
            **{
                name: traitlets.Any(plain(value), allow_none=True).tag(
                    sync=True, to_json=lambda value, _: plain(value)
                )
                for name, value in state.items()
            }
        )
        self.on_msg(self._reply)

    def current_state(self) -> dict[str, Any]:
        return {name: plain(getattr(self, name)) for name in self._state_names}

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """On its own, it is stored as its view is, and so outlives its kernel."""
        return self._shown._bundle(self, **options) if self.comm else None

    def _reply(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        reply = {"id": message.get("id")}
        if "request" not in message:
            self.send({**reply, "state": self.current_state()})
            return
        try:
            request = message["request"]
            packed = self._payload if request is None else self._shown.answer(request).pack()
        except PallasLabError as error:
            self.send({**reply, "error": str(error)})
        except (Exception, KeyboardInterrupt) as error:  # The page must hear back, whatever failed.
            self.send({**reply, "error": f"{type(error).__name__}: {error}"})
        else:
            self.send(reply, [packed])
