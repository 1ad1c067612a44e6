/** One buffer at the cursor, and what last wrote the element that is picked. */
import { button, Surface, h, type Child } from "../kit";
import { icon, link, onKeys, toggle, type Panel } from "./controls";
import { clamp, countWhile } from "./data";
import { cover, planeOf, sampleGrid, type Extent } from "./grid";
import { placeOf } from "./heat";
import { History, type Touch } from "./history";
import { groupOf, laneOptions } from "./lanes";
import { MemoryMap } from "./memory-map";
import type { Model } from "./model";
import { runsOf } from "./scattered";
import { Snapshot } from "./snapshot";
import { Latest, WAITING, numberText, type Values } from "./values";
import { describe, lineText, timeAt } from "./wording";

const MOST_CELLS: [number, number] = [128, 256];
const ZOOM = 4;
const SMALLEST_EXTENT = 8;

export class Memory implements Panel {
  readonly body: HTMLElement[];
  readonly tools: Panel["tools"];
  private readonly history: History;
  private readonly map: MemoryMap;
  private readonly surface: Surface;
  private readonly cores = h("select", {
    "aria-label": "Core whose memory is shown",
    onchange: () => this.showCore(Number(this.cores.value)),
  });
  private readonly buffers = h("select", {
    "aria-label": "Buffer",
    onchange: () => this.open(Number(this.buffers.value)),
  });
  private readonly legend = h("div", { class: "caption" });
  private readonly element = h("output", { class: "element" });
  private readonly latest = new Latest();
  private buffer = -1;
  private extents?: [Extent, Extent];
  /** A row and a column of the buffer's plane. */
  private picked: [number, number] | null = null;
  private snapshot: Snapshot | null = null;
  private wanted = "";
  private arriving: Touch[] = [];

  constructor(
    private readonly model: Model,
    private readonly values: Values,
  ) {
    this.history = new History(model);
    this.map = new MemoryMap(model);
    this.surface = new Surface(
      (...frame) => this.snapshot && this.map.draw(...frame, this.snapshot, this.arriving, this.pickedCell()),
      model.host.signal,
    );
    const area = h(
      "div",
      { class: "map", tabindex: 0, role: "application", "aria-label": "Memory" },
      this.surface.node,
    );
    area.addEventListener("click", (event) =>
      this.pick(this.snapshot && this.map.cellAt(this.snapshot, this.surface.point(event))),
    );
    area.addEventListener("dblclick", () => this.zoom(1 / ZOOM));
    onKeys(area, {
      ArrowLeft: () => this.walk(0, -1),
      ArrowRight: () => this.walk(0, 1),
      ArrowUp: () => this.walk(-1, 0),
      ArrowDown: () => this.walk(1, 0),
      w: () => this.zoom(1 / ZOOM),
      s: () => this.zoom(ZOOM),
    });
    this.cores.append(...laneOptions(model));
    this.cores.hidden = model.lanes.length < 2;
    this.tools = [
      toggle("Colour by what wrote each element", "writers", false, (on) => {
        this.map.byWriter = on;
        this.display();
      }),
      button("Zoom out of the buffer", icon("minus"), () => this.zoom(ZOOM)),
      button("Zoom in on the picked element", icon("plus"), () => this.zoom(1 / ZOOM)),
    ];
    this.body = [h("div", { class: "choices" }, this.cores, this.buffers), area, this.legend, this.element];
    model.follow(["selection"], () => this.followSelection());
    model.host.on("cursor", () => this.update());
    values.onChange(() => this.update(true));
  }

  /** The buffer that the selected event fills, or that both sides of a race touch. */
  private selectedBuffer(): number | undefined {
    const { model } = this;
    const moments = model.selection?.kind === "finding" ? (model.finding?.moments ?? []) : [];
    const [first = [], second = first] = [
      ...(model.item ? [model.item] : []),
      ...moments.flatMap((moment) => model.itemAt(moment) ?? []),
    ].map((item) => {
      const source = item.table === "dmas" ? [model.tables.dmas.source_buffer[item.row]] : [];
      return [...(placeOf(model, item)?.slice(0, 1) ?? []), ...source];
    });
    return first.find((buffer) => second.includes(buffer));
  }

  private followSelection(): void {
    const buffer = this.selectedBuffer();
    if (buffer !== undefined) this.showCore(this.model.data.buffers[buffer].lane, buffer);
    else this.showCore(this.model.lane);
  }

  /** Lists a core's buffers, and opens the one asked for, or else the counterpart of the last. */
  private showCore(lane: number, buffer?: number): void {
    const { buffers, lanes } = this.model.data;
    const mine = ({ lane: owner, space }: (typeof buffers)[0]) =>
      owner === lane ||
      (lanes[owner].device === lanes[lane].device &&
        (space === "hbm" || (space === "vmem_shared" && groupOf(lanes[owner]) === groupOf(lanes[lane]))));
    const own = [...buffers.keys()].filter((n) => mine(buffers[n]));
    const names = own.map(
      (n) =>
        `${buffers[n].name} · ${buffers[n].space.toUpperCase()} ${buffers[n].dtype}[${buffers[n].shape.join(", ")}]`,
    );
    const counts = new Map<string, number>();
    const options = names.map((name, n) => {
      const count = counts.set(name, (counts.get(name) ?? 0) + 1).get(name)!;
      const repeats = count > 1 || names.lastIndexOf(name) > n;
      return h("option", { value: own[n] }, repeats ? name.replace(" · ", () => ` #${count} · `) : name);
    });
    const counterpart = options.find((option) => option.text === this.buffers.selectedOptions[0]?.text);
    this.buffers.replaceChildren(...options.sort((a, b) => a.text.localeCompare(b.text, "en", { numeric: true })));
    this.cores.value = String(lane);
    this.open(buffer ?? (counterpart ? Number(counterpart.value) : (own[0] ?? -1)));
  }

  private open(buffer: number): void {
    const { buffers } = this.model.data;
    if (String(buffers[buffer]?.shape) !== String(buffers[this.buffer]?.shape))
      [this.extents, this.picked] = [undefined, null];
    this.buffers.value = String((this.buffer = buffer));
    this.update();
  }

  private zoom(factor: number): void {
    const shape = this.model.data.buffers[this.buffer]?.shape ?? [];
    this.extents = planeOf(shape).map((size, axis) => {
      const [start, stop] = this.extents?.[axis] ?? [0, size];
      const length = Math.min(size, Math.max(SMALLEST_EXTENT, Math.round((stop - start) * factor)));
      const from = clamp(Math.round((this.picked?.[axis] ?? (start + stop) / 2) - length / 2), 0, size - length);
      return [from, from + length];
    }) as [Extent, Extent];
    this.update();
  }

  private update(again = false): void {
    const { model, buffer, values } = this;
    if (buffer < 0) {
      [this.snapshot, this.wanted] = [null, ""];
      return this.display();
    }
    const snapshot = new Snapshot(
      model,
      this.history,
      buffer,
      sampleGrid(model.data.buffers[buffer].shape, MOST_CELLS, this.extents),
    );
    const [{ key, picks }, arriving] = [snapshot, this.history.arriving(buffer, model.cursor)];
    const stale = key !== this.wanted || again;
    if (!stale && arriving.length === this.arriving.length && arriving.every((touch, n) => touch === this.arriving[n]))
      return;
    this.arriving = arriving;
    if (stale) {
      snapshot.fill({ samples: values.stored(picks), lack: WAITING });
      [this.snapshot, this.wanted] = [snapshot, key];
      void this.latest.run(async () => {
        snapshot.fill(await values.sample(picks));
        if (snapshot === this.snapshot) this.display();
      });
    }
    this.display();
  }

  /** The sampled cell nearest to the picked element. */
  private pickedCell(): number | null {
    if (!this.snapshot?.known.length || !this.picked) return null;
    const { rows, columns } = this.snapshot.grid;
    const [row, column] = [rows, columns].map((all, axis) =>
      Math.max(0, countWhile(all.length, (n) => all[n] <= this.picked![axis]) - 1),
    );
    return row * columns.length + column;
  }

  private pick(cell: number | null): void {
    const { rows = [], columns = [] } = this.snapshot?.grid ?? {};
    this.picked = cell === null ? null : [rows[Math.floor(cell / columns.length)], columns[cell % columns.length]];
    this.display();
  }

  private walk(down: number, across: number): void {
    const [cell, { rows = [], columns = [] } = {}] = [this.pickedCell(), this.snapshot?.grid];
    if (cell === null) return this.pick(this.snapshot?.known.length ? 0 : null);
    const row = clamp(Math.floor(cell / columns.length) + down, 0, rows.length - 1);
    this.pick(row * columns.length + clamp((cell % columns.length) + across, 0, columns.length - 1));
  }

  private display(): void {
    const { snapshot } = this;
    this.surface.redraw();
    if (!snapshot) {
      this.legend.replaceChildren();
      return this.element.replaceChildren("This core touched no buffer.");
    }
    const { rows, columns } = snapshot.grid;
    const sampled = [rows, columns].some((all) => all.at(-1)! - all[0] >= all.length);
    const keys = [
      this.map.legend(snapshot, this.arriving.length > 0),
      sampled && h("span", { title: "Zoom in to see every element" }, "sampled"),
    ];
    this.legend.replaceChildren(...keys.flat().filter((entry) => entry !== false));
    const cell = this.pickedCell();
    const note = h(
      "span",
      { class: "pl-muted" },
      ` ${snapshot.lack || (cell === null ? "Click an element to see what wrote it." : "")}`,
    );
    this.element.replaceChildren(h("span", {}, cell !== null && this.explain(snapshot, cell)), note);
  }

  private writer({ item }: Touch): Child {
    const { model } = this;
    const { title, facts } = describe(model, item);
    const { from, core } = Object.fromEntries(facts);
    const what = from ? `${title} from ${from}` : `a store${core ? ` on ${core}` : ""}`;
    const line = lineText(model.data, model.tables[item.table].site[item.row]);
    return [link(what, () => model.select(item)), line && ` (${line})`];
  }

  private explain(snapshot: Snapshot, cell: number): Child {
    const { data } = this.model;
    const { grid } = snapshot;
    const [row, column] = [Math.floor(cell / grid.columns.length), cell % grid.columns.length];
    const name =
      data.buffers[snapshot.buffer].name +
      (grid.shape.length ? `[${[...grid.leading[row], grid.columns[column]].join(", ")}]` : "");
    const [state, change] = [snapshot.stateOf(cell), snapshot.changeOf(cell)];
    const origin = {
      written: change && [
        data.regions[change.region].length % 2 && !runsOf(data, change.region)
          ? " may last have been written by "
          : " was last written by ",
        this.writer(change),
        ` at ${timeAt(this.model, change.doneNs)}.`,
      ],
      given: ` is as it was passed in${snapshot.known[cell] || snapshot.lack ? "" : "; nothing read it, so its value is not recorded"}.`,
      unwritten: change ? " is unwritten again: the pipeline has released this slot." : " is unwritten.",
      unrecorded: " has no write in this trace, which does not hold every store.",
    }[state];
    const coming = this.arriving.find((touch) => {
      const { rows, columns } = cover(grid, data.regions[touch.region]);
      return rows.includes(row) && columns.includes(column);
    });
    const value = snapshot.known[cell] ? ` = ${numberText(snapshot.values[cell])}` : "";
    return [
      h("b", { class: "pl-mono" }, name + value),
      origin,
      coming && [" ", link("A DMA is arriving.", () => this.model.select(coming.item))],
    ];
  }
}
