"""ipyparallel's client, made to fail when its engines are gone, and the output of their cells."""

import sys
from collections.abc import Callable
from typing import Any

import ipyparallel
from IPython.display import display, publish_display_data


class EngineClient(ipyparallel.Client):
    """Our engines are never declared dead by heartbeat, so a request to one would wait for ever.

    Attributes:
      check: Called before each request. It raises if the engines are gone.
    """

    check: Callable[[], None] = staticmethod(lambda: None)

    def activate(self, *args: Any, **kwargs: Any) -> None:
        """Keeps our `px` in the place of ipyparallel's."""

    def abandon(self, reason: str) -> None:
        """Fails every request that awaits an answer. Any thread may call this."""

        def fail() -> None:
            for future in list(self._futures.values()):
                if not future.done():
                    future.set_result(ipyparallel.RemoteError("EngineError", reason, reason))
            for output in list(self._output_futures.values()):
                if not output.done():
                    output.set_result(None)

        if not self._closed:
            self._io_loop.add_callback(fail)

    def _stop_scheduling_tasks(self) -> None:
        """ipyparallel 9 takes worker 1 joining before worker 0 for a lost engine, and warns."""

    def _send(self, *args: Any, **kwargs: Any) -> Any:
        self.check()
        return super()._send(*args, **kwargs)


class CellOutput:
    """Shows what one engine's cell has printed and displayed since the last look, once."""

    def __init__(self, worker: int, result: Any) -> None:
        self.worker, self.result = worker, result
        self._shown = {"stdout": 0, "stderr": 0, "outputs": 0}

    @property
    def is_done(self) -> bool:
        return bool(self.result.ready())

    @property
    def has_failed(self) -> bool:
        return self.is_done and not self.result.successful()

    def show(self, *, last: bool = False) -> None:
        """Only whole lines, until the `last` look, so that the workers' lines do not mix."""
        if last and self.is_done:
            self.result.wait_for_output(5)
        said = self.result.metadata
        for name in ("stdout", "stderr"):
            text = said[name][self._shown[name] :]
            text = text if last else text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
            self._shown[name] += len(text)
            lines = [f"[{name}:{self.worker}] {line}\n" for line in text.splitlines()]
            print("".join(lines), end="", file=getattr(sys, name))
        for output in said["outputs"][self._shown["outputs"] :]:
            self._shown["outputs"] += 1
            print(f"[output:{self.worker}]", flush=True)
            publish_display_data(output["data"], output["metadata"])
        if last and self.is_done and not self.has_failed and said["execute_result"]:
            display(self.result.get())
