"""The tutorials' finished kernels, to call or to copy.

They are plain Pallas, so they run on a TPU as they do in `lab.simulate`. Call those that take an
`axis_name` inside `jax.shard_map(..., check_vma=False)`, as you would `jax.lax.all_gather`.
"""

from pallas_lab.examples.collective_matmul import all_gather_matmul
from pallas_lab.examples.collectives import all_gather, all_reduce, reduce_scatter, ring_shift
from pallas_lab.examples.embedding import embedding_lookup
from pallas_lab.examples.pipelined_matmul import matmul
from pallas_lab.examples.streaming import double_buffered

__all__ = [
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "double_buffered",
    "embedding_lookup",
    "matmul",
    "reduce_scatter",
    "ring_shift",
]
