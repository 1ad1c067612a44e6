/** The kernel, with where each core is, how long each line stalls, and the values of one line. */
import { h, listText, onResize, reveal, timeText, uniqueId } from "../kit";
import { breakpointList } from "./breakpoints";
import { cssOf, key, type Look } from "./colors";
import { onKeys, type Panel } from "./controls";
import { CLEAR, countWhile, memo, type Item } from "./data";
import { ValueCard } from "./heat";
import { groupOf } from "./lanes";
import type { Model } from "./model";
import type { Place, Stepping } from "./stepping";
import { Latest, lackOfReplay, type Values } from "./values";
import { timeAt } from "./wording";

const STALLS = ["dma wait", "peer wait", "collective"];
const IDLE = "No core ran this line with these arguments, so no check has seen it.";
const MOST_CARDS = 8;
const FILE_LABEL_HEIGHT = 20;

interface Row {
  file: number;
  line: number;
  node: HTMLElement;
  stall: HTMLElement;
  cores: HTMLElement;
}

export class Source implements Panel {
  readonly body: HTMLElement[];
  readonly tools: Panel["tools"];
  private readonly listing = h("div", {
    class: "listing pl-mono",
    tabindex: 0,
    role: "listbox",
    "aria-label": "Source",
  });
  private readonly cards = h("div", { class: "cards", "aria-label": "Values of the line" });
  private readonly rows = new Map<string, Row>();
  private readonly rowOfSite: (Row | undefined)[];
  private readonly latest = new Latest();
  private occupied: Row[] = [];
  private lane = -1;
  private cardsKey = "?";

  /** A core's loads, stores and DMAs, in order. */
  private readonly moves = memo((lane): Item[] => {
    const { tables, rowsOf } = this.model;
    const accesses = rowsOf.accesses(lane).filter((row) => tables.accesses.operation[row] !== CLEAR);
    const items: Item[] = [
      ...accesses.map((row) => ({ table: "accesses" as const, row })),
      ...rowsOf.dmas(lane).map((row) => ({ table: "dmas" as const, row })),
    ];
    return items.sort((a, b) => tables[a.table].event[a.row] - tables[b.table].event[b.row]);
  });

  constructor(
    private readonly model: Model,
    private readonly values: Values,
    private readonly stepping: Stepping,
  ) {
    const idle = new Set(model.data.never_ran?.map((place) => place.join(":")));
    const prefix = uniqueId("line");
    const page = h("div", { class: "page", role: "presentation" });
    model.data.files.forEach(({ label, lines }, file) => {
      if (lines.length) page.append(h("div", { class: "file", role: "presentation" }, label));
      lines.forEach(([line, tokens], n) => {
        const [stall, cores] = [h("span", { class: "stall" }), h("span", { class: "cores" })];
        const gap = n > 0 && lines[n - 1][0] < line - 1;
        const mark = (event: MouseEvent) => {
          if (!model.data.replays) return;
          event.stopPropagation();
          stepping.toggleBreakpoint({ file, line });
        };
        const node = h(
          "div",
          {
            class: gap ? "row after-gap" : "row",
            id: `${prefix}-${file}-${line}`,
            role: "option",
            "data-line": line,
            onclick: () => this.pick(row),
          },
          stall,
          h("span", { class: "gutter", title: "Set or clear a breakpoint (F9)", onclick: mark }, line),
          h(
            "span",
            { class: "code" },
            tokens.map(([style, text]) => (style ? h("span", { class: `is-${style}` }, text) : text)),
          ),
          idle.has(`${file}:${line}`) && h("span", { class: "idle", title: IDLE }, "never ran"),
          cores,
        );
        const row = { file, line, node, stall, cores };
        this.rows.set(`${file}:${line}`, row);
        page.append(node);
      });
    });
    this.listing.append(this.rows.size ? page : h("p", { class: "note" }, "The kernel's source could not be read."));
    this.rowOfSite = model.data.sites.map(({ frames }) => this.rows.get(frames[0]?.join(":")));
    this.tools = model.data.replays && stepping.buttons();
    this.body = [this.listing, breakpointList(model, stepping), this.cards];
    const markCurrent = () => {
      const row = this.selected() ?? this.currentRow(model.lane);
      if (row) stepping.toggleBreakpoint(row);
    };
    onKeys(this.listing, { ArrowUp: () => this.walk(-1), ArrowDown: () => this.walk(1), F9: markCurrent });
    stepping.onChange(() => this.showStop());
    model.follow(["cursor"], () => this.showCursor());
    model.follow(["selection"], () => this.showSelection());
    values.onChange(() => this.showValues(true));
    onResize(this.listing, () => this.scrollTo(this.selected() ?? this.currentRow(model.lane)), model.host.signal);
  }

  private pick({ file, line }: Row): void {
    this.model.selection = { kind: "line", lane: this.model.lane, file, line };
  }

  private walk(direction: number): void {
    const rows = [...this.rows.values()];
    const from = this.selected() ?? this.currentRow(this.model.lane);
    const next = from ? rows[rows.indexOf(from) + direction] : rows[0];
    if (next) this.pick(next);
  }

  private siteOf({ table, row }: Item): number {
    return this.model.tables[table].site[row];
  }

  private currentRow(lane: number): Row | undefined {
    const { tables, rowsOf, cursor } = this.model;
    const { stop } = this.stepping;
    if (stop?.lane === lane) return this.rowAt(stop.frames[0]);
    // Starting a DMA takes too little time to have a span, but jumps and steps land exactly on it.
    const copies = rowsOf.dmas(lane);
    const copy = copies[countWhile(copies.length, (n) => tables.dmas.start_ns[copies[n]] < cursor)];
    const starting = tables.dmas.start_ns[copy] === cursor && tables.spans.label[this.model.spanOf(lane)] < 0;
    return this.rowOfSite[starting ? tables.dmas.site[copy] : tables.spans.site[this.model.spanOf(lane)]];
  }

  private rowAt({ file, line }: Partial<Place>): Row | undefined {
    return this.rows.get(`${file}:${line}`);
  }

  private showStop(): void {
    const { stop, breakpoints } = this.stepping;
    const [here, marked] = [stop && this.rowAt(stop.frames[0]), new Set(breakpoints.map((one) => this.rowAt(one)))];
    if (!here && !marked.size && !this.listing.querySelector(".stopped, .breakpoint")) return;
    const moved = here && !here.node.classList.contains("stopped");
    for (const row of this.rows.values()) {
      row.node.classList.toggle("stopped", row === here);
      row.node.classList.toggle("done", row === here && stop!.is_end);
      row.node.classList.toggle("breakpoint", marked.has(row));
    }
    this.showCores();
    if (moved) this.scrollTo(here);
  }

  private selected(): Row | undefined {
    const { selection, item, finding } = this.model;
    if (item) return this.rowOfSite[this.siteOf(item)];
    const place = selection?.kind === "finding" ? finding?.places[0] : selection;
    return place ? this.rowAt(place) : undefined;
  }

  private scrollTo(row: Row | undefined): void {
    if (row) reveal(this.listing, row.node.offsetTop - FILE_LABEL_HEIGHT, row.node.offsetHeight + FILE_LABEL_HEIGHT);
  }

  private showSelection(): void {
    const { finding, lane } = this.model;
    const selected = this.selected();
    const faults = new Set(finding?.places.map((place) => this.rowAt(place)));
    for (const row of this.rows.values()) {
      row.node.ariaSelected = String(row === selected);
      row.node.classList.toggle("fault", faults.has(row));
    }
    this.listing.setAttribute("aria-activedescendant", selected?.node.id ?? "");
    if (lane !== this.lane) this.showStalls((this.lane = lane));
    this.showCores();
    this.showValues();
    this.scrollTo(selected ?? this.currentRow(lane));
  }

  private showCursor(): void {
    this.showCores();
    this.showValues();
    if (this.model.selection?.kind !== "line") this.scrollTo(this.currentRow(this.model.lane));
  }

  private showStalls(lane: number): void {
    const { activity } = this.model.tracks(lane);
    const totals = new Map<Row | undefined, number>();
    activity.looks.forEach((look, n) => {
      const row = this.rowOfSite[this.siteOf(activity.item(n))];
      if (STALLS.includes(look)) totals.set(row, (totals.get(row) ?? 0) + activity.ends[n] - activity.starts[n]);
    });
    const most = Math.max(...totals.values());
    for (const row of this.rows.values()) {
      const totalNs = totals.get(row) ?? 0;
      row.stall.textContent = totalNs ? timeText(totalNs) : "";
      row.stall.title = totalNs ? "Estimated stall time" : "";
      row.stall.style.setProperty("--share", `${totalNs && (100 * totalNs) / most}%`);
    }
  }

  private showCores(): void {
    const { model } = this;
    const here = new Map<Row, number[]>();
    for (const lane of [model.lane, ...model.lanes.filter((each) => each !== model.lane)]) {
      const row = this.currentRow(lane);
      if (row) (here.get(row) ?? here.set(row, []).get(row)!).push(lane);
    }
    for (const row of this.occupied) {
      row.cores.replaceChildren();
      row.node.classList.remove("current");
    }
    for (const [row, lanes] of here) {
      const names = lanes.map((lane) => model.data.lanes[lane].name);
      const state = model.data.span_kinds[model.tables.spans.kind[model.spanOf(lanes[0])]] as Look | undefined;
      // A subcore's full name would cover its line.
      const group = groupOf(model.data.lanes[lanes[0]]);
      const first = names[0].slice(group.length).trim();
      const text = names.length > (group ? 1 : 2) ? `${first} +${names.length - 1}` : [first, ...names.slice(1)].join(", ");
      const badge = key(text, cssOf(state ?? "compute"));
      badge.title = `At the cursor: ${listText(names, 16)}`;
      row.cores.append(badge);
      row.node.classList.toggle("current", lanes[0] === model.lane);
    }
    this.occupied = [...here.keys()];
  }

  /** The events of a line's latest turn at the cursor, or of its first if that is still to come. */
  private turnOf(row: Row): Item[] {
    const { model } = this;
    const own = this.moves(model.lane).filter((item) => this.rowOfSite[this.siteOf(item)] === row);
    const selected = own.findIndex((item) => item.table === model.item?.table && item.row === model.item.row);
    let first =
      selected >= 0
        ? selected
        : Math.max(0, countWhile(own.length, (n) => model.extent(own[n])[0] <= model.cursor) - 1);
    let last = first;
    // One turn's sites are numbered in a row; the next turn of a loop begins again or, unrolled, further on.
    const together = (n: number) => n >= 0 && n + 1 < own.length && this.siteOf(own[n + 1]) === this.siteOf(own[n]) + 1;
    while (together(first - 1) && last - first < MOST_CARDS - 1) first--;
    while (together(last) && last - first < MOST_CARDS - 1) last++;
    return own.slice(first, last + 1);
  }

  private showValues(again = false): void {
    const { model } = this;
    const row = model.selection?.kind === "finding" ? undefined : this.selected();
    const items = row ? this.turnOf(row) : [];
    const [startNs] = items.length ? model.extent(items[0]) : [0];
    const cardsKey = JSON.stringify([row?.node.id, model.lane, items, startNs > model.cursor]);
    if (cardsKey === this.cardsKey && !again) return;
    this.cardsKey = cardsKey;
    const where = `Line ${row?.line} on ${model.data.lanes[model.lane].name}`;
    const none =
      model.data.target === "estimate"
        ? "an estimate records no loads or stores"
        : `no load, store or DMA. ${lackOfReplay(model).slice(0, -1) || "What it computes is under Variables"}`;
    const when = `${startNs > model.cursor ? "first runs" : "last ran"} at ${timeAt(model, startNs)}`;
    const heading = row ? `${where}: ${items.length ? when : none}.` : "Click a line to see its values, or its number to set a breakpoint.";
    const cards = items.map((item) => new ValueCard(model, item));
    this.cards.replaceChildren(h("p", { class: "pl-muted" }, heading), ...cards.map((card) => card.node));
    void this.latest.run(async () => {
      const samples = await this.values.sample(cards.map((card) => card.pick));
      cards.forEach((card, n) => card.show(samples, n));
    });
  }
}
