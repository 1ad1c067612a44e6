"""Drives the TPU panel."""

from tests.browser import Notebook


def show_sidebar(page):
    page.locator(".lm-TabBar-tab[data-id=pallas-lab-tpus]").click()
    return page.locator(".pl-tpu")


def click(scope, label):
    scope.get_by_role("button", name=label, exact=True).click()


def run_in_new_notebook(jupyter, page, name, code):
    notebook = Notebook(jupyter, page, name)
    notebook.wait_for_kernel()
    page.evaluate(
        "code => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(code)",
        code,
    )
    notebook.run(0)
    return notebook
