"""Each panel, driven in an exported page. `test_debugger_jupyter.py` has what needs a kernel."""

import re

import numpy as np
import pytest

import pallas_lab as lab
from pallas_lab.text import time_text
from pallas_lab.views.debugger import view
from tests.browser import expect, wait_until
from tests.views.debugged import HOSTILE, doubled, line_of, ring, simulated

pytestmark = pytest.mark.browser

RING, RACE, DEADLOCK = (
    "speed/ring_all_reduce",
    "faulty/allreduce_run_ahead",
    "faulty/receive_before_send",
)
REMOTE, BLOCKED = [0, 138, 100], [194, 84, 0]
COUNT_PIXELS = """async (canvas, rgb) => {
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    const { data } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let n = 0; n < data.length; n += 4) count += rgb.every((c, k) => data[n + k] === c);
    return count;
}"""


class Shown:
    def __init__(self, page, run, path):
        self.page, self.run = page, run
        run.to_html(path)
        page.goto(path.as_uri())
        expect(page.locator(".pl-debugger[data-ready]")).to_be_visible()
        self.status = self.panel("schedule").locator(".status")
        self.time = page.locator(".time")

    def panel(self, name):
        return self.page.locator(f"[data-panel={name}]")

    def press(self, panel, *keys):
        self.page.mouse.move(0, 0)
        self.panel(panel).locator("[tabindex='0']").first.focus()
        for key in keys:
            self.page.keyboard.press(key)

    def point(self, panel, time_ns, row):
        """Where a time is on the line of a label, while the whole run is in view."""
        plot, line = self.panel(panel).locator("canvas").bounding_box(), row.bounding_box()
        share = time_ns / self.run.trace.spans["end_ns"].max()
        return plot["x"] + 4 + share * (plot["width"] - 8), line["y"] + line["height"] / 2

    def go_to(self, time_ns):
        self.page.mouse.click(
            *self.point("schedule", time_ns, self.panel("schedule").locator(".corner"))
        )

    def pixels(self, panel, rgb):
        return self.panel(panel).locator("canvas").first.evaluate(COUNT_PIXELS, rgb)


@pytest.fixture
def show(page, tmp_path):
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.context.set_offline(True)
    yield lambda run: Shown(page, run, tmp_path / f"{id(run)}.html")
    assert not errors


def second_copy(run, device):
    return run.trace.dmas.query(f"kind == 'remote' and device == '{device}'").iloc[1]


def test_the_schedule_describes_selects_and_navigates(page, show):
    shown = show(ring())
    run, schedule = shown.run, shown.panel("schedule")
    expect(page.locator("header")).to_contain_text(f"{time_text(run.estimated_seconds)} estimated")
    expect(page.locator("header")).to_contain_text(run.summary().verdict)
    copy = second_copy(run, "x=1")
    track = schedule.locator(".lane").nth(1).get_by_text("remote DMAs")
    point = shown.point("schedule", (copy.start_ns + copy.end_ns) / 2, track)
    page.mouse.move(*point)
    facts = (
        r"from slots\[1\] in VMEM on x=1 to slots\[2\] in VMEM on x=2 size 4 KiB "
        rf"route 1 hop: x=1 → x=2.*line {line_of(RING, 'copy.start')}"
    )
    expect(page.get_by_role("tooltip")).to_contain_text(re.compile(facts))
    page.mouse.click(*point)
    expect(shown.status).to_contain_text(re.compile(facts))
    expect(page.get_by_label("Core to follow")).to_have_value("1")
    expect(shown.panel("source").locator("[aria-selected=true]")).to_contain_text("copy.start()")
    expect(shown.panel("memory").get_by_label("Core whose")).to_have_value("2")

    shown.press("schedule", ".")
    expect(shown.status).to_contain_text("from slots[2]")
    shown.press("schedule", ",", ",")
    expect(shown.status).to_contain_text("from slots[0]")
    shown.press("schedule", "ArrowUp")
    expect(shown.status).to_contain_text("pipeline fetch")

    # The fetch is over before any remote copy starts, so framing it leaves none in view.
    def remote_in_view():
        return shown.pixels("schedule", REMOTE) > 0

    shown.press("schedule", "f")
    wait_until(lambda: not remote_in_view(), "F to frame the fetch")
    shown.press("schedule", *"d" * 30)
    wait_until(remote_in_view, "D to pan")
    shown.press("schedule", *"a" * 30)
    wait_until(lambda: not remote_in_view(), "A to pan back")
    shown.press("schedule", *"s" * 8)
    wait_until(remote_in_view, "S to zoom out")
    shown.go_to(0)
    shown.press("schedule", *"w" * 5)
    wait_until(lambda: not remote_in_view(), "W to zoom in")
    right, _ = shown.point("schedule", run.trace.spans["end_ns"].max(), track)
    for _ in range(6):
        page.mouse.move(right - 10, point[1])
        page.mouse.down()
        page.mouse.move(300, point[1], steps=2)
        page.mouse.up()
    wait_until(remote_in_view, "a drag to pan")

    shown.press("schedule", "0", "Escape")
    ink = [21, 24, 28]
    underlined = shown.pixels("schedule", ink)
    schedule.get_by_label("Underline the critical path").click()
    wait_until(lambda: shown.pixels("schedule", ink) < underlined - 1000, "the critical path to go")
    schedule.get_by_label("Filter devices").fill("x=1-2")
    expect(schedule.locator(".name")).to_have_text(["x=1", "x=2"])
    schedule.locator(".name").first.click()
    expect(schedule.get_by_text("remote DMAs")).to_have_count(1)


def test_semaphores_source_and_memory_follow_the_cursor(page, show):
    shown = show(ring())
    run, semaphores = shown.run, shown.panel("semaphores")
    source, memory = shown.panel("source"), shown.panel("memory")
    wait = run.trace.spans.query("device == 'x=0' and name == 'recv_sems[1]'").iloc[0]
    shown.go_to((wait.start_ns + wait.end_ns) / 2)
    expect(semaphores.get_by_label("Stalled cores")).to_contain_text(
        "x=0, x=1, x=2, x=3 waiting on recv_sems[1], which holds 0 B of 4 KiB"
    )
    expect(shown.panel("mesh")).to_contain_text("4 copies in flight")
    current = source.locator(".current")
    expect(current).to_contain_text("copy.wait()")
    expect(current.locator(".cores")).to_have_text("x=0 +3")
    line = line_of(RING, "copy.wait")
    stalls = run.trace.spans.query(f"device == 'x=0' and line == {line} and kind == 'peer wait'")
    stalled_seconds = (stalls["end_ns"] - stalls["start_ns"]).sum() * 1e-9
    expect(current.locator(".stall")).to_have_text(time_text(stalled_seconds))

    memory.get_by_label("Buffer", exact=True).select_option(label="slots · VMEM float32[4, 8, 128]")
    element = memory.locator(".element")
    shown.press("memory", "ArrowRight")
    expect(element).to_contain_text("slots[0, 0, 0] was last written by a store on x=0")
    expect(element).to_contain_text("A saved run keeps only the values at its findings")
    shown.press("memory", *["ArrowDown"] * 8)
    expect(element).to_contain_text(
        "slots[1, 0, 0] was last written by remote DMA from slots[0] in VMEM on x=3"
    )
    shown.press("memory", *["ArrowDown"] * 8)
    expect(element).to_contain_text("slots[2, 0, 0] is unwritten. A DMA is arriving.")
    expect(memory.locator(".caption .key")).to_have_text(
        ["stored", "remote DMA", "unwritten", "DMA arriving"]
    )

    row = semaphores.locator(".semaphore", has_text="recv_sems[1]")
    x, y = shown.point("semaphores", wait.end_ns, row)
    page.mouse.click(x, y + 6)
    expect(shown.status).to_contain_text("DMA signal to recv_sems[1] on x=0")
    page.mouse.click(x, y - 6)
    expect(shown.status).to_contain_text("wait on recv_sems[1] amount 4 KiB")


def test_a_leaked_signal_stays_on_its_semaphore(page, show):
    shown = show(simulated("faulty/missing_wait_send"))
    value = shown.panel("semaphores").locator(".semaphore", has_text="send_sem").locator(".value")
    expect(value).to_have_text("4 KiB")
    page.get_by_label("Time cursor").fill("0")
    expect(value).to_have_text("0")
    page.get_by_label("Time cursor").fill("1000")
    expect(value).to_have_text("4 KiB")


def test_the_semaphores_agree_with_the_finding_and_show_both_ends_of_a_copy(page, show):
    semaphores = show(simulated("faulty/wait_larger_than_copy")).panel("semaphores")
    expect(semaphores.locator(".stalls")).to_contain_text("holds 12 KiB of 16 KiB")
    shown = show(ring())
    page.get_by_label("Time cursor").fill("1000")
    expect(semaphores.locator(".stalls")).to_have_text("No core is stalled at the cursor.")
    copy = second_copy(shown.run, "x=1")
    track = shown.panel("schedule").locator(".lane").nth(1).get_by_text("remote DMAs")
    page.mouse.click(*shown.point("schedule", (copy.start_ns + copy.end_ns) / 2, track))
    expect(semaphores.locator(".semaphore")).to_contain_text([re.compile("recv.*x=2|x=2.*recv")])
    expect(semaphores.locator(".semaphore", has_text="send")).not_to_have_count(0)


def test_64_chips_show_their_schedule_and_mesh_on_one_screen(page, show):
    page.set_viewport_size({"width": 1000, "height": 800})
    shown = show(ring("v5e:8x8", 64))
    page.get_by_label("Time cursor").fill("500")
    stalls = shown.panel("semaphores").locator(".stalls")
    for part in (shown.panel("schedule"), shown.panel("mesh"), stalls):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert stalls.evaluate("node => node.scrollHeight <= node.clientHeight")


def test_a_race_shows_both_accesses_and_a_deadlock_its_cycle(page, show):
    shown = show(simulated(RACE))
    findings = shown.panel("findings")
    cards = findings.locator(".card")
    expect(cards.locator(".heading")).to_have_text(
        [re.compile("Ax=3: remote DMA writes"), re.compile(r"Bx=0: load slots\[1\]")]
    )
    expect(cards.locator(".numbers")).to_contain_text(["min -8, max 8"] * 2)
    expect(shown.panel("memory").get_by_label("Core whose")).to_have_value("0")
    cards.last.get_by_role("button").click()
    expect(shown.panel("source").locator("[aria-selected=true]")).to_contain_text("o_ref[...] +=")
    before = shown.time.text_content()
    shown.press("findings", "ArrowDown")
    headline = shown.run.findings[1].message.partition("\n")[0]
    expect(findings.get_by_role("region")).to_contain_text(headline)
    expect(shown.time).not_to_have_text(before)

    shown = show(simulated(DEADLOCK))
    cycle = [f"x={n} waits for x={(n - 1) % 4}" for n in range(4)]
    expect(page.locator(".wait-graph .edge title")).to_have_text(cycle)
    expect(page.get_by_label("Stalled cores")).to_contain_text("blocked for good on recv_sem")
    wait_until(lambda: shown.pixels("mesh", BLOCKED) > 4000, "four blocked chips")
    page.locator(".wait-graph .node", has_text="x=2").click()
    expect(page.get_by_label("Core to follow")).to_have_value("2")


def test_the_mesh_shows_routes_that_are_not_physical_and_plays(page, show):
    shown = show(ring())
    mesh = shown.panel("mesh")
    expect(mesh).to_contain_text("load, up to 12 KiB a link")
    expect(mesh).to_contain_text("Every ICI copy goes to a neighbour")
    wait_until(lambda: shown.pixels("mesh", REMOTE) > 0, "loaded links")
    box = mesh.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2 + 48, box["y"] + box["height"] / 2 + 48)
    expect(page.get_by_role("tooltip")).to_contain_text("chip (1, 1) cores x=2")
    shown.press("mesh", "ArrowRight")
    expect(page.get_by_label("Core to follow")).to_have_value("1")
    start = shown.time.text_content()
    page.get_by_label("Step forward").click()
    expect(shown.time).not_to_have_text(start)
    page.get_by_label("Step back").click()
    expect(shown.time).to_have_text(start)
    page.get_by_label("Play").click()
    expect(shown.time).not_to_have_text(start)

    shown = show(ring("v5e:8x8", 64))
    remote = shown.run.trace.dmas.query("kind == 'remote'")
    hops = remote.groupby("device")["hops"].max()
    detours = f"{(hops > 1).sum()} of 64 routes with more than one hop, up to {hops.max()}"
    expect(shown.panel("mesh")).to_contain_text(detours)
    expect(page.locator(".name[aria-expanded=false]")).to_have_count(63)

    shown = show(ring("v5e:2x2", 8, slices=2))
    expect(page.locator("header")).to_contain_text("2 × v5e:2x2")  # noqa: RUF001
    expect(shown.panel("mesh")).to_contain_text("DCN between slices: 56 KiB")


def test_scopes_prints_names_and_source_stay_text(page, show):
    shown = show(doubled())
    expect(page.locator("header")).to_contain_text(HOSTILE)
    expect(shown.panel("source")).to_contain_text(f"# {HOSTILE}")
    expect(shown.panel("mesh")).to_have_count(0)
    shown.panel("findings").get_by_role("option", name="debug_print").click()
    expect(page.locator(".printed")).to_have_text([f"{HOSTILE} {n}" for n in range(4)])
    shown.panel("findings").locator(".link").last.click()
    expect(shown.status).to_contain_text(f"debug_print: {HOSTILE} 3")
    shown.press("schedule", "ArrowUp", "ArrowUp")
    expect(shown.status).to_contain_text("scope: <b>scope</b>")
    shown.press("schedule", "ArrowUp")
    expect(shown.status).to_contain_text(re.compile(r"grid step: \(\d\)"))
    assert page.locator("img").count() == 0
    assert page.title().startswith(HOSTILE)


def test_what_a_trace_lacks_is_said_and_never_shown_as_unwritten(page, show, monkeypatch):
    memory = show(doubled("estimate")).panel("memory")
    memory.get_by_label("Buffer", exact=True).select_option(label="o_ref #1 · VMEM float32[8, 128]")
    expect(memory.locator(".caption .key")).to_have_text(["not recorded"])

    monkeypatch.setattr(view, "MOST_ROWS", 60)
    shown = show(ring())
    expect(page.get_by_role("note")).to_contain_text("too long to hold here: only 0 ns to")
    page.get_by_label("Time cursor").fill("1000")
    expect(shown.panel("memory").locator(".caption .key")).to_have_text(["not recorded"])


def test_an_indirect_copy_lists_its_rows_and_its_time_says_what_it_rests_on(page, show):
    table, ids = np.zeros((200, 128), np.float32), np.int32([3, 7, 8, 9, 150, 3, 199, 40])
    shown = show(lab.simulate(lab.examples.embedding_lookup, table, ids, topology="v6e"))
    expect(page.locator("header")).to_contain_text("Bound by the SparseCore")
    expect(shown.panel("findings")).to_contain_text("fitted to one gather on one v6e chip")
    assert "typically" not in shown.run.headline()
    schedule = shown.panel("schedule")
    schedule.get_by_role("button", name="SparseCore 0").click()
    schedule.get_by_role("button", name="subcore 0", exact=True).click()
    page.get_by_label("Core to follow").select_option(label="SparseCore 0 subcore 0")
    shown.press("schedule", "ArrowDown", "ArrowDown", *",,,.")
    expect(shown.status).to_contain_text("rows read 3, 7:10, 40, 150, 199 size 4 KiB")
