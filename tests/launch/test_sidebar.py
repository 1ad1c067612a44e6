import re
import socket

import nbformat
import pytest

from pallas_lab.launch import tutorials
from tests.browser import Notebook, expect
from tests.launch.panel import click, run_in_new_notebook, show_sidebar
from tests.launch.parts import holding

pytestmark = pytest.mark.browser


def test_with_no_tpu_the_simulator_and_the_tutorials_are_offered(jupyter, page):
    jupyter.visit(page)
    for title in ("TPU simulator", "Pallas tutorials", "Add a TPU host"):
        card = page.locator(".jp-LauncherCard[data-category=Notebook]", has_text=title)
        expect(card).to_be_in_viewport(ratio=0.99)
    sidebar = show_sidebar(page)
    expect(sidebar).to_contain_text("No TPU is attached to this machine.")
    expect(sidebar.get_by_role("button")).to_have_text(["New notebook", "Tutorials", "Add a host"])

    edited = jupyter.root / tutorials.DIRECTORY / tutorials.FIRST
    edited.parent.mkdir()
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell("My own notes")])
    document.metadata.kernelspec = {"name": "python3", "display_name": "Python"}
    nbformat.write(document, edited)
    click(sidebar, "Tutorials")
    expect(page.locator(".jp-Notebook")).to_contain_text("My own notes")
    Notebook(jupyter, page, f"{tutorials.DIRECTORY}/{tutorials.FIRST}").wait_for_kernel()


def test_local_chips(lab, page, tmp_path):
    lab.visit(page)
    page.locator(".jp-LauncherCard[data-category=Notebook]", has_text="v5e, 2 chips").click()
    code = "import os; os.environ['TPU_VISIBLE_CHIPS']"
    first = run_in_new_notebook(lab, page, "Untitled.ipynb", code)
    expect(first.output(0)).to_contain_text("0,1")
    status = page.locator(".pl-tpu-status")
    expect(status).to_have_text("Target: TPU v5e, 2 chips (#0, #1)")

    sidebar, dialog = show_sidebar(page), page.locator(".jp-Dialog")
    whole = sidebar.locator("[data-kernel=pallas-chips-4]")
    expect(sidebar.locator("[data-chip='1']")).to_contain_text("the notebook Untitled")
    with socket.socket() as no_metrics:
        no_metrics.bind(("127.0.0.1", 0))
        with holding(tmp_path / "system/dev/vfio/13", no_metrics.getsockname()[1]) as process:
            foreign = sidebar.locator("[data-chip='3']")
            expect(foreign).to_contain_text(f"held by process {process.pid}")
            expect(foreign.get_by_role("button")).to_have_count(0)
            page.screenshot(path=tmp_path / "chips.png")
            click(whole, "New notebook")
            expect(dialog).to_contain_text("Chips 0, 1: held by the notebook Untitled")
            expect(dialog).to_contain_text(f"Chip 3: held by process {process.pid}")
            # Ending the notebook would not help, so that is not offered.
            expect(dialog.get_by_role("button")).to_have_text(["Close"])
            click(dialog, "Close")
            assert process.poll() is None
    click(whole, "Move here")
    click(dialog, "Move")
    expect(status).to_have_text("Target: TPU v5e, 4 chips (#0, #1, #2, #3)")


def test_nobody_loses_a_kernel_by_accident(lab, page, tmp_path):
    def notebooks():
        return sorted(path.name for path in lab.root.glob("*.ipynb"))

    def running():
        return sorted(session["path"] for session in lab.api("api/sessions"))

    lab.visit(page)
    sidebar, dialog = show_sidebar(page), page.locator(".jp-Dialog")
    one, pair = (sidebar.locator(f"[data-kernel=pallas-chips-{count}]") for count in (1, 2))
    for name in ("Untitled.ipynb", "Untitled1.ipynb", "Untitled2.ipynb"):
        one.get_by_role("button", name="New notebook").dblclick()
        Notebook(lab, page, name).wait_for_kernel()
    page.evaluate("jupyterapp.shell.currentWidget.context.rename('train.ipynb')")
    expect(sidebar.locator("[data-chip='2']")).to_contain_text("the notebook train.ipynb")
    three = ["Untitled.ipynb", "Untitled1.ipynb", "train.ipynb"]
    assert notebooks() == running() == three

    page.evaluate("jupyterapp.commands.execute('launcher:create').then(() => null)")
    cards = page.locator(".jp-LauncherCard[data-category=Notebook]:visible")
    cards.filter(has_text="v5e, 2 chips").click()
    expect(dialog).to_contain_text(re.compile(r"shut down the notebook train.ipynb \(\S+ \d+\)\?"))
    page.screenshot(path=tmp_path / "busy.png")
    page.keyboard.press("Enter")
    expect(dialog).to_have_count(0)
    click(sidebar.locator("[data-chip='2']"), "Shut down")
    expect(dialog).to_contain_text("Shut down the notebook train.ipynb")
    page.keyboard.press("Enter")
    expect(dialog).to_have_count(0)
    assert notebooks() == running() == three

    click(pair, "New notebook")
    click(dialog, "Shut down")
    expect(page.locator(".pl-tpu-status")).to_have_text("Target: TPU v5e, 2 chips (#2, #3)")
    assert running() == ["Untitled.ipynb", "Untitled1.ipynb", "Untitled2.ipynb"]


def test_a_launch_that_fails_leaves_no_notebook(lab, page):
    lab.visit(page)
    card = show_sidebar(page).locator("[data-kernel=pallas-chips-4]")
    expect(card).to_be_visible()
    # The panel goes on showing the chips as free, as when they are taken at the last moment.
    free = lab.api("pallas-lab/targets")
    page.route("**/pallas-lab/targets*", lambda route: route.fulfill(json=free))
    lab.api("api/kernels", "POST", {"name": "pallas-chips-1"})
    click(card, "New notebook")
    expect(page.locator(".jp-Dialog")).to_contain_text("No group of 4 chips is free")
    assert not list(lab.root.glob("*.ipynb"))
