import collections
import contextlib
import functools
import socket
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from jax import NamedSharding, P
from jax.experimental.layout import Format, Layout

import pallas_lab as lab
from pallas_lab.transfer import TransferError, pulling, serving
from tests.browser import wait_until
from tests.sharding.strategies import cpu_mesh, seeded, shardings
from tests.transfer import peer

pull = functools.partial(lab.transfer.pull, timeout_seconds=60)
STEP = jax.ShapeDtypeStruct((), "int32")


@contextlib.contextmanager
def other_process():
    command = [sys.executable, "-P", peer.__file__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            child.address = child.stdout.readline().strip()
            yield child
        finally:
            child.kill()


@pytest.fixture(scope="module")
def sender():
    with other_process() as child:
        yield child


def still_serves(sender):
    np.testing.assert_array_equal(pull(sender.address, "model")["w"], peer.WEIGHTS)


def freeze_before_the_bytes(monkeypatch, child, then):
    """Stops the sender once all is agreed, and calls `then` when the receiver starts to wait."""
    process, connect, wait = psutil.Process(child.pid), pulling.end_at, pulling._Sender.wait

    def freeze(*arguments):
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        return connect(*arguments)

    monkeypatch.setattr(pulling, "end_at", freeze)
    monkeypatch.setattr(pulling._Sender, "wait", lambda self, *a: (then(self), wait(self, *a)))
    return process


@settings(seeded, max_examples=25)
@given(shardings(2, ("device", "pinned_host")))
def test_any_sharding_can_be_asked_for(sender, sharding):
    like = {"w": jax.ShapeDtypeStruct((64, 32), "float32", sharding=sharding), "step": STEP}
    tree = pull(sender.address, "model", like)
    assert tree["w"].sharding == sharding and tree["step"] == 7
    for shard in tree["w"].addressable_shards:
        np.testing.assert_array_equal(shard.data, peer.WEIGHTS[shard.index])
    assert lab.transfer.log()[-1].size_bytes == peer.WEIGHTS.nbytes + 4


def test_trees_dtypes_and_keys_arrive_as_they_left(sender):
    tree, expected = pull(sender.address, "assorted"), jax.device_put(peer.assorted())
    assert jax.tree.structure(tree) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(tree), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    keys = jax.random.split(jax.random.key(3))
    assert (pull(sender.address, 12, keys) == keys).all()


@pytest.mark.parametrize(
    ("name", "like", "words"),
    [
        ("modle", None, "Nothing is served as 'modle'. The sender serves 'model'"),
        ("model", {"w": peer.WEIGHTS.T, "step": STEP}, r"float32\[64, 32\].*float32\[32, 64\]"),
        ("model", {"w": peer.WEIGHTS.view("int32"), "step": STEP}, "expects int32"),
        ("model", {"w": peer.WEIGHTS}, r"has tree\['step'\], but like= does not"),
        ("model", {"v": peer.WEIGHTS, "step": STEP}, r"like= has tree\['v'\]"),
        ("model", {"w": "rows", "step": STEP}, "has a str"),
        ("model", NamedSharding(cpu_mesh((8,)), P("x")), "cannot have the sharding"),
        ("model", NamedSharding(lab.Topology("v5e").mesh({"x": 4}), P()), "needs real devices"),
        (None, None, "A name is"),
    ],
)
def test_a_wrong_request_is_refused_and_the_sender_survives(sender, name, like, words):
    with pytest.raises(TransferError, match=words):
        pull(sender.address, name, like)
    still_serves(sender)


def test_only_loopback_listens_and_the_key_is_needed(sender):
    still_serves(sender)
    sockets = psutil.Process(sender.pid).net_connections("inet")
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    place, key = sender.address.split("/")
    with pytest.raises(TransferError, match="key is wrong") as refusal:
        pull(f"{place}/{key[:-1]}", "absent")
    assert "model" not in str(refusal.value) and key[:-1] not in repr(lab.transfer.log())
    with pytest.raises(TransferError, match="host:port/key"):
        pull(place, "model")
    with socket.create_connection(("127.0.0.1", int(place.split(":")[1]))) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n")
        assert b"error" in stranger.makefile("rb").readline()
    still_serves(sender)


def test_absent_silent_and_foreign_peers():
    with socket.socket() as mock:
        mock.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{mock.getsockname()[1]}/key"
        with pytest.raises(TransferError, match="cannot be reached"):
            pull(address, "model")
        mock.listen()

        def greet():
            with mock.accept()[0] as connection:
                connection.sendall(b"Welcome\n")
                connection.makefile("rb").read()

        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(TransferError, match="does not answer as"):
            pull(address, "model")
        with pytest.raises(TransferError, match=r"did not finish within 0\.1 s"):
            pull(address, "model", timeout_seconds=0.1)


def _expire(conversation):
    conversation._deadline._end = 0


def _interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("then", "error", "words"),
    [(_expire, TransferError, "did not finish"), (_interrupt, KeyboardInterrupt, "Interrupted")],
)
def test_giving_up_on_a_stalled_sender_harms_neither_side(sender, monkeypatch, then, error, words):
    with monkeypatch.context() as patch:
        process = freeze_before_the_bytes(patch, sender, then)
        try:
            with pytest.raises(error):
                pull(sender.address, "model")
        finally:
            process.resume()
    assert words in lab.transfer.log()[-1].error
    still_serves(sender)


def test_a_sender_that_dies_midway(monkeypatch):
    with other_process() as child:
        freeze_before_the_bytes(monkeypatch, child, lambda _: (child.kill(), child.wait()))
        with pytest.raises(TransferError, match=r"went away|failed"):
            pull(child.address, "model")


def test_a_receiver_that_dies_midway():
    with lab.transfer.serve("orphan", jnp.ones(1 << 22)) as server:
        command = [sys.executable, "-P", peer.__file__, "die", server.address, "orphan"]
        assert subprocess.run(command).returncode == 3
        (error,) = wait_until(
            lambda: [e.error for e in lab.transfer.log() if e.name == "orphan" if e.error]
        )
        assert error == "The receiver went away."
        assert pull(server.address, "orphan").sum() == 1 << 22


def test_a_receiver_that_stalls_midway_holds_up_no_later_one():
    with lab.transfer.serve("stalled", [jnp.ones(1 << 20)] * 32) as server:
        command = [sys.executable, "-P", peer.__file__, "stall", server.address, "stalled"]
        with subprocess.Popen(command) as child:
            try:
                wait_until(
                    lambda: [e for e in lab.transfer.log() if e.name == "stalled" and e.error]
                )
                wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
                assert pull(server.address, "stalled")[-1].sum() == 1 << 20
            finally:
                child.kill()


def test_an_array_that_spans_hosts_is_pulled_from_each():
    array = jax.device_put(peer.WEIGHTS, NamedSharding(cpu_mesh((4,)), P("x")))
    with lab.transfer.serve("w", array) as first, lab.transfer.serve("w", array) as second:
        for server, foreign in ((first, slice(2)), (second, slice(2, 4))):
            shards = server._offers["w"][1][0].shards
            for box in list(shards)[foreign]:
                del shards[box]
        np.testing.assert_array_equal(pull([first.address, second.address], "w"), peer.WEIGHTS)
        with pytest.raises(TransferError, match="pass all their addresses"):
            pull(first.address, "w")
        second.serve("w", array.T)
        with pytest.raises(TransferError, match="serve different"):
            pull([first.address, second.address], "w")


def test_bytes_in_another_layout_are_not_reinterpreted(monkeypatch):
    monkeypatch.setattr(serving, "layout_text", lambda _: "{1,0:T(8,128)}")
    with (
        lab.transfer.serve("w", peer.WEIGHTS) as server,
        pytest.raises(TransferError, match=r"in the layout \{1,0:T\(8,128\)\}"),
    ):
        pull(server.address, "w")


def test_an_array_that_really_lies_by_columns_is_refused():
    x = jnp.arange(6.0).reshape(2, 3)
    by_columns = jax.device_put(x, Format(Layout((1, 0)), x.sharding))
    with (
        lab.transfer.serve("x", by_columns) as server,
        pytest.raises(TransferError, match="in the layout"),
    ):
        pull(server.address, "x")


def test_the_life_of_a_server():
    state = collections.namedtuple("State", "mean count")(jnp.ones(3), jnp.int32(2))
    with lab.transfer.serve("state", state) as server:
        assert server.address.split("/")[1] not in repr(server)
        assert pull(server.address, "state")["count"] == 2
        assert pull(server.address, "state", state).count == 2
        state.mean.delete()
        with pytest.raises(TransferError, match=r"tree\.mean was deleted or donated"):
            pull(server.address, "state")
        server.withdraw("state")
        with pytest.raises(TransferError, match="serves nothing"):
            pull(server.address, "state")
        with pytest.raises(TransferError, match=r"tree\['name'\] is a str"):
            server.serve("bad", {"name": "text"})
        with pytest.raises(TransferError, match="Cannot listen"):
            lab.transfer.Server(port=int(server.address.split("/")[0].split(":")[1]))
        with pytest.raises(TransferError, match="timeout_seconds must"):
            pull(server.address, "state", timeout_seconds=float("inf"))
    with pytest.raises(TransferError, match="is closed"):
        server.serve("state", 1)


def test_the_log(sender):
    lab.transfer.log(clear=True)
    pull(sender.address, "model")
    with pytest.raises(TransferError):
        pull(sender.address, "absent")
    log = lab.transfer.log()
    assert list(log.table.status) == ["done", "failed"]
    assert log[0].bytes_per_second == 8196 / log[0].seconds
    assert repr(log).startswith("2 transfers, 8 KiB pulled, 1 failed")
