/** The run, and the cursor, window and selection that every panel shares. */
import type { Host } from "../kit";
import { clamp, memo, rowsBy, tablesOf, type Data, type Finding, type Item, type Tables } from "./data";
import { laneTracks } from "./tracks";

/**
 * The `selection` trait. It names an event by its lane and position, never by its row, so it
 * holds for a widget whose tables were cut.
 */
export interface Selection {
  /** `finding`, `core`, `line`, `dma`, `access`, `semaphore`, or a kind of span. */
  kind: string;
  index?: number;
  lane?: number;
  event?: number;
  file?: number;
  line?: number;
  label?: number;
  semaphore?: number;
}

type Change = "cursor" | "selection" | "window";
const KINDS = { dmas: "dma", accesses: "access", semaphores: "semaphore" } as const;
const NARROWEST_NS = 1;
const isNumber = (value: unknown): value is number => Number.isFinite(value);

export class Model {
  readonly data: Data;
  readonly tables: Tables;
  readonly endNs: number;
  readonly rowsOf: Record<keyof Tables, (lane: number) => number[]>;
  readonly tracks = memo((lane) => laneTracks(this.data, this.tables, this.rowsOf.spans(lane), this.rowsOf.dmas(lane)));
  /** The lanes that did anything. */
  readonly lanes: number[];
  /** The core that the panels follow, and the finding that is open. Other selections leave them be. */
  lane: number;
  finding: Finding | null = null;
  item: Item | null = null;

  constructor(readonly host: Host<Data>) {
    this.data = host.data;
    const { spans, dmas, accesses, semaphores } = (this.tables = tablesOf(host.arrays));
    this.rowsOf = {
      spans: rowsBy(spans.lane),
      dmas: rowsBy(dmas.lane),
      accesses: rowsBy(accesses.lane),
      semaphores: rowsBy(semaphores.lane),
    };
    let endNs = Math.max(this.data.totals.end_ns, NARROWEST_NS);
    for (const ends of [spans.end_ns, semaphores.end_ns]) for (const each of ends) endNs = Math.max(endNs, each);
    this.endNs = endNs;
    this.lanes = [...this.data.lanes.keys()].filter(
      (lane) => !this.data.lanes[lane].index || this.rowsOf.spans(lane).length,
    );
    this.lane = this.lanes[0];
    host.on("selection", () => this.resolve());
    this.resolve();
  }

  // Python may set a trait to anything, so each is checked as it is read.
  get cursor(): number {
    const cursor = this.host.get("cursor");
    return isNumber(cursor) ? clamp(cursor, 0, this.endNs) : 0;
  }

  set cursor(timeNs: number) {
    this.host.set("cursor", clamp(timeNs, 0, this.endNs));
  }

  get window(): [number, number] {
    const window = this.host.get("window");
    if (Array.isArray(window) && isNumber(window[0]) && isNumber(window[1]) && window[0] < window[1])
      return [window[0], window[1]];
    return [this.data.kept_ns?.[0] ?? 0, Math.min(this.data.kept_ns?.[1] ?? Infinity, this.endNs)];
  }

  set window([startNs, endNs]: [number, number]) {
    const width = clamp(endNs - startNs, NARROWEST_NS, this.endNs);
    const start = clamp(startNs, 0, this.endNs - width);
    this.host.set("window", [start, start + width]);
  }

  get selection(): Selection | null {
    const selection = this.host.get<Selection | null>("selection");
    return typeof selection?.kind === "string" ? selection : null;
  }

  set selection(selection: Selection | null) {
    this.host.set("selection", selection);
  }

  /** Calls `listener` now, and after each of these changes. */
  follow(changes: Change[], listener: () => void): void {
    for (const change of changes) this.host.on(change, listener);
    listener();
  }

  zoom(factor: number, aroundNs: number): void {
    const [start, end] = this.window;
    const scale = Math.max(factor, NARROWEST_NS / (end - start));
    this.window = [aroundNs - (aroundNs - start) * scale, aroundNs + (end - aroundNs) * scale];
  }

  pan(byNs: number): void {
    const [start, end] = this.window;
    this.window = [start + byNs, end + byNs];
  }

  /** Moves the cursor, and the window if the cursor would leave it. */
  goTo(timeNs: number): void {
    this.cursor = timeNs;
    const [start, end] = this.window;
    if (timeNs < start || timeNs > end) this.pan(timeNs - (start + end) / 2);
  }

  select({ table, row }: Item): void {
    const { spans, semaphores, [table]: own } = this.tables;
    const at = { lane: own.lane[row], event: own.event[row] };
    if (table === "spans")
      this.selection = { kind: this.data.span_kinds[spans.kind[row]], ...at, label: spans.label[row] };
    else if (table === "semaphores")
      this.selection = { kind: KINDS[table], ...at, semaphore: semaphores.semaphore[row] };
    else this.selection = { kind: KINDS[table], ...at };
  }

  jumpTo(item: Item): void {
    this.goTo(this.extent(item)[0]);
    this.select(item);
  }

  openFinding(index: number): void {
    const { time_ns } = this.data.findings[index];
    if (time_ns !== null) this.goTo(time_ns);
    this.selection = { kind: "finding", index };
  }

  extent({ table, row }: Item): [number, number] {
    const own = this.tables[table];
    return [own.start_ns[row], ("end_ns" in own ? own.end_ns : own.start_ns)[row]];
  }

  /** The DMA, access or semaphore operation of an event. */
  itemAt({ lane, event }: { lane: number; event: number }): Item | null {
    for (const table of ["dmas", "accesses", "semaphores"] as const) {
      const row = this.rowsOf[table](lane).find((each) => this.tables[table].event[each] === event);
      if (row !== undefined) return { table, row };
    }
    return null;
  }

  /** The span that a core is in at the cursor, or -1 once it has finished. */
  spanOf(lane: number): number {
    const { activity } = this.tracks(lane);
    const position = activity.started(this.cursor) - 1;
    // At its very end a wait is over, though a line's work may be said to be still in hand.
    const isOver = activity.ends[position] === this.cursor && !["compute", "blocked"].includes(activity.looks[position]);
    return position >= 0 && activity.ends[position] >= this.cursor && !isOver ? activity.rows[position] : -1;
  }

  private resolve(): void {
    const { selection } = this;
    this.item = null;
    if (!selection) return;
    if (selection.kind === "finding") {
      this.finding = (isNumber(selection.index) && this.data.findings[selection.index]) || null;
      this.lane = this.finding?.moments[0]?.lane ?? this.lane;
    } else if (this.lanes.includes(selection.lane!)) {
      this.lane = selection.lane!;
      this.item = this.find(selection);
    }
  }

  private find({ kind, event, label, semaphore }: Selection): Item | null {
    if (event === undefined) return null;
    const { spans, semaphores } = this.tables;
    const table = (Object.keys(KINDS) as (keyof typeof KINDS)[]).find((name) => KINDS[name] === kind) ?? "spans";
    const matches = (row: number) => {
      if (table === "spans")
        return this.data.span_kinds[spans.kind[row]] === kind && spans.label[row] === (label ?? spans.label[row]);
      return table !== "semaphores" || semaphores.semaphore[row] === (semaphore ?? semaphores.semaphore[row]);
    };
    const row = this.rowsOf[table](this.lane).find((each) => this.tables[table].event[each] === event && matches(each));
    return row === undefined ? null : { table, row };
  }
}
