"""Stepping, breakpoints, witnesses and the notebook's keys, in one session of JupyterLab."""

import os

import numpy as np
import pytest

from tests.browser import expect, wait_until
from tests.kernels import cases

pytestmark = pytest.mark.browser

SOFTMAX = """\
def shifted(x):
    m = jnp.max(x, axis=1, keepdims=True)
    return x - m

def softmax(x_ref, o_ref):
    x = x_ref[...]
    e = jnp.exp(shifted(x))
    z = e.sum(axis=1, keepdims=True)
    o_ref[...] = e / z

    @pl.when(pl.program_id(0) > 5)
    def _():
        o_ref[...] = x

x = np.arange(64 * 128, dtype=np.float32).reshape(64, 128) / 64
x[41, 3] = 12345.5
x[42, 7] = np.inf
rows, spec = pl.BlockSpec((8, 128), lambda i: (i, 0)), jax.P("x")
call = pl.pallas_call(softmax, jax.ShapeDtypeStruct((16, 128), x.dtype), grid=2, in_specs=[rows], out_specs=rows)
mesh = lab.Topology("v5e:2x2").mesh({"x": 4})
run = lab.simulate(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False), x)
run"""  # noqa: E501
IMPORTS = """\
import runpy, jax, jax.numpy as jnp, numpy as np, pallas_lab as lab
from jax.experimental import pallas as pl"""
RACE = f"""\
case = runpy.run_path({str(cases.HERE / "faulty/allreduce_run_ahead.py")!r})
fn, args = case["build"](mesh)
racy = lab.simulate(fn, *args)
racy"""


def photograph(notebook, view, name):
    """For a person to look at, if `PALLAS_LAB_SCREENSHOTS` names a folder."""
    for theme in ("dark", "light") if (folder := os.environ.get("PALLAS_LAB_SCREENSHOTS")) else ():
        notebook.set_theme(theme)
        view.screenshot(path=f"{folder}/{name}-{theme}.png")


def step(view, key, line):
    view.get_by_role("listbox", name="Source").press(key)
    expect(view.locator(".row.stopped")).to_have_attribute("data-line", str(line))


def variable(view, name):
    return view.locator(f".scope:not(.made) [data-name='{name}']").first


def steps_through_a_softmax(view):
    value = view.locator(".value-table .about b")
    expect(view.locator(".row", has_text="never ran")).to_have_attribute("data-line", "13")
    for key, line in [("F10", 6), ("F10", 7), ("F11", 2), ("F10", 3)]:
        step(view, key, line)
    variable(view, "m").click()
    expect(value).to_have_text(f"m[0, 0] = {127 / 64}")
    for key, line in [("Shift+F11", 7), ("n", 8), ("n", 9)]:
        step(view, key, line)
    e = np.exp(np.arange(-127, 1, dtype=np.float32) / 64)
    for name, wanted in (("e", e[0]), ("z", e.sum())):
        variable(view, name).click()
        expect(value).to_contain_text(f"{name}[0, 0] = ")
        assert float(value.inner_text().split()[-1]) == pytest.approx(wanted, rel=1e-6)
    view.locator(".origin").get_by_role("button", name="e", exact=True).click()
    expect(view.locator(".origin")).to_have_text("exp of sub(…), on line 7")


def stops_on_one_chip_and_steps_back(view):
    value, index = view.locator(".value-table .about b"), view.get_by_label("Go to index")
    view.locator("[data-line='9'] .gutter").click()
    view.get_by_label("Condition of line 9").fill("x=2, step=1")
    view.get_by_label("Run to a breakpoint").click()
    expect(view.locator(".where")).to_have_text("x=2, grid step (1)")
    variable(view, "x_ref").click()
    expect(value).to_contain_text("x_ref[")
    index.fill("1, 3")
    index.press("Enter")
    expect(value).to_have_text("x_ref[1, 3] = 12345.5")
    variable(view, "e").click()
    expect(value).to_have_text("e[1, 3] = 1.0")
    view.get_by_label("Find the next NaN or infinity").click()
    expect(value).to_have_text("e[2, 7] = nan")
    step(view, "Shift+F10", 8)
    step(view, "u", 7)
    step(view, "u", 3)
    expect(variable(view, "m")).to_contain_text("12345.5 1 not finite")
    view.locator("[data-line='8'] .code").click()
    expect(view.locator(".made .variable")).to_contain_text("z float32[8, 1]")
    expect(value).to_contain_text("z[2, 0] = nan")


def opens_a_witness(view):
    view.get_by_role("button", name="Replay this race").click()
    witness = view.locator(".run:visible", has_text="One legal order")
    expect(witness.get_by_role("region", name="Finding")).to_contain_text("of output change")
    expect(witness.locator(".outcome figcaption")).to_contain_text(
        ["output of the run", "in this order", "of 4,096 differ"]
    )
    step(witness, "F10", 26)
    return witness


def test_stepping_a_witness_and_the_notebook_around_them(jupyter, page):
    page.set_viewport_size({"width": 1400, "height": 1400})
    notebook = jupyter.open(page, [IMPORTS, SOFTMAX, RACE])
    notebook.run()
    view, racy = notebook.view(1, live=True), notebook.view(2, live=True)
    steps_through_a_softmax(view)
    stops_on_one_chip_and_steps_back(view)
    photograph(notebook, view, "stepping")

    time = view.locator(".time").inner_text()
    view.get_by_label("Step forward").focus()
    page.keyboard.press("ArrowRight")
    expect(view.locator(".time")).not_to_have_text(time)
    page.keyboard.press("x")  # To the notebook, that would cut the cell.
    page.keyboard.press("Control+s")
    wait_until(lambda: "pallas-lab.view" in notebook.path.read_text(), "the notebook to be saved")
    expect(page.locator(".jp-Cell")).to_have_count(3)

    witness = opens_a_witness(racy)
    photograph(notebook, racy, "witness")
    witness.get_by_label("Back to the run").click()
    expect(racy.locator("header")).to_contain_text("3 errors")

    racy.get_by_label("Open in a panel").click()
    docked = page.locator(".pl-docked .pl-view[data-live=true]")
    docked.get_by_label("Time cursor").fill("500")
    expect(racy.locator(".time")).to_have_text(docked.locator(".time").inner_text())
    photograph(notebook, page, "docked")

    view.get_by_role("listbox", name="Source").click()
    page.keyboard.press("Escape")
    expect(page.locator(".jp-Cell").nth(1)).to_be_focused()
    view.get_by_role("listbox", name="Source").click()
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-InputPrompt").nth(1)).to_have_text("[4]:")

    notebook.evaluate("run.save('again.plrun')")
    notebook.evaluate("racy.save('other.plrun')")
    notebook.command("docmanager:open", path="again.plrun")
    opened = page.locator(".pl-saved-run")
    expect(opened.locator("header")).to_contain_text("softmax")
    opened.locator("[data-line='8']").click()
    expect(opened.locator(".cards")).to_contain_text("keeps only the values at its findings")
    (jupyter.root / "other.plrun").replace(jupyter.root / "again.plrun")
    expect(opened.locator("header")).to_contain_text("3 errors")


LOOKUP = """\
table = np.arange(200 * 128, dtype=np.float32).reshape(200, 128)
ids = np.arange(256, dtype=np.int32) * 7 % 200
lab.simulate(lab.examples.embedding_lookup, table, ids, topology="v6e")"""


def test_subcores_open_under_their_sparsecore_and_step(jupyter, page):
    page.set_viewport_size({"width": 1400, "height": 1400})
    notebook = jupyter.open(page, [IMPORTS, LOOKUP])
    notebook.run()
    view = notebook.view(1, live=True)
    schedule = view.locator("[data-panel=schedule]")
    groups = schedule.locator("button.name", has_text="SparseCore")
    expect(groups).to_have_text(["SparseCore 0", "SparseCore 1"])
    expect(schedule.locator(".name.within")).to_have_count(0)
    photograph(notebook, view, "collapsed")
    groups.nth(1).click()
    expect(schedule.locator(".name.within").first).to_have_text("subcore 0")

    view.get_by_label("Core to follow").select_option(label="SparseCore 1 subcore 2")
    view.get_by_label("Run back to a breakpoint").focus()
    view.locator(".row", has_text="gather(i).wait()").locator(".gutter").click()
    view.get_by_label("Run to a breakpoint").click()
    expect(view.locator(".where")).to_have_text("SparseCore 1 subcore 2")
    expect(variable(view, "first").locator(".held")).to_have_text("144")
    variable(view, "own_ids").click()
    expect(view.locator(".value-table .about b")).to_have_text(f"own_ids[0] = {144 * 7 % 200}")
    photograph(notebook, view, "subcores")
