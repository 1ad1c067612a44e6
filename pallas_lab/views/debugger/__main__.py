"""Prints the debugger of a saved run as JSON, for the Jupyter server, which may not import JAX."""

import json
import sys
from pathlib import Path

from pallas_lab.errors import PallasLabError
from pallas_lab.results.loading import read
from pallas_lab.views.debugger import Debugger

if __name__ == "__main__":
    path = Path(sys.argv[1])
    try:
        with path.open("rb") as file:
            json.dump(Debugger(read(file, path.name)).standalone(), sys.stdout)
    except PallasLabError as error:
        sys.exit(str(error))
