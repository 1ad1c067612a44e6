"""Stepping, breakpoints and the values at each stop, asked for as the page asks."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import pallas_lab as lab
from pallas_lab.stepping import tape
from tests.building import normal, ring, shaped, sharded, simulated

ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
X = normal(96, 128)


def shifted(x):
    m = jnp.max(x, axis=1, keepdims=True)  # 1
    return x - m


def kernel(x_ref, o_ref):
    x = x_ref[...]  # 6
    e = jnp.exp(shifted(x))

    def body(k, total):
        more = total + k  # 10
        return more

    z = lax.fori_loop(0, 2, body, e)  # 13
    o_ref[...] = z
    o_ref[2:4, :] = jnp.log(x[:2])


FIRST = shifted.__code__.co_firstlineno


class Page:
    def __init__(self, run):
        self.view, self.stop = run._view(), None
        self.file = [file["path"] for file in self.view._files].index(__file__)

    def go(self, how, direction=1, **more):
        start = {"lane": 0, "time_ns": 0}
        if self.stop:
            start = {"lane": self.stop["lane"], "time": self.stop["time"]}
        answer = self.view.answer({"go": {"how": how, "direction": direction} | start | more}).data
        self.stop, self.note = answer["stop"], answer["note"]
        return self.stop["frames"][0]["line"] - FIRST

    def run(self, line, condition="", direction=1):
        mark = {"file": self.file, "line": FIRST + line, "condition": condition}
        return self.go("run", direction, breakpoints=[mark])

    def row(self, name):
        rows = (row for frame in self.stop["frames"] for row in frame["rows"])
        return next(row for row in rows if row["name"] == name)

    def value(self, row, **more):
        row = self.row(row) if isinstance(row, str) else row
        return self.view.answer({"value": {"row": row, **more}}).data


@pytest.fixture(scope="module")
def run():
    call = pl.pallas_call(kernel, shaped(24, 128), grid=(3,), in_specs=[ROWS], out_specs=ROWS)
    return lab.simulate(sharded(call, ring()), X)


def test_steps_go_into_over_and_out_of_helpers_and_round_loops_and_back(run):
    page = Page(run)
    lines = [6, 7, 1, 2, 7, 13, 10, 10, 14, 15, 15, 6]
    assert [page.go("into") for _ in lines] == lines
    assert page.stop["step"] == (1,)
    assert [page.go("into", -1) for _ in lines[1:]] == lines[-2::-1]
    page.go("into", -1)
    assert page.note == "This core runs no earlier line."
    assert [page.go("over") for _ in range(3)] == [7, 13, 10]
    assert [page.go(how, -1) for how in ("over", "into", "into")] == [13, 7, 2]
    assert [page.go("out"), page.go("over")] == [7, 13]


@pytest.mark.parametrize("reach", [600, 2])
def test_values_are_exact_in_both_directions(run, reach, monkeypatch):
    monkeypatch.setattr(tape, "_WINDOW_POINTS", reach)
    page = Page(run)
    page.view._variables._stepper._window = None
    for direction, steps in ((1, (0, 1, 2)), (-1, (1, 0))):
        for step in steps:
            page.run(2, direction=direction)
            block = X[8 * step : 8 * step + 8]
            assert np.float32(page.value("m", index="5")["text"]) == block[5].max()
            assert page.value("x_ref", index="[3, -1]")["text"] == str(block[3, -1])
            assert page.value("o_ref")["text"] == "nan"
    with pytest.raises(lab.PallasLabError, match=r"no index into the shape \[8, 1\]"):
        page.value("m", index="8, 0")


@pytest.mark.parametrize("condition", ["x=2, step=1, k=1", "device == 'x=2' and step[0] * k == 1"])
def test_a_breakpoint_with_a_condition(run, condition):
    page = Page(run)
    assert page.run(10, condition) == 10
    assert (page.stop["lane"], page.stop["step"], page.row("k")["text"]) == (2, (1,), "1")
    page.run(10, condition)
    assert page.note == "No later breakpoint is met."


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("k >", "not a Python"),
        ("print(1)", "may use only"),
        ("e > 0", "names e, which is no scalar"),
    ],
)
def test_a_bad_condition_says_why(run, condition, message):
    with pytest.raises(lab.PallasLabError, match=message):
        Page(run).run(10, condition)


def test_from_a_nan_to_the_write_and_the_operands_that_made_it(run):
    page = Page(run)
    page.run(15)
    page.go("over")
    assert page.stop["is_end"] and page.row("o_ref")["not_finite"] == (X[:2] < 0).sum()
    index = page.value("o_ref", not_finite=True)["index"]
    assert index == (2, np.argmax(X[0] < 0))
    write = {"row": page.row("o_ref"), "index": list(index)}
    assert [page.go("write", -1, **write), page.go("write", -1, **write)] == [15, 14]
    assert page.go("write", 1, **write) == 15
    page.go("over", -1)
    row, trail = page.row("z"), []
    while origin := page.value(row).get("origin"):
        trail.append((row["name"], origin["operation"]))
        row = origin["operands"][0]
    assert [*trail, row["name"]] == [
        *[("z", "a loop"), ("more", "add"), ("total", "a loop"), ("more", "add")],
        *[("total", "a loop"), ("e", "exp"), ("sub(…)", "sub"), ("x", "load"), "x_ref"],
    ]


def test_a_clicked_line_shows_what_it_makes(run):
    page = Page(run)
    assert page.go("line", file=page.file, line=FIRST + 7) == 7
    assert [(row["name"], row["text"][-3:]) for row in page.stop["made"]] == [("e", "1.0")]


def test_a_deadlocked_core_stops_at_its_wait():
    run = simulated("faulty/receive_before_send")
    go = {"how": "stay", "lane": 1, "time_ns": run._view().state()["cursor"]}
    stop = run._view().answer({"go": go}).data["stop"]
    assert stop["frames"][0]["line"] == run.findings[0].locations[0].line
    again = run._view().answer({"go": {"how": "into", "lane": 1, "time": stop["time"]}}).data
    assert not again["moved"]
