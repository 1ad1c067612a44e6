import re
import sys

import psutil

from pallas_lab.launch import link_state, targets
from pallas_lab.launch.hosts import Host, add_host
from tests.browser import wait_until
from tests.launch.parts import write_files

COLLECTIVE = """%%px
import functools, jax, numpy as np
from jaxlib import xla_client
gloo = xla_client._xla.make_gloo_tcp_collectives
xla_client._xla.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")

mesh, spec = jax.make_mesh((2,), ("x",)), jax.P("x")
mine = np.array([10.0 ** jax.process_index()])
x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, spec), mine)
total = jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=spec, out_specs=spec)
result = (jax.process_index(), total(x).addressable_data(0).item())
"""

DISPATCHED = """%%px
import pallas_lab as lab
from jax.experimental import pallas as pl

def double(x_ref, o_ref):
    o_ref[...] = 2 * x_ref[...]

def doubled_total(x):
    return jax.lax.psum(pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x), "x")

stand_ins = lab.Topology("v5e:2x2").mesh({"x": 2})
kernel = jax.shard_map(
    doubled_total, mesh=stand_ins, in_specs=spec, out_specs=spec, check_vma=False
)
rows = np.repeat(np.float32([1, 10]), 8 * 128).reshape(16, 128)
runs = [lab.run(total, x, target="cpu"), lab.run(kernel, rows, target="cpu")]
result = [(run.target, run.outputs.addressable_data(0).max().item()) for run in runs]
"""

STUBBORN = """%%px
import signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
open(f"stubborn{jax.process_index()}", "w").close()
print("ignoring signals", flush=True)
time.sleep(600)
"""


def register(*destinations):
    add_host(Host("pod", destinations, python=sys.executable, grace_seconds=600))
    targets.refresh_targets()
    return "pallas-host-pod"


def test_two_engines_run_a_collective_and_restart_together(sshd, start_kernel):
    kernel = start_kernel(register("tpu", "tpu-b"))
    output = kernel.run(COLLECTIVE)
    assert kernel.run("tpu_slice.view['result']") == "[(0, 11.0), (1, 11.0)]", output
    output = kernel.run(DISPATCHED)
    assert kernel.run("tpu_slice.view['result']") == str([[("cpu", 11.0), ("cpu", 22.0)]] * 2), (
        output
    )
    assert "ZeroDivisionError" in kernel.run("%px 1 / 0")
    stuck = kernel.run("%px total(x).block_until_ready() if jax.process_index() else 1 / 0")
    assert "Worker 0 failed (" in stuck and "ZeroDivisionError" in stuck
    assert "All engines of pod are restarting" in stuck

    kernel.begin(STUBBORN)
    kernel.read(until="ignoring signals")
    wait_until(lambda: len(list(sshd.home.glob("stubborn?"))) == 2)
    kernel.manager.interrupt_kernel()
    assert "ignored the interrupt" in kernel.read()

    output = kernel.run("%px import os; jax.process_index() == 1 and os._exit(3)")
    assert "worker 1 (tpu-b) is gone. It ended with status 3" in output
    assert "All engines of pod are restarting" in output
    kernel.run("%px state = ('os' in dir(), jax.distributed.is_initialized())")
    assert kernel.run("tpu_slice.view['state']") == "[(False, True), (False, True)]"

    local = psutil.Process(kernel.manager.provisioner.pid).children(recursive=True)
    assert local
    kernel.manager.shutdown_kernel(now=True)
    sshd.wait_until_empty()
    wait_until(lambda: not any(map(is_running, local)), "the controller to end")


def test_output_modules_and_files_of_every_worker(sshd, start_kernel, folder):
    write_files(folder, {"mine.py": "def value():\n    return 1"})
    kernel = start_kernel(register("tpu", "tpu-b"))
    shown = kernel.run("%%px\n%load_ext autoreload\n%autoreload 2\nimport mine\nprint('hi'); 6 * 7")
    plain = re.sub(r"\x1b\[[\d;]*m|:\d+(?=\]: )", "", shown)
    assert sorted(re.findall(r"\[stdout:\d\] hi\n|Out\[\d\]: 42|.", plain)) == [
        *("Out[0]: 42", "Out[1]: 42", "[stdout:0] hi\n", "[stdout:1] hi\n")
    ], shown
    write_files(folder, {"mine.py": "def value():\n    return 2", "new.py": "def f(): return 3"})
    assert kernel.run("import new; tpu_slice.view.apply_sync(new.f)") == "[3, 3]"
    kernel.run("%px got = mine.value()")
    assert kernel.run("tpu_slice.view['got']") == "[2, 2]"

    write_files(sshd.home, {"a.plrun": "saved"})
    kernel.run("%px from pallas_lab import fetch; fetch('a.plrun')")
    assert [path.parent.name for path in sorted(folder.glob("from-pod/*/a.plrun"))] == [
        *("worker-0", "worker-1")
    ]

    slow = "%px import time; time.sleep(600) if jax.process_index() else 1 / 0"
    assert "so the others were interrupted" in kernel.run(slow)
    assert kernel.run("tpu_slice.view['got']") == "[2, 2]"

    sshd.cut()
    kernel.begin("%px print('back')")
    kernel.read(until="is down. Reconnecting.")
    assert link_state.read(kernel.manager.connection_file).state == "reconnecting"
    sshd.up = True
    assert kernel.read().count("back") == 2

    dying = "view = tpu_slice.view; view.execute('import os; os._exit(3)', targets=1, block=True)"
    assert "worker 1 (tpu-b) is gone" in kernel.run(dying)
    assert "worker 1 (tpu-b) is gone" in kernel.run("view['got']")
    assert "All engines of pod are restarting" in kernel.run("tpu_slice.view['got']")


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_one_unreachable_host_is_named_and_the_others_end(sshd, start_kernel):
    kernel = start_kernel(register("tpu", "stranger"))
    assert "Cannot start on stranger. login: The host key is not known" in kernel.run("%px 1")
    sshd.wait_until_empty()
