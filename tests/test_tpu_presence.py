import os
import subprocess
import sys

import pytest


def printed(script, **variables):
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    env |= {"TPU_SKIP_MDS_QUERY": "1", **variables}
    return subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()


@pytest.mark.libtpu
@pytest.mark.parametrize("modules", ["pallas_lab, jax", "jax, pallas_lab"])
def test_importing_keeps_jax_on_the_cpu(modules):
    script = f"import os, {modules}; print(jax.config.jax_platforms, 'JAX_PLATFORMS' in os.environ)"
    assert printed(script) == ["cpu", "False"]


def test_the_users_choice_of_platforms_stands():
    script = "import sys, pallas_lab; print('jax' in sys.modules); import jax; "
    script += "print(jax.config.jax_platforms)"
    assert printed(script, JAX_PLATFORMS="cuda,cpu") == ["False", "cuda,cpu"]
