"""What a live run can be asked afterwards, by running it again."""

from collections.abc import Iterable

import numpy as np

from pallas_lab.dispatch.replaying import Replay
from pallas_lab.record.run_record import Record
from pallas_lab.simulator.capture import Stamp, capture


class Inspector:
    """Attributes:
    record: That of the run, without its outputs.
    """

    def __init__(self, replay: Replay, record: Record) -> None:
        self.replay, self.record = replay, record

    def event_values(self, stamps: Iterable[Stamp]) -> dict[Stamp, np.ndarray]:
        return capture(lambda listener: self.replay(listener=listener), stamps)
