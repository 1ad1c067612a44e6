/** The DMA schedule: a band for each core, with its work and stalls above its copies. */
import { button, h, onResize, reveal } from "../kit";
import { paintTrack } from "./bars";
import { ALL_LOOKS, cssOf, key } from "./colors";
import { icon, onKeys, toggle, type Panel, type Tooltip } from "./controls";
import { clamp, type Item } from "./data";
import { groupOf, layOut, passes, type Band } from "./lanes";
import type { Model } from "./model";
import { Overlay } from "./overlay";
import { Sheet, type Frame, type Rows } from "./sheet";
import { navigation } from "./transport";
import { describe, descriptionNodes } from "./wording";

const MOST_OPEN_LANES = 8;
const SLACK_PIXELS = 3;
const UNEXPLAINED = ["kernel", "step", "scope", "print"];
const HELP =
  "Click a bar. Drag to pan; Ctrl+wheel or W and S zoom; F frames the selection; comma and period go to its neighbours.";

export class Schedule implements Panel, Rows {
  readonly body: HTMLElement[];
  readonly tools: Panel["tools"];
  private readonly sheet: Sheet;
  private readonly overlay: Overlay;
  private readonly open: Set<number | string>;
  private readonly filter = h("input", {
    type: "search",
    "aria-label": "Filter devices",
    oninput: () => this.arrange(),
  });
  private readonly status = h("output", { class: "status" });
  private readonly all = button("Collapse or expand all devices", "", () => this.toggleAll());
  private bands: Band[] = [];
  private critical = true;
  private arrows = true;

  constructor(
    private readonly model: Model,
    tooltip: Tooltip,
  ) {
    const { lanes, data } = model;
    const blamed = model.finding?.moments.map((moment) => moment.lane) ?? [model.lane];
    const tensorCores = lanes.filter((lane) => !groupOf(data.lanes[lane]));
    this.open = new Set(tensorCores.length <= MOST_OPEN_LANES ? [...tensorCores, ...blamed] : blamed);
    this.overlay = new Overlay(model);
    this.sheet = new Sheet(model, tooltip, "DMA schedule", this);
    this.filter.placeholder = `filter: ${data.lanes[0].name.match(/^[^=]*=/)?.[0] ?? ""}0-${Math.min(3, lanes.length - 1)}`;

    const used = new Set(
      lanes.flatMap((lane) =>
        Object.values(model.tracks(lane))
          .flat()
          .flatMap((track) => track.distinct),
      ),
    );
    const keys = ALL_LOOKS.filter((look) => used.has(look) && !UNEXPLAINED.includes(look) && look !== "critical path");
    const change = (name: "critical" | "arrows") => (on: boolean) => {
      this[name] = on;
      this.sheet.redraw();
    };
    this.tools = [
      h(
        "span",
        { class: "legend" },
        keys.map((look) => key(look.replace("dma", "DMA"), cssOf(look))),
      ),
      toggle(
        "Underline the critical path",
        key("critical path", cssOf("critical path"), "rule"),
        true,
        change("critical"),
      ),
      lanes.length > 1 && [
        toggle("Draw arrows between cores", "arrows", true, change("arrows")),
        this.all,
        this.filter,
      ],
    ];
    this.body = [this.sheet.node, this.status];
    onKeys(this.sheet.node, {
      ...navigation(model, () => this.sheet.pointerNs),
      ArrowUp: () => this.climb(-1),
      ArrowDown: () => this.climb(1),
      ",": () => this.neighbour(-1),
      ".": () => this.neighbour(1),
      c: () => this.toggleLane(model.lane),
    });
    this.arrange();
    model.follow(["selection"], () => this.showSelection());
    let laidOut = false;
    const revealOnce = () => {
      if (!laidOut && (laidOut = this.sheet.scroller.clientHeight > 0)) this.showSelection();
    };
    onResize(this.sheet.scroller, revealOnce, model.host.signal);
  }

  paint(frame: Frame): void {
    const { context, theme, width } = frame;
    const visible = this.bands.filter((band) => band.top < frame.bottom && band.top + band.height > frame.top);
    for (const { lane, top, height, lines, activity, heads, packed } of visible) {
      context.fillStyle = theme.hover;
      if (heads || !packed) context.fillRect(0, top, width, 1);
      for (const line of lines) paintTrack(frame, this.model, line.track, line.top, line.height, this.critical);
      if (this.critical && !packed)
        paintTrack(frame, this.model, this.model.tracks(lane).critical, activity.top + activity.height, 2, false);
      if (lane !== this.model.lane || this.bands.length < 2) continue;
      context.globalAlpha = 0.06;
      context.fillStyle = theme.accent;
      context.fillRect(0, top, width, height);
      context.globalAlpha = 1;
    }
    this.overlay.paint(frame, visible, this.arrows);
  }

  itemAt(timeNs: number, y: number, nsPerPixel: number): Item | null {
    const line = this.bandAt(y)?.lines.find(({ top, height }) => y >= top - 1 && y <= top + height + 1);
    const position = line?.track.at(timeNs, SLACK_PIXELS * nsPerPixel) ?? -1;
    return position < 0 ? null : line!.track.item(position);
  }

  missed(y: number): void {
    this.model.selection = { kind: "core", lane: this.bandAt(y)?.lane ?? this.model.lane };
  }

  private bandAt(y: number): Band | undefined {
    return this.bands.find(({ top, height }) => y >= top && y < top + height);
  }

  private toggleAll(): void {
    if (this.open.size) this.open.clear();
    else for (const lane of this.model.lanes) this.open.add(lane).add(groupOf(this.model.data.lanes[lane]) || lane);
    this.arrange();
  }

  private toggleLane(lane: number | string): void {
    if (!this.open.delete(lane)) this.open.add(lane);
    this.sheet.node.focus({ preventScroll: true });
    this.arrange();
  }

  private arrange(): void {
    const { model, open } = this;
    const { lanes } = model.data;
    this.bands = layOut(
      model,
      model.lanes.filter((lane) => passes(lanes[lane].name, this.filter.value)),
      open,
    );
    this.overlay.place(this.bands);
    const labels = this.bands.map((band) => this.label(band));
    this.sheet.labels.replaceChildren(...(labels.length ? labels : [h("p", { class: "note" }, "No device matches.")]));
    this.all.textContent = open.size ? "collapse" : "expand";
    this.markLane();
    this.sheet.redraw();
  }

  private label({ lane, top, height, lines, activity, heads, packed }: Band): HTMLElement {
    const { open } = this;
    const { name } = this.model.data.lanes[lane];
    const group = groupOf(this.model.data.lanes[lane]);
    const opener = (what: number | string, text: string, y: number) =>
      h(
        "button",
        {
          class: group && what === lane ? "name within" : "name",
          tabindex: -1,
          style: { top: `${y}px` },
          title: what === lane ? name : text,
          "aria-expanded": open.has(what),
          onclick: () => this.toggleLane(what),
        },
        icon("open"),
        text,
      );
    const named = lines.filter(
      (line, n) => open.has(lane) && line !== activity && line.track.name !== lines[n - 1]?.track.name,
    );
    return h(
      "div",
      { class: packed && !heads ? "lane packed" : "lane", "data-lane": lane, style: { height: `${height}px` } },
      heads && opener(heads, heads, 1),
      !packed && opener(lane, name.slice(group.length).trim(), activity.top - top - Number(!open.has(lane))),
      named.map((line) => h("span", { class: "track", style: { top: `${line.top - top}px` } }, line.track.name)),
    );
  }

  private markLane(): void {
    this.bands.forEach(({ lane }, n) =>
      this.sheet.labels.children[n].classList.toggle("followed", lane === this.model.lane),
    );
  }

  private showSelection(): void {
    const { item, lane } = this.model;
    this.status.replaceChildren(
      ...(item ? descriptionNodes(describe(this.model, item)) : [h("span", { class: "pl-muted" }, HELP)]),
    );
    this.markLane();
    const band = this.bands.find((each) => each.lane === lane);
    // A click on a band that is partly in view must not move it from under the pointer.
    if (band && (this.sheet.pointerNs === null || this.sheet.node.matches(":focus-visible")))
      reveal(this.sheet.scroller, band.top, band.height);
  }

  /** The line and position of the selected bar, or else of the followed core's bar at the cursor. */
  private current() {
    const { item, lane, cursor } = this.model;
    const bar = item && this.overlay.barOf(item);
    const line = bar?.[0] ?? (this.bands.find((band) => band.lane === lane) ?? this.bands[0])?.activity;
    return { line, position: bar?.[1] ?? (line?.track.started(cursor) ?? 0) - 1, selected: Boolean(bar) };
  }

  private neighbour(direction: number): void {
    const { line, position, selected } = this.current();
    if (!line?.track.rows.length) return;
    this.model.jumpTo(line.track.item(clamp(position + (selected ? direction : 0), 0, line.track.rows.length - 1)));
  }

  /** Selects the bar nearest to the cursor on the line above or below. */
  private climb(direction: number): void {
    const lines = this.bands.flatMap((band) => band.lines).filter((line) => line.track.rows.length);
    const { line, selected } = this.current();
    const track = lines[lines.indexOf(line) + (selected ? direction : 0)]?.track;
    if (track) this.model.select(track.item(track.at(this.model.cursor, Infinity)));
  }
}
