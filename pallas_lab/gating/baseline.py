"""The baseline file: findings that a team accepts, and times that it wants to keep."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec

from pallas_lab.errors import PallasLabError
from pallas_lab.files import replacing

VERSION = 1
MOST_BYTES = 16 * 2**20


class Accepted(msgspec.Struct, forbid_unknown_fields=True):
    """Only the id decides what is allowed.

    Attributes:
      tests: The tests or scripts that had the finding. It is stale once they run without it.
      reason: For people to fill in. An update keeps it.
    """

    id: str
    headline: str = ""
    where: str = ""
    tests: list[str] = []
    reason: str = ""


class StoredTime(msgspec.Struct, forbid_unknown_fields=True):
    """`model` is `counts` or `bundles`."""

    seconds: float
    model: str
    topology: str


class Baseline(msgspec.Struct, forbid_unknown_fields=True):
    version: int = VERSION
    findings: list[Accepted] = []
    times: dict[str, StoredTime] = {}


class _Versioned(msgspec.Struct):
    version: int


def read(path: Path) -> Baseline:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise PallasLabError(f"The baseline {path} is over {MOST_BYTES >> 20} MiB.")
        text = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise PallasLabError(
                f"The baseline {path} has version {version}, and this Pallas Lab reads {VERSION}."
            )
        return msgspec.json.decode(text, type=Baseline)
    except OSError as error:
        raise PallasLabError(f"Cannot read the baseline {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PallasLabError(f"The baseline {path} is not UTF-8. Save it as that.") from None
    except msgspec.DecodeError as error:
        raise PallasLabError(f"The baseline {path} cannot be read: {error}.") from None


@contextlib.contextmanager
def updating(path: Path) -> Iterator[Baseline]:
    """The baseline, or a new one, to change in place. Processes take turns."""
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    with filelock.FileLock(Path(tempfile.gettempdir()) / f"pallas-lab-{name}.lock"):
        baseline = read(path) if path.exists() else Baseline()
        yield baseline
        baseline.findings.sort(key=lambda entry: entry.id)
        baseline.times = dict(sorted(baseline.times.items()))
        with replacing(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(baseline)) + b"\n")
