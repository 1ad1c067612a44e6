"""Every private name of JAX that Pallas Lab uses, and every place where it patches JAX.

Nothing else imports `jax._src`. A JAX that lacks one of these names is refused when this loads.
"""

import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from pallas_lab.errors import PallasLabError

TESTED_VERSIONS = ("0.10.2", "0.12.2")
"""The oldest and the newest, which CI tests. Any other must pass the self-test."""

CPU_EXTREMES_DROP_NAN = jax.__version_info__ < (0, 12, 2)
"""On JAX 0.10.2 and 0.11.1, the CPU's maximum or minimum of a large array ignores a NaN."""


def unsupported_jax(problem: str) -> PallasLabError:
    oldest, newest = TESTED_VERSIONS[0], TESTED_VERSIONS[-1]
    return PallasLabError(
        f"Pallas Lab cannot be trusted on JAX {jax.__version__}: {problem}. It supports JAX "
        f"{oldest} to {newest}: pip install 'jax>={oldest},<={newest}'"
    )


try:
    from jax._src import callback as jax_callback
    from jax._src import compiler, dtypes, pjit, sharding_impls, source_info_util, xla_bridge
    from jax._src import config as jax_config
    from jax._src import core as jax_core
    from jax._src import mesh as jax_mesh
    from jax._src.interpreters import mlir, partial_eval, pxla
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir, passmanager
    from jax._src.lib.mlir.dialects import hlo
    from jax._src.pallas import core as pallas_core
    from jax._src.pallas import mpmd, pallas_call
    from jax._src.pallas import primitives as pallas_primitives
    from jax._src.pallas.mosaic import lowering as mosaic_lowering
    from jax._src.pallas.mosaic import pipeline, sc_core, sc_primitives, tpu_info
    from jax._src.pallas.mosaic import primitives as tpu_primitives
    from jax._src.state import primitives as state_primitives
    from jax._src.state import types as state_types
    from jax._src.state import utils as state_utils
    from jax.experimental.pallas import tpu_sc
except ImportError as error:
    raise unsupported_jax(str(error)) from error

# What is used of each module. `a|b` is a name that differs between versions.
NAMES = {
    "compiler": "get_compile_options",
    "dtypes": "itemsize_bits",
    "hlo": "CustomCallOp",
    "ir": "Attribute BoolAttr RankedTensorType StringAttr SymbolTable",
    "jax_callback": "_callback_op_sharding emit_python_callback",
    "jax_config": "_check_vma export_ignore_forward_compatibility "
    "hlo_source_file_canonicalization_regex include_full_tracebacks_in_locations "
    "traceback_filtering traceback_in_locations_limit use_shardy_partitioner",
    "jax_core": "JaxprEqn "
    "AbstractValue Jaxpr Literal Primitive ShapedArray Var eval_context eval_jaxpr "
    "eval_trace extend_axis_env_nd jaxprs_in_params new_jaxpr_eqn physical_aval "
    "set_current_trace top_axis_env "
    "trace_ctx",
    "jax_mesh": "empty_abstract_mesh empty_concrete_mesh get_abstract_mesh get_concrete_mesh",
    "mlir": "_lowerings _platform_specific_lowerings _uncacheable_primitives jaxpr_subcomp "
    "dtype_to_ir_type lower_fun register_lowering wrap_with_sharding_op",
    "mosaic_lowering": "LoweringException _uncacheable_primitives lowering_rules",
    "mpmd": "mpmd_map_p",
    "pallas_call": "pallas_call_p",
    "pallas_core": "BlockMapping _get_block_shape debug_checks_enabled get_interpret_effects",
    "pallas_primitives": "semaphore_signal_p semaphore_wait_p",
    "partial_eval": "DynamicJaxprTracer _cached_abstract_eval custom_staging_rules",
    "passmanager": "PassManager",
    "pipeline": "BufferedRef.copy_in BufferedRef.copy_out "
    "Scheduler.finalize|Scheduler.finalize_step _emit_pipeline_lowering_rule "
    "_pipeline_body_lowering_rule _transform_ref jaxpr_subcomp",
    "pjit": "_infer_params jit_p",
    "pxla": "ExecuteReplicated",
    "sc_core": "Indices get_sparse_core_info",
    "sc_primitives": "all_reduce_ffs_p all_reduce_population_count_p barrier_p fetch_and_add_p "
    "gather_p load_p masked_cummax_p masked_cummin_p masked_cumsum_p masked_sort_p pack_p "
    "parallel_loop_p scan_count_p scatter_p swap_p unpack_p",
    "sharding_impls": "UNSPECIFIED",
    "source_info_util": "Scope _source_info_context current new_source_info register_exclusion "
    "user_context",
    "state_primitives": "get_p swap_p",
    "state_types": "AbstractLinVal AbstractRef TransformedRef",
    "state_utils": "eval_bitcast_shape",
    "tpu_info": "TpuInfo get_tpu_info",  # Suites mock the public one.
    "tpu_primitives": "dma_start_p",
    "xla_bridge": "backends_are_initialized default_backend",
    "xla_client": "Client CompileOptions DeviceAssignment DeviceList make_cpu_client "
    "Traceback.code_addr2line",
}


def lookup(module: types.ModuleType, names: str) -> Any:
    """The first of `a.b|c` that the module has."""
    for name in names.split("|"):
        found: Any = module
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not None:
            return found
    raise unsupported_jax(f"{module.__name__} has no {names.replace('|', ' or ')}")


for _alias, _names in NAMES.items():
    for _name in _names.split():
        lookup(globals()[_alias], _name)


class Point(NamedTuple):
    """An attribute of an object, or an entry of a dict or a set, that may be replaced."""

    owner: Any
    key: Any


KERNEL_PRIMITIVES = (pallas_call.pallas_call_p, mpmd.mpmd_map_p)
_CORE_MAP = [getattr(pallas_core, name) for name in ("core_map_p",) if hasattr(pallas_core, name)]
_INFO = sys.modules[tpu_info.TpuInfo.__module__]  # JAX 0.12 moved it.
_USE_REFS = (
    *(state_primitives.get_p, state_primitives.swap_p, tpu_primitives.dma_start_p),
    *(pallas_primitives.semaphore_signal_p, pallas_primitives.semaphore_wait_p),
)

PATCH_POINTS: dict[str, list[Point]] = {
    # The author's code is told of the simulated chip.
    "platform": [Point(xla_client.Client, "platform"), Point(jax.Device, "platform")],
    "device": [
        Point(jax.Device, name) for name in ("device_kind", "num_cores", "coords", "core_on_chip")
    ],
    "device lists": [
        Point(jax, name)
        for name in ("devices", "local_devices", "device_count", "local_device_count")
    ],
    "default backend": [Point(jax, "default_backend")],
    "chip kind": [Point(_INFO, "get_device_kind")],
    "chip cores": [Point(_INFO, "get_num_device_cores")],
    "current mesh": [Point(jax.sharding, "get_abstract_mesh")],
    # For good, once Pallas Lab is imported: it acts only where JAX would raise an error.
    "SparseCore info": [Point(module, "get_sparse_core_info") for module in (sc_core, tpu_sc)],
    # While tracing.
    "use of a ref": [Point(primitive, "bind") for primitive in _USE_REFS],
    "jit trace": [Point(pjit, "_infer_params")],
    "result type": [Point(partial_eval, "_cached_abstract_eval")],
    "bitcast shape": [Point(state_utils, "eval_bitcast_shape")],
    "nested jit": [Point(partial_eval.custom_staging_rules, pjit.jit_p)],
    # While lowering for a TPU.
    "mosaic lowering cache": [
        Point(mosaic_lowering._uncacheable_primitives, primitive)
        for primitive in set().union(*mosaic_lowering.lowering_rules.values())
    ],
    # While converting the `emit_pipeline` primitive, whose meaning only its lowering rules give.
    "pipeline jaxpr": [Point(pipeline, "jaxpr_subcomp")],
    "pipeline ref": [Point(pipeline, "_transform_ref")],
    "pipeline constant": [Point(pipeline, n) for n in ("ir_constant",) if hasattr(pipeline, n)],
    # Under `lab.simulating`.
    "kernel call": [Point(primitive, "bind") for primitive in (*KERNEL_PRIMITIVES, *_CORE_MAP)],
    "kernel lowering": [
        Point(mlir._platform_specific_lowerings["cpu"], primitive)
        for primitive in KERNEL_PRIMITIVES
    ],
    "kernel lowering cache": [
        Point(mlir._uncacheable_primitives, primitive) for primitive in KERNEL_PRIMITIVES
    ],
    "jaxpr lowering": [Point(mlir, "jaxpr_subcomp")],
    "platform branch": [Point(jax.lax, "platform_dependent")],
    "compile options": [Point(compiler, "get_compile_options")],
    "new executable": [Point(pxla.ExecuteReplicated, "__init__")],
    "executable call": [Point(pxla.ExecuteReplicated, "__call__")],
}


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


PIPELINE_STAGES = {
    code: stage
    for stage, names in (
        ("fetch", "BufferedRef.copy_in"),
        ("write-back", "BufferedRef.copy_out"),
        ("end", "Scheduler.finalize|Scheduler.finalize_step"),
    )
    for code in _with_inner(lookup(pipeline, names).__code__)
}
"""The code of `emit_pipeline` by which its DMAs are recognised in tracebacks."""

_own_primitives: set[Any] = set()


def is_jaxs_own(primitive: Any) -> bool:
    """Whether a primitive's meaning is fixed. The author may edit the rules of their own."""
    if primitive not in _own_primitives:
        modules = [module for name, module in list(sys.modules.items()) if name[:4] == "jax."]
        members = (member for module in modules for member in list(vars(module).values()))
        _own_primitives.update(m for m in members if issubclass(type(m), jax_core.Primitive))
    return primitive in _own_primitives


def key_implementation(dtype: Any) -> Any:
    """The generator behind the dtype of a PRNG key."""
    return dtype._impl
