"""The views of placements, shardings, reshard plans, transfers and differences."""

import io
import re

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from matplotlib import image

import pallas_lab as lab
from pallas_lab.transfer import Transfer, TransferLog
from pallas_lab.views.tile_sheet import TileSheet
from tests.browser import expect, wait_until
from tests.building import normal
from tests.dispatch.test_verifying import doubling_with_one_bad_block

MARKUP = "</script><img src=x>$\\"
TPU, TWO = lab.Topology("v5e:2x2"), lab.Topology("v5e:2x2", slices=2)
MESH = TPU.mesh({"x": 2, "y": 2}, devices=range(4))
BLUE, ORANGE = (0, 114, 178), (230, 159, 0)


def placement():
    return lab.placement((64, 6), P("x"), MESH)


def shardings():
    whole = NamedSharding(MESH, P())

    def gathered(x):
        return jax.lax.with_sharding_constraint(x, whole)  # <img src=x>

    x = jax.ShapeDtypeStruct((64, 32), "float32", sharding=NamedSharding(MESH, P("x")))
    return lab.shardings(lambda x: gathered(x).T + 1, x)


def plan():
    source, target = (TWO.mesh({"x": 4}, devices=ids) for ids in ([0, 1, 2, 3], [0, 2, 1, 7]))
    return lab.reshard_plan((64, 128), *(NamedSharding(m, P("x")) for m in (source, target)))


def transfers():
    done = {"size_bytes": 1 << 20, "arrived_bytes": 1 << 20, "status": "done", "arrays": 1}
    return TransferLog(
        [
            Transfer("pull", "weights", "a:1", 100, 0.5, 0.002, **done),
            Transfer("send", MARKUP, "b:2", 5000, 0.25, **done),
            Transfer("pull", "lost", "a:1", 6000, 0.01, status="failed", error="It went away."),
        ]
    )


def verification():
    return lab.verify(doubling_with_one_bad_block(), lambda x: 2 * x, 9 + normal(64, 256))


def point(canvas, x, y):
    box = canvas.bounding_box()
    return {"x": x * box["width"], "y": y * box["height"]}


def area(canvas, color):
    """How many pixels have exactly this colour, inside the focus ring."""
    pixels = np.round(255 * image.imread(io.BytesIO(canvas.screenshot()))[4:-4, 4:-4, :3])
    return int((pixels == color).all(axis=-1).sum())


@pytest.mark.parametrize("grid", [(), (3,), (2, 4), (2, 1, 3), (2, 3, 2, 2, 2)])
def test_tiles_of_any_rank_fill_the_sheet_without_overlap(grid):
    corners = TileSheet.of(grid).corners()
    low, high = corners[:, 0], corners[:, 2]
    overlaps = (np.minimum(high, high[:, None]) - np.maximum(low, low[:, None]) > 1e-9).all(axis=2)
    np.testing.assert_array_equal(overlaps, np.eye(int(np.prod(grid)), dtype=bool))
    np.testing.assert_allclose([low.min(axis=0), high.max(axis=0)], [(0, 0), (1, 1)])


@pytest.mark.parametrize(
    ("make", "in_text", "in_figure"),
    [
        (placement, "[32:64]  2, 3", "[32:64]\non 2, 3"),
        (lambda: lab.placement((8,), P(MARKUP), TPU.mesh({MARKUP: 4})), "<img", "<img"),
        (shardings, "with_sharding_constraint", "with_sharding_constraint"),
        (plan, "between slices, over DCN", "over ICI links: 16 KiB"),
        (transfers, "4 MiB/s", "failed"),
        (lambda: TransferLog([]), "No transfer yet", "No transfer yet"),
        (verification, "output[40:48, 128:256] on x=2", "1,024 of 16,384 wrong"),
    ],
)
def test_each_view_has_a_text_and_a_figure(make, in_text, in_figure):
    result = make()
    bundle = result._repr_mimebundle_()
    assert in_text in bundle["text/plain"] and bundle["image/png"]
    texts = result.plot().findobj(lambda artist: hasattr(artist, "get_text"))
    assert any(in_figure in text.get_text() for text in texts)


@pytest.mark.browser
def test_tiles_and_chips_are_linked_and_the_spec_can_change(page, tmp_path):
    page.goto(placement().to_html(tmp_path / "view.html").as_uri())
    tiles, chips, status = (
        page.get_by_label("Tiles"),
        page.get_by_label("Chips"),
        page.locator(".status"),
    )
    wait_until(lambda: area(chips, BLUE) and area(chips, ORANGE))
    tiles.hover(position=point(tiles, 0.5, 0.75))
    expect(status).to_have_text("[32:64] is on devices 2, 3")
    wait_until(lambda: not area(chips, BLUE) and area(chips, ORANGE))
    chips.hover(position={"x": chips.bounding_box()["width"] / 2 + 48, "y": 72})
    expect(status).to_have_text("Device 1, at (1, 0) on host 0, x=0, y=1, holds [0:32]")
    wait_until(lambda: area(tiles, BLUE) and not area(tiles, ORANGE))

    page.get_by_label("Cut dimension 0 along y").click()
    expect(page.locator("header")).to_contain_text("P(('x', 'y'), None)")
    expect(page.locator("dl")).to_contain_text("{devices=[4,1]<=[4]}")
    tiles.press("ArrowDown")
    expect(status).to_have_text("[0:16] is on device 0")
    page.get_by_label("Cut dimension 1 along y").click()
    page.get_by_label("Cut dimension 1 along x").click()
    expect(page.get_by_role("alert")).to_contain_text("6, does not divide by 4")


@pytest.mark.browser
def test_a_row_of_shardings_shows_its_placement(page, tmp_path):
    page.goto(shardings().to_html(tmp_path / "view.html").as_uri())
    arrays, chosen = page.get_by_label("Arrays"), page.locator(".chosen")
    rows = arrays.locator("tbody tr:visible")
    expect(chosen).to_contain_text("resharded from P('x', None)")
    expect(arrays.locator("[aria-selected=true]")).to_contain_text("# <img src=x>")
    rows.first.click()
    expect(chosen).to_have_text("x: f32[64,32] as P('x', None) on v5e:2x2")
    expect(page.locator("dl")).to_contain_text("2 of f32[32,32]")
    expect(rows).to_have_count(5)
    page.get_by_label("Hide inherited").check()
    expect(rows).to_have_count(3)
    page.get_by_label("Arrays").press("ArrowDown")
    expect(chosen).to_contain_text("with_sharding_constraint")


@pytest.mark.browser
def test_the_chosen_collective_is_drawn_on_its_links(page, tmp_path):
    def sums(v):
        return jax.lax.psum(v, "x") + jax.lax.psum(v[:1], ("x", "y"))

    fn = jax.shard_map(sums, mesh=MESH, in_specs=P("x", "y"), out_specs=P(None, "y"))
    found = lab.shardings(fn, jax.ShapeDtypeStruct((2**13, 512), np.float32))
    page.goto(found.to_html(tmp_path / "view.html").as_uri())
    caption, chips = page.locator(".links figcaption"), page.locator(".links canvas")
    expect(caption).to_have_text("all-reduce: 2 groups of 2 devices, over 4 links")
    before = chips.screenshot()
    page.get_by_label("Collectives").get_by_text("x, y").click()
    expect(caption).to_have_text("all-reduce: 1 group of 4 devices, over 8 links")
    wait_until(lambda: chips.screenshot() != before, "the links to be drawn again")


@pytest.mark.browser
def test_a_narrow_plan_keeps_its_figures_clear_of_the_chips(page, tmp_path):
    mesh = TWO.mesh({"x": 2, "y": 4})
    plan = lab.reshard_plan((2**14, 2**14), P(("x", "y")), P(None, ("x", "y")), mesh=mesh)
    page.set_viewport_size({"width": 700, "height": 700})
    page.goto(plan.to_html(tmp_path / "view.html").as_uri())
    totals, chips = (
        page.get_by_label("Totals").bounding_box(),
        page.locator("canvas").bounding_box(),
    )
    assert totals["x"] + totals["width"] <= chips["x"]


@pytest.mark.browser
def test_a_plan_shows_what_each_device_receives(page, tmp_path):
    page.goto(plan().to_html(tmp_path / "view.html").as_uri())
    chips, pieces = page.get_by_label("Chips"), page.get_by_label("Pieces").locator("td")
    expect(page.get_by_label("Totals")).to_contain_text("between slices, over DCN1 piece8 KiB")
    expect(page.locator("header")).to_contain_text("Estimated")
    wait_until(lambda: area(chips, BLUE), "loaded links")
    chips.press("ArrowRight")
    expect(pieces).to_have_text(["alias", "from 0", "[0:16]", "8 KiB"])
    wait_until(lambda: not area(chips, BLUE), "no link for a tile that stays")
    chips.press("ArrowRight")
    expect(pieces).to_have_text(["ici, 2 hops", "from 2", "[32:48]", "8 KiB"])
    for _ in range(6):
        chips.press("ArrowRight")
    expect(pieces).to_have_text(["dcn", "from 3", "[48:64]", "8 KiB"])
    expect(page.locator(".status")).to_contain_text("Device 7, at (1, 1) on host 1, slice 1")


@pytest.mark.browser
def test_the_timeline_of_transfers_is_linked_to_their_log(page, tmp_path):
    page.goto(transfers().to_html(tmp_path / "view.html").as_uri())
    chart, status = page.get_by_label("Timeline"), page.locator(".status")
    expect(page.locator("header")).to_have_text("3 transfers, 1 MiB sent, 1 MiB pulled, 1 failed")
    expect(page.locator(".failed")).to_contain_text("It went away.")
    chart.click(position=point(chart, 0.8, 0.5))
    expect(page.locator("[aria-selected=true]")).to_contain_text(MARKUP)
    page.get_by_text("weights").click()
    expect(status).to_have_text("weights: 1 MiB in 500 ms, of which 2 ms was the handshake")


@pytest.mark.browser
def test_the_map_of_differences_names_block_and_device(page, tmp_path):
    page.goto(verification().to_html(tmp_path / "view.html").as_uri())
    blocks, status = page.get_by_label("Blocks"), page.locator(".status")
    expect(page.get_by_label("By device").locator(".wrong")).to_contain_text("x=21,024")
    wait_until(lambda: area(blocks, (213, 94, 0)))
    blocks.hover(position=point(blocks, 0.75, 0.69))
    expect(status).to_contain_text("output[40:48, 128:256] on x=2: 1,024 of 1,024 elements wrong")
    blocks.hover(position=point(blocks, 0.25, 0.05))
    expect(status).to_contain_text("output[0:8, 0:128] on x=0: 0 of 1,024")
    tab = page.get_by_role("button", name="output, tpu")
    tab.click()
    expect(tab).to_have_attribute("aria-pressed", "true")


@pytest.mark.browser
def test_a_pod_in_a_notebook_takes_other_specs_from_the_kernel(jupyter, page):
    cell = (
        "import jax, pallas_lab as lab\n"
        "mesh = lab.Topology('v5e:16x16').mesh({'x': 4, 'y': 4, 'z': 16})\n"
        "placed = lab.placement((2**19, 2**19), jax.P('x'), mesh)\n"
        "placed"
    )
    notebook = jupyter.open(page, [cell, "widget = placed.widget()\nwidget"])
    notebook.run()
    view = notebook.view(0, live=True)
    view.get_by_label("Cut dimension 1 along z").click()
    expect(view.locator("dl")).to_contain_text("16 GiB of device memory")
    wait_until(lambda: "['z']" in str(notebook.outputs(0)), "the chosen spec to be stored")
    expect(notebook.view(1, live=True)).to_be_attached()
    notebook.evaluate("setattr(widget, 'spec', [['z', 'y'], ['x']])")
    expect(notebook.view(1).locator("header")).to_contain_text("P(('z', 'y'), 'x')")

    notebook.reopen_without_kernel()
    view = notebook.view(0, live=False)
    expect(view.locator("dl")).to_contain_text("16 GiB of device memory")
    view.get_by_label("Cut dimension 1 along y").click()
    expect(view.get_by_role("alert")).to_have_text(re.compile("kernel"))
    expect(view.locator("header")).to_have_text("P('x', ('z', 'y')) cannot be shown")
