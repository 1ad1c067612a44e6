"""A remote host as its user meets it: the form, an edited kernel, and a link that drops."""

import re
import sys

import pytest

from tests.browser import expect
from tests.launch.panel import click, run_in_new_notebook, show_sidebar
from tests.launch.parts import write_files
from tests.views.test_host import SETUP

pytestmark = pytest.mark.browser

MY_KERNEL = """\
import jax
from jax.experimental import pallas as pl

def kernel(x_ref, out_ref):
    out_ref[...] = x_ref[...] + {}

def add(x):
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
"""
RUN = """\
import os, numpy as np, pallas_lab as lab, my_kernel
run = lab.run(my_kernel.add, np.ones((8, 128), np.float32))
print(run.outputs[0, 0] if run.ok else run.findings[0].locations, os.getenv("TEST_HOST"))
"""


def add_host(lab, **settings):
    defaults = {"name": "mine", "ssh": "tpu", "python": sys.executable, "grace_seconds": 600}
    lab.api("pallas-lab/hosts", "POST", defaults | settings)
    lab.api("pallas-lab/targets")


def test_simulate_move_run_edit_and_run_again(lab, page, sshd):
    add_host(lab)
    write_files(lab.root, {"my_kernel.py": MY_KERNEL.format(1)})
    fetch = "run.save('a.plrun'); from pallas_lab import fetch; fetch('a.plrun')"
    cells = ["%load_ext autoreload\n%autoreload 2", RUN, fetch]
    notebook = lab.open(page, cells, "pallas-simulator")
    notebook.run(0, 1)
    expect(notebook.output(1)).to_contain_text("2.0 None")

    card, dialog = show_sidebar(page).get_by_label("TPU on mine"), page.locator(".jp-Dialog")
    click(card, "Move here")
    expect(dialog).to_contain_text(f"Move {notebook.name} to TPU on mine?")
    expect(dialog).to_contain_text("Its variables are lost.")
    page.keyboard.press("Enter")
    expect(dialog).to_have_count(0)
    assert notebook.evaluate("run.ok") == "True"
    click(card, "Move here")
    click(dialog, "Move")
    expect(page.locator(".pl-tpu-status")).to_have_text("Target: TPU on mine")
    notebook.wait_for_kernel()
    notebook.run(0, 1)
    expect(notebook.output(1)).to_contain_text(f"2.0 {sshd.home}")

    write_files(lab.root, {"my_kernel.py": MY_KERNEL.format(2)})
    notebook.run(1, 2)
    expect(notebook.output(1)).to_contain_text(f"3.0 {sshd.home}")
    assert lab.api("pallas-lab/runs/from-mine/a.plrun")
    write_files(lab.root, {"my_kernel.py": MY_KERNEL.format("out_ref[...]")})
    notebook.run(1)
    expect(notebook.output(1)).to_contain_text(f"{lab.root}/my_kernel.py")


def test_the_state_shown_follows_the_link(lab, page, sshd, tmp_path):
    add_host(lab, grace_seconds=8)
    notebook = lab.open(page, ["import os; print(os.environ['TEST_HOST'])"], "pallas-host-mine")
    status = page.locator(".pl-tpu-status")
    hosts = (tmp_path / "hosts.ini").read_text()
    (tmp_path / "hosts.ini").write_text("a typo")
    card = show_sidebar(page).get_by_label("TPU on mine")
    expect(page.locator(".pl-tpu")).to_contain_text("hosts.ini, line 1")
    expect(status).to_have_text("Target: TPU on mine")
    (tmp_path / "hosts.ini").write_text(hosts)

    sshd.cut()
    expect(status).to_have_text("Target: TPU on mine · link down")
    expect(status).to_have_text("Target: TPU on mine · not running")
    expect(card).to_contain_text("Is the host running?")
    click(page.locator(".jp-Dialog"), "Ok")  # JupyterLab's own word that the kernel died.
    page.screenshot(path=tmp_path / "down.png")

    def restart():
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        notebook.wait_for_kernel()

    restart()
    with pytest.raises(AssertionError, match=r"(?s)was not run.*Is the host running"):
        notebook.run()
    sshd.up = True
    restart()
    notebook.run()
    expect(notebook.output(0)).to_contain_text(str(sshd.home))
    expect(status).to_have_text("Target: TPU on mine")


def test_add_edit_and_install_a_host_and_see_a_widget_from_it(lab, page, sshd, tmp_path):
    sshd.provide_uv()
    lab.visit(page)
    page.locator(".jp-LauncherCard", has_text="Add a TPU host").click()
    sidebar, dialog = page.locator(".pl-tpu"), page.locator(".jp-Dialog")
    form = sidebar.locator("form")
    expect(form.locator("option[value=tpu]")).to_have_count(1)
    form.get_by_text("Find with gcloud").click()
    form.get_by_label("Zone").fill("us-east5-b")
    click(form, "List TPU VMs")
    click(form, "pod · v5litepod-16 · READY")
    expect(form.get_by_label("SSH destination")).to_have_value("203.0.113.1, 192.0.2.2")
    expect(form.get_by_label("Reach it through")).to_have_value("iap")
    page.screenshot(path=tmp_path / "form.png")

    form.get_by_label("Name").fill("mine")
    form.get_by_label("SSH destination").fill("<b>a; b</b>")
    click(form, "Add")
    expect(form.get_by_role("alert")).to_contain_text("'<b>a; b</b>' must be an alias")
    form.get_by_label("SSH destination").fill("tpu")
    form.get_by_text("More settings").click()
    form.get_by_label("Identity file").fill("")
    form.get_by_label("Seconds to wait").fill("600")
    form.get_by_label("Python on the host").fill("absent")
    click(form, "Add")
    card = sidebar.locator("[data-kernel=pallas-host-mine]")
    expect(card).to_contain_text("absent does not run")
    expect(page.locator(".jp-LauncherCard", has_text="TPU on mine").first).to_be_visible()

    click(card, "Install")
    expect(dialog).to_contain_text("This will run on tpu:")
    expect(dialog).to_contain_text("mkdir -p ~/.local/share/pallas-lab")
    page.screenshot(path=tmp_path / "install.png")
    click(dialog, "Install")
    expect(card).to_contain_text("No TPU is attached to this host.")

    (sshd.home / "my runs").mkdir()
    click(card, "Edit")
    expect(form.get_by_label("Python on the host")).to_have_value(re.compile("pallas-lab"))
    form.get_by_text("More settings").click()
    form.get_by_label("Working directory").fill("~/my runs")
    click(form, "Save")
    expect(form).to_be_hidden()

    click(card, "New notebook")
    write_files(lab.root, {"bars.py": SETUP})
    code = "import os, ipywidgets; from bars import Bars; print(os.getcwd())\n"
    code += "ipywidgets.VBox([Bars(['a', 'b']).widget()])"
    notebook = run_in_new_notebook(lab, page, "Untitled.ipynb", code)
    expect(notebook.output(0)).to_contain_text(f"{sshd.home}/my runs")
    view = notebook.view(0, live=True)
    click(view, "b")
    expect(view.locator("output")).to_have_text("share 6.0")
    notebook.set_theme("dark")
    page.screenshot(path=tmp_path / "remote.png")

    click(card, "Remove")
    click(dialog, "Remove")
    expect(card).to_have_count(0)
    expect(page.locator(".pl-tpu-status")).to_have_text("Target: TPU on mine")
    click(sidebar.locator("[data-kernel=pallas-simulator]"), "Move here")
    click(dialog, "Move")
    expect(page.locator(".pl-tpu-status")).to_have_text("Target: TPU simulator")
    sshd.wait_until_empty()
