"""A progress bar for a known number of cases."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm


@contextlib.contextmanager
def counting(title: str, total: int, is_shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function that takes the count so far.

    In a notebook it is text, since a widget would leave "model not found" in the saved file.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not (is_shown and hasattr(shell, "kernel")):
        with tqdm(total=total, desc=title, leave=False, disable=not is_shown) as bar:
            yield lambda done: bar.update(done - bar.n)
        return
    from IPython.display import display

    def text(done: int) -> dict[str, str]:
        return {
            "text/plain": tqdm.format_meter(done, total, time.monotonic() - start, prefix=title)
        }

    start = time.monotonic()
    handle = display(text(0), raw=True, display_id=True)
    try:
        yield lambda done: handle.update(text(done), raw=True)
    finally:
        handle.update({"text/plain": ""}, raw=True)
