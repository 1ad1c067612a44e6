/** The followed core's semaphores over time, and which cores are stalled on what. */
import { h, listText, onResize, reveal } from "../kit";
import { cssOf, key } from "./colors";
import { link, onKeys, type Panel, type Tooltip } from "./controls";
import { WAIT, clamp, countWhile, memo, rowsBy, type Item } from "./data";
import type { Model } from "./model";
import { ROW, paintSemaphore } from "./semaphore-plot";
import { Sheet, type Frame, type Rows } from "./sheet";
import { navigation } from "./transport";
import { amountText, timeAt } from "./wording";

const MOST_STALLS = 4;

export class Semaphores implements Panel, Rows {
  readonly body: HTMLElement[];
  readonly tools: Panel["tools"];
  private readonly sheet: Sheet;
  private readonly stalls = h("div", { class: "status stalls", "aria-label": "Stalled cores" });
  private readonly owner = h("span", { class: "pl-muted" });
  /** A semaphore's rows, in the order of their ends. */
  private readonly rowsOf: (semaphore: number) => number[];
  private readonly peak = memo((semaphore) => {
    const { value, amount } = this.model.tables.semaphores;
    return this.rowsOf(semaphore).reduce((most, row) => Math.max(most, value[row], amount[row]), 1);
  });
  private lane = -1;
  private listed = "";
  private shown: { semaphore: number; value: HTMLElement }[] = [];
  private stallsKey = "?";

  constructor(
    private readonly model: Model,
    tooltip: Tooltip,
  ) {
    this.rowsOf = rowsBy(model.tables.semaphores.semaphore);
    this.sheet = new Sheet(model, tooltip, "Semaphores", this);
    this.body = [this.sheet.node, this.stalls];
    const keys = [
      key("value", "var(--pl-accent)"),
      key("signal", "var(--pl-ok)", "up"),
      key("wait", "var(--pl-text)", "down"),
      key("stalled", cssOf("peer wait")),
    ];
    this.tools = [this.owner, h("span", { class: "legend" }, keys)];
    onKeys(this.sheet.node, {
      ...navigation(model, () => this.sheet.pointerNs),
      ArrowUp: () => this.move(-1, 0),
      ArrowDown: () => this.move(1, 0),
      ",": () => this.move(0, -1),
      ".": () => this.move(0, 1),
    });
    model.follow(["selection"], () => this.list());
    model.follow(["cursor", "selection"], () => this.showValues());
    model.follow(["cursor", "selection"], () => this.revealAwaited());
    onResize(this.sheet.scroller, () => this.revealAwaited(), model.host.signal);
  }

  paint(frame: Frame): void {
    for (let n = Math.floor(frame.top / ROW); n * ROW < frame.bottom && n < this.shown.length; n++) {
      frame.context.fillStyle = frame.theme.hover;
      frame.context.fillRect(0, n * ROW, frame.width, 1);
      const { semaphore } = this.shown[n];
      paintSemaphore(
        frame,
        this.model,
        { semaphore, rows: this.rowsOf(semaphore), peak: this.peak(semaphore) },
        n * ROW,
      );
    }
  }

  itemAt(timeNs: number, y: number, nsPerPixel: number): Item | null {
    const { start_ns, end_ns, operation } = this.model.tables.semaphores;
    const semaphore = this.shown[Math.floor(y / ROW)]?.semaphore ?? -2;
    const [rows, next] = [this.rowsOf(semaphore), this.ended(semaphore, timeNs)];
    const nearby = rows.slice(Math.max(0, next - 3), next + 3);
    // Signals are marked at the bottom of a row and waits at its top, often at the same time.
    const distance = (row: number) =>
      Math.abs(end_ns[row] - timeNs) / nsPerPixel + ((operation[row] === WAIT) === y % ROW < ROW / 2 ? 0 : 2);
    const row =
      nearby.filter((each) => distance(each) < 7).sort((a, b) => distance(a) - distance(b))[0] ??
      nearby.find((each) => operation[each] === WAIT && start_ns[each] <= timeNs && timeNs <= end_ns[each]);
    return row === undefined ? null : { table: "semaphores", row };
  }

  private ended(semaphore: number, timeNs: number): number {
    const [rows, { end_ns }] = [this.rowsOf(semaphore), this.model.tables.semaphores];
    return countWhile(rows.length, (n) => end_ns[rows[n]] <= timeNs);
  }

  private valueAt(semaphore: number, timeNs: number): number {
    return this.model.tables.semaphores.value[this.rowsOf(semaphore)[this.ended(semaphore, timeNs) - 1]] ?? 0;
  }

  private list(): void {
    const { data, item, tables } = this.model;
    const lane =
      item?.table === "semaphores" ? data.semaphores[tables.semaphores.semaphore[item.row]].lane : this.model.lane;
    const ends = this.remoteCredits().map((row) => tables.semaphores.semaphore[row]);
    if (this.listed === (this.listed = `${lane} ${ends}`)) return;
    this.lane = lane;
    // The author's own semaphores come before those of the grid pipeline.
    const rank = (n: number) => Number(data.semaphores[n].name.includes(" pipeline"));
    const { compare } = new Intl.Collator("en", { numeric: true });
    const own = [...data.semaphores.keys()].filter((n) => data.semaphores[n].lane === lane);
    own.sort((a, b) => rank(a) - rank(b) || compare(data.semaphores[a].name, data.semaphores[b].name));
    this.shown = (ends.length ? ends : own).map((semaphore) => ({ semaphore, value: h("span", { class: "value" }) }));
    const labels = this.shown.map(({ semaphore, value }) => {
      const { name: ownName, kind, lane: owner } = data.semaphores[semaphore];
      const name = ends.length ? `${data.lanes[owner].name} ${ownName}` : ownName;
      return h(
        "div",
        { class: "semaphore", title: `${name}: a ${kind} semaphore`, style: { height: `${ROW}px` } },
        h("span", {}, name),
        value,
      );
    });
    this.sheet.labels.replaceChildren(...(labels.length ? labels : [h("p", { class: "note" }, "None on this core.")]));
    const owner = ends.length ? "at both ends of the copy" : `on ${data.lanes[lane].name}`;
    this.owner.textContent = this.model.lanes.length > 1 ? owner : "";
  }

  /** The rows in which the selected copy signals, the sender's first, if it goes to another core. */
  private remoteCredits(): number[] {
    const { item, tables, rowsOf } = this.model;
    const { dmas, semaphores } = tables;
    if (item?.table !== "dmas" || dmas.peer[item.row] === dmas.lane[item.row]) return [];
    const own = rowsOf.semaphores(dmas.lane[item.row]).filter((row) => semaphores.event[row] === dmas.event[item.row]);
    const ends = [dmas.send_semaphore[item.row], dmas.receive_semaphore[item.row]];
    return ends.flatMap((end) => own.findLast((row) => semaphores.semaphore[row] === end) ?? []);
  }

  private creditText(row: number): string {
    const { data, tables } = this.model;
    const { semaphore, value, end_ns } = tables.semaphores;
    const [{ name, lane }, amount] = [data.semaphores[semaphore[row]], amountText(data, semaphore[row], value[row])];
    const taken = this.valueAt(semaphore[row], end_ns[row]) < value[row] ? ", and a wait takes it at once" : "";
    return `${name} on ${data.lanes[lane].name} rises to ${amount} at ${timeAt(this.model, end_ns[row])}${taken}.`;
  }

  private move(down: number, along: number): void {
    const { item, tables, cursor } = this.model;
    const selected = item?.table === "semaphores" ? item.row : -1;
    const used = this.shown.map((each) => each.semaphore).filter((semaphore) => this.rowsOf(semaphore).length);
    const semaphore = used[clamp(used.indexOf(tables.semaphores.semaphore[selected]) + down, 0, used.length - 1)];
    if (semaphore === undefined) return;
    const rows = this.rowsOf(semaphore);
    const position = rows.includes(selected) ? rows.indexOf(selected) + along : this.ended(semaphore, cursor);
    const row = rows[clamp(position, 0, rows.length - 1)];
    this.model.goTo(tables.semaphores.end_ns[row]);
    this.model.select({ table: "semaphores", row });
    reveal(this.sheet.scroller, ROW * this.shown.findIndex((each) => each.semaphore === semaphore), ROW);
  }

  /** Keeps the semaphore that the core is waiting on in view, unless the rows are in use. */
  private revealAwaited(): void {
    const { data, tables } = this.model;
    const awaited = data.labels[tables.spans.label[this.model.spanOf(this.lane)]];
    const position = this.shown.findIndex(({ semaphore }) => data.semaphores[semaphore].name === awaited);
    if (position >= 0 && !this.sheet.node.matches(":focus")) reveal(this.sheet.scroller, ROW * position, ROW);
  }

  /** What a stalled core waits for, or nothing if it is running. */
  private stallText(lane: number): string {
    const { data, tables, cursor } = this.model;
    const { spans, semaphores } = tables;
    const span = this.model.spanOf(lane);
    const [kind, label] = [data.span_kinds[spans.kind[span]], data.labels[spans.label[span]]];
    if (span < 0 || label === undefined) return "";
    const stuck = kind === "blocked" ? data.blocked.find((one) => one.lane === lane) : undefined;
    const wait = this.waits(lane).get(spans.event[span]) ?? -1;
    const semaphore = stuck?.semaphore ?? semaphores.semaphore[wait] ?? -1;
    const verb = stuck ? "blocked for good" : "waiting";
    if (semaphore < 0) return `${verb} at ${label}`;
    const [held, needed] = [this.valueAt(semaphore, cursor), stuck?.needed ?? semaphores.amount[wait]];
    return `${verb} on ${label}, which holds ${amountText(data, semaphore, held)} of ${amountText(data, semaphore, needed)}`;
  }

  private readonly waits = memo((lane) => {
    const { event, operation } = this.model.tables.semaphores;
    return new Map(
      this.model.rowsOf
        .semaphores(lane)
        .filter((row) => operation[row] === WAIT)
        .map((row) => [event[row], row]),
    );
  });

  private showValues(): void {
    const { model } = this;
    for (const { semaphore, value } of this.shown) {
      const amount = this.valueAt(semaphore, model.cursor);
      const text = amount ? amountText(model.data, semaphore, amount) : "0";
      if (value.textContent !== text) value.textContent = text;
    }
    const groups = new Map<string, number[]>();
    for (const lane of [model.lane, ...model.lanes.filter((each) => each !== model.lane)]) {
      const text = this.stallText(lane);
      if (text) groups.set(text, [...(groups.get(text) ?? []), lane]);
    }
    const credits = this.remoteCredits().map((row) => this.creditText(row));
    const stallsKey = JSON.stringify([credits, ...groups]);
    if (stallsKey === this.stallsKey) return;
    this.stallsKey = stallsKey;
    const entries = [...groups].slice(0, MOST_STALLS).map(([text, lanes]) => {
      const names = listText(
        lanes.map((lane) => model.data.lanes[lane].name),
        4,
      );
      return h(
        "span",
        {},
        link(names, () => (model.selection = { kind: "core", lane: lanes[0] })),
        ` ${text}`,
      );
    });
    const others = [...groups.values()].slice(MOST_STALLS).flat().length;
    const rest = others ? `and ${others} more` : groups.size ? "" : "No core is stalled at the cursor.";
    const said = credits.map((text) => h("b", {}, `${text} `));
    this.stalls.replaceChildren(...said, ...entries, h("span", { class: "pl-muted" }, rest));
    // It grows to fit, but does not shrink, or the panels below would jump about while playing.
    this.stalls.style.minHeight = `${this.stalls.offsetHeight}px`;
  }
}
