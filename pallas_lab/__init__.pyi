# The public names. `__init__.py` reads this file, and loads each on first use.

from . import examples as examples
from . import strategies as strategies
from . import transfer as transfer
from .compiler.report import CompileReport as CompileReport
from .dispatch.comparing import compare as compare
from .dispatch.compiling import compile as compile
from .dispatch.compiling import compile_for as compile_for
from .dispatch.compiling import compile_log as compile_log
from .dispatch.compiling import lint as lint
from .dispatch.differing import first_difference as first_difference
from .dispatch.estimation import estimate as estimate
from .dispatch.exploring import explore as explore
from .dispatch.interception import simulating as simulating
from .dispatch.running import run as run
from .dispatch.sharding_calls import placement as placement
from .dispatch.sharding_calls import reshard_plan as reshard_plan
from .dispatch.sharding_calls import shardings as shardings
from .dispatch.simulation import simulate as simulate
from .dispatch.sweeping import sweep as sweep
from .dispatch.verifying import verify as verify
from .errors import KernelError as KernelError
from .errors import PallasLabError as PallasLabError
from .gating.time_guard import guard_time as guard_time
from .launch.fetching import fetch as fetch
from .primitives.custom import register_primitive as register_primitive
from .results.finding import Finding as Finding
from .results.loading import load as load
from .results.run import Run as Run
from .results.trace import Trace as Trace
from .topology import Topology as Topology

__version__: str
