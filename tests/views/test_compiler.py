import re

import pytest
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.views import compiler
from tests.browser import expect
from tests.compiler.samples import blocked, compiled, double, exp_of_product, line_of

CELL = """\
import jax, jax.numpy as jnp, pallas_lab as lab
from jax.experimental import pallas as pl
def kernel(x_ref, o_ref):
    a = x_ref[...] * 3  # <img src=x>
    o_ref[...] = jnp.sin(a) * 5
import pallas_lab.views.compiler
pallas_lab.views.compiler._EMBEDDED_BYTES = 1  # Every dump must come from the kernel.
x = jax.ShapeDtypeStruct((256, 128), jnp.float32)
report = lab.compile(pl.pallas_call(kernel, x), x)
report"""


@pytest.mark.libtpu
def test_large_stages_are_fetched_on_demand(monkeypatch):
    monkeypatch.setattr(compiler, "_EMBEDDED_BYTES", 1)
    report = compiled(exp_of_product)
    view = report._view()
    stages = view.content().data["kernels"][0]["stages"]
    assert [stage["name"] for stage in stages if "listing" in stage] == ["jaxpr"]
    listing = view.answer({"kernel": 0, "stage": "apply-vector-layout"}).data
    assert "\n".join(listing["rows"]) == report.kernels[0].stage("apply-vector-layout").text
    assert listing["changes"]


@pytest.mark.libtpu
def test_the_figure_and_the_text_name_the_lines():
    report = compiled(exp_of_product)
    labels = [label.get_text() for label in report.plot().axes[0].get_yticklabels()]
    assert any("jnp.dot(x, x)" in label for label in labels)
    assert "jnp.dot(x, x)" in repr(report)
    assert {"image/png", "text/plain"} <= report._repr_mimebundle_().keys()
    with pytest.raises(lab.PallasLabError, match="It has: exp_of_product"):
        report.plot("other")


@pytest.mark.libtpu
@pytest.mark.browser
def test_source_and_stages_are_linked_both_ways(page, tmp_path):
    report = compiled(exp_of_product)
    product, exp = (line_of(exp_of_product, text) for text in ("jnp.dot", "jnp.exp"))
    page.goto(report.to_html(tmp_path / "report.html").as_uri())
    source, code = page.get_by_label("Source"), page.get_by_label("Compiled code")
    cursor, selected = code.locator("[data-cursor]"), source.locator("[aria-selected=true]")

    source.locator(f"[data-line='{product}']").first.click()
    expect(cursor).to_contain_text("mxu")
    count = report.kernels[0].line_counts[exp_of_product.__code__.co_filename, product]
    expect(page.locator(".status")).to_contain_text(f"Line {product}: {count} instructions")
    page.keyboard.press("Enter")
    expect(page.locator(".matches")).to_contain_text(f"2 of {count}")
    page.keyboard.press("ArrowDown")
    expect(selected).to_have_attribute("data-line", str(exp))

    page.get_by_role("tab", name="jaxpr").click()
    expect(cursor).to_contain_text("exp")
    code.get_by_text("dot_general").click()
    expect(selected).to_have_attribute("data-line", str(product))

    page.get_by_role("tab", name="jaxpr").press("ArrowRight")
    expect(cursor).to_have_class(re.compile("row"))
    page.get_by_label("Mosaic pass").select_option("infer-vector-layout")
    page.get_by_text("Diff", exact=True).click()
    expect(code.locator(".added").first).to_contain_text("layout")
    expect(code.locator(".removed").first).to_be_attached()

    page.locator(".units canvas").click(position={"x": 700, "y": 20})
    expect(page.get_by_role("tab", name="Bundles")).to_have_attribute("aria-selected", "true")
    expect(cursor).to_contain_text("0x")
    page.get_by_role("tab", name="Log").click()
    expect(page.locator(".panel")).to_contain_text("accepted for v5e:2x2")


@pytest.mark.browser
def test_a_rejection_opens_on_its_line(page, tmp_path):
    limit = pltpu.CompilerParams(vmem_limit_bytes=2**20)
    report = compiled(double, 1024, steps=512, compiler_params=limit)
    page.goto(report.to_html(tmp_path / "report.html").as_uri())
    expect(page.locator(".finding")).to_contain_text("needs 2 MiB of VMEM")
    expect(page.locator(".source .fault[aria-selected=true]")).to_contain_text("BlockSpec")
    page.get_by_role("tab", name="VMEM").click()
    expect(page.locator(".panel tbody tr").first).to_contain_text("x_ref")
    page.get_by_role("tab", name="Bundles").click()
    expect(page.locator(".panel")).to_contain_text(re.compile("rejected the program|did not run"))


@pytest.mark.libtpu
@pytest.mark.browser
def test_in_a_notebook(jupyter, page):
    notebook = jupyter.open(page, [CELL])
    notebook.run(0)
    view = notebook.view(0, live=True)
    expect(view.locator(".file")).to_have_text("Cell [1]")
    expect(view.locator("[data-line='4']")).to_contain_text("# <img src=x>")
    expect(view.locator("[data-line='4'] .count")).to_have_text(str(2 * 256 // 8))
    view.get_by_role("tab", name="Mosaic").click()
    view.get_by_label("Mosaic pass").select_option("finalize-llo")
    expect(view.get_by_label("Compiled code")).to_contain_text("llo.")
    view.locator("[data-line='4']").click()
    page.keyboard.press("ArrowDown")
    expect(view.locator(".status")).to_contain_text("Line 5")


@pytest.mark.browser
def test_lint_opens_on_the_budget_and_its_sum(page, tmp_path):
    page.goto(lab.lint(*blocked(double, 2048)).to_html(tmp_path / "report.html").as_uri())
    expect(page.locator(".verdict")).to_have_text("lowers")
    expect(page.locator(".pl-view")).to_contain_text("temporaries and layouts not checked")
    expect(page.locator(".panel tr", has_text="all buffers")).to_contain_text("4 MiB")
    page.get_by_role("tab", name="jaxpr").click()
    page.get_by_label("Compiled code").get_by_text("mul").click()
    selected = page.get_by_label("Source").locator("[aria-selected=true]")
    expect(selected).to_have_attribute("data-line", str(line_of(double, "2 *")))


@pytest.mark.browser
def test_a_log_a_sweep_and_a_comparison_reopen_as_they_were(jupyter, page):
    cells = [
        "import jax, jax.numpy as jnp, pallas_lab as lab, pallas_lab.views.host as host\n"
        "host.LIVE_OUTPUTS = 1\nx = jax.ShapeDtypeStruct((512, 512), 'float32')",
        "log = lab.compile_log()\nlog",
        "for _ in range(2): display(lab.lint(lab.examples.matmul, x, x))",
        "f = jax.jit(jnp.tanh)\nf(1.0); f(1)",
        "lab.sweep(lambda n: lab.examples.matmul, {'n': [1]}, x, x, compiler=False)",
        "run = lab.estimate(lab.examples.matmul, x, x, compiler=False)\n"
        "both = lab.compare(run, run).widget()\nboth",
    ]
    notebook = jupyter.open(page, cells)
    notebook.run(0, 1)
    log = notebook.view(1, live=True)
    expect(log).to_contain_text("No compilation yet")
    notebook.run(2, 3, 4, 5)
    expect(log.locator("tbody tr", has_text="tanh")).to_have_count(2)
    log.get_by_label("Repeats only").check()
    expect(log.locator("tbody tr")).to_have_text([re.compile("different input types")])
    assert (
        notebook.evaluate("setattr(both.children[1], 'cursor', 7) or both.children[3].cursor")
        == "7"
    )

    notebook.reopen_without_kernel()
    expect(notebook.view(1).locator("tbody tr", has_text="tanh")).to_have_count(2)
    expect(notebook.output(4)).to_contain_text("1 configuration: 1 ok")
    expect(notebook.view(5)).to_have_count(2)
    assert "widget-view" not in str(notebook.outputs(4))
    expect(page.get_by_text("model not found")).to_have_count(0)
