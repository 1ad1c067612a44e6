/** Moves the cursor and the window: play, step, zoom, and Perfetto's keys. */
import { button, h } from "../kit";
import { icon } from "./controls";
import { laneOptions } from "./lanes";
import type { Model } from "./model";
import { timeAt } from "./wording";

const PLAY_MS = 10_000;
const ZOOM = 1.5;
const PAN = 0.15;
const SLIDER_STEPS = 1000;

/** Goes to the next or last time at which the followed core, or a copy to or from it, changes state. */
function step(model: Model, direction: number): void {
  const { cursor, lane } = model;
  const { dmas } = model.tables;
  let best = direction > 0 ? model.endNs : 0;
  const consider = (timeNs: number) => {
    if ((timeNs - cursor) * direction > 0 && (timeNs - best) * direction < 0) best = timeNs;
  };
  model.tracks(lane).activity.starts.forEach(consider);
  dmas.lane.forEach((own, row) => {
    if (own === lane || dmas.peer[row] === lane) [dmas.start_ns[row], dmas.end_ns[row]].forEach(consider);
  });
  model.goTo(best);
}

function frameSelection(model: Model): void {
  const times = model.item ? model.extent(model.item) : (model.finding?.moments.map((moment) => moment.time_ns) ?? []);
  if (!times.length) return model.host.set("window", null);
  const [start, end] = [Math.min(...times), Math.max(...times)];
  const margin = (end - start || (model.window[1] - model.window[0]) / 4) / 2;
  model.window = [start - margin, end + margin];
}

/** Zooming keeps the time under the mouse in place, or else the cursor. */
export function navigation(model: Model, pointerNs: () => number | null = () => null) {
  const width = () => model.window[1] - model.window[0];
  const anchor = () => {
    const [{ cursor }, [start, end]] = [model, model.window];
    return pointerNs() ?? (cursor >= start && cursor <= end ? cursor : (start + end) / 2);
  };
  return {
    ArrowLeft: () => step(model, -1),
    ArrowRight: () => step(model, 1),
    w: () => model.zoom(1 / ZOOM, anchor()),
    s: () => model.zoom(ZOOM, anchor()),
    a: () => model.pan(-PAN * width()),
    d: () => model.pan(PAN * width()),
    f: () => frameSelection(model),
    0: () => model.host.set("window", null),
  };
}

export class Transport {
  readonly node: HTMLElement;
  private readonly play = button("Play (Space)", icon("play"), () => this.toggle());
  private frame = 0;

  constructor(
    private readonly model: Model,
    zooms: boolean,
  ) {
    const { lanes, endNs } = model;
    const time = h("span", { class: "time", title: "The cursor, in estimated time" });
    const slider = h("input", {
      type: "range",
      max: SLIDER_STEPS,
      "aria-label": "Time cursor",
      oninput: () => model.goTo((slider.valueAsNumber / SLIDER_STEPS) * endNs),
    });
    const core = h(
      "select",
      {
        "aria-label": "Core to follow",
        onchange: () => (model.selection = { kind: "core", lane: Number(core.value) }),
      },
      laneOptions(model),
    );
    const keys = navigation(model);
    this.node = h(
      "div",
      { class: "transport" },
      button("Step back (←)", icon("back"), keys.ArrowLeft),
      this.play,
      button("Step forward (→)", icon("forward"), keys.ArrowRight),
      slider,
      time,
      lanes.length > 1 && h("label", { class: "pl-muted" }, "follow ", core),
      zooms && [
        button("Zoom out (S)", icon("minus"), keys.s),
        button("Zoom in (W)", icon("plus"), keys.w),
        button("Show the whole run (0)", "fit", keys[0]),
      ],
    );
    model.follow(["cursor", "window"], () => {
      slider.valueAsNumber = (model.cursor / endNs) * SLIDER_STEPS;
      slider.ariaValueText = time.textContent = timeAt(model, model.cursor);
    });
    model.follow(["selection"], () => (core.value = String(model.lane)));
    model.host.signal.addEventListener("abort", () => cancelAnimationFrame(this.frame));
  }

  /** Plays the time in view, so zooming in slows it down. */
  toggle(): void {
    const { model } = this;
    if (this.frame) return this.show(0);
    if (model.cursor < model.window[0] || model.cursor >= Math.min(model.window[1], model.endNs))
      model.cursor = model.window[0];
    let [last, timeNs] = [performance.now(), model.cursor];
    const advance = () => {
      const [now, [start, end]] = [performance.now(), model.window];
      // A linked widget echoes earlier cursors back, so playing keeps its own time.
      timeNs = Math.min(end, timeNs + ((now - last) / PLAY_MS) * (end - start));
      [last, model.cursor] = [now, timeNs];
      if (timeNs < end) this.frame = requestAnimationFrame(advance);
      else this.show(0);
    };
    this.show(requestAnimationFrame(advance));
  }

  private stop(): void {
    if (this.frame) this.show(0);
  }

  private show(frame: number): void {
    cancelAnimationFrame(this.frame);
    this.frame = frame;
    this.play.replaceChildren(icon(frame ? "pause" : "play"));
    this.play.title = this.play.ariaLabel = frame ? "Pause (Space)" : "Play (Space)";
  }

  /** Any other use of the debugger takes the cursor back. */
  stopOnUse(root: HTMLElement): void {
    root.addEventListener("pointerdown", (event) => this.play.contains(event.target as Node) || this.stop());
    root.addEventListener("keydown", (event) => /^(Arrow|[,.])/.test(event.key) && this.stop(), { capture: true });
  }
}
