"""The one way in which JAX is patched: counted by reference, and in effect thread by thread."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from pallas_lab.frontend.private_jax import PATCH_POINTS, Point, source_info_util

# Else JAX would give the wrappers below as the line of every operation that they pass on.
source_info_util.register_exclusion(__file__)

State = TypeVar("State")
# Makes what stands at a point, from the point and from what stood there: None if nothing did.
Maker = Callable[[Point, Any], Any]
_ABSENT = object()
_lock = threading.Lock()


def _own(point: Point) -> Any:
    owner = point.owner
    if isinstance(owner, set):
        return True if point.key in owner else _ABSENT
    return (owner if isinstance(owner, dict) else vars(owner)).get(point.key, _ABSENT)


def _put(point: Point, value: Any) -> None:
    owner, key = point
    if isinstance(owner, set):
        (owner.discard if value is _ABSENT else owner.add)(key)
    elif isinstance(owner, dict):
        if value is _ABSENT:
            del owner[key]
        else:
            owner[key] = value
    elif value is _ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)


def patch_for_good(points: str, make: Maker) -> None:
    """Only for what must work outside any call of ours, and changes nothing that worked."""
    for point in PATCH_POINTS[points]:
        _put(point, make(point, _own(point)))


class Patches(Generic[State]):
    """Replacements that are in place while any thread is inside `applied`.

    Each thread sees the state of its own innermost block. A thread with none gets JAX's behaviour.
    """

    def __init__(self) -> None:
        self._makers: dict[str, Maker] = {}
        self._local = threading.local()
        self._users = 0
        self._replaced: list[tuple[Point, Any]] = []

    @property
    def state(self) -> State | None:
        blocks = getattr(self._local, "blocks", None)
        return blocks[-1] if blocks else None

    def replaces(self, points: str) -> Callable[[Maker], Maker]:
        """Registers a maker for some of `PATCH_POINTS`. What it makes must look at `state`."""
        return lambda make: self._makers.setdefault(points, make)

    def wraps(self, points: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Registers `wrapper(state, original, *args)` for functions among `PATCH_POINTS`."""

        def register(wrapper: Callable[..., Any]) -> Callable[..., Any]:
            def make(point: Point, original: Any) -> Any:
                original = original or getattr(point.owner, point.key)

                @functools.wraps(original)
                def patched(*args: Any, **options: Any) -> Any:
                    if (state := self.state) is None:
                        return original(*args, **options)
                    return wrapper(state, original, *args, **options)

                return patched

            self._makers[points] = make
            return wrapper

        return register

    @contextlib.contextmanager
    def applied(self, state: State) -> Iterator[None]:
        blocks = vars(self._local).setdefault("blocks", [])
        with contextlib.ExitStack() as undo:
            with _lock:
                self._users += 1
                undo.callback(self._leave)
                if self._users == 1:
                    self._install()
            blocks.append(state)
            undo.callback(blocks.pop)
            yield

    def _install(self) -> None:
        for name, make in self._makers.items():
            for point in PATCH_POINTS[name]:
                before = _own(point)
                _put(point, make(point, None if before is _ABSENT else before))
                self._replaced.append((point, before))

    def _leave(self) -> None:
        with _lock:
            self._users -= 1
            while not self._users and self._replaced:
                _put(*self._replaced.pop())
