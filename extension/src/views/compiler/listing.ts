/** A listing of any length: only the rows in sight are in the DOM. */
import { h, onResize, uniqueId } from "../kit";
import { lineNumber, type Line } from "./data";
import { nextMatch, type Row } from "./rows";

const ROW_HEIGHT = 18;
const SPARE_ROWS = 12;
const TOKENS = /(%[\w#.]+|\/\*.*?\*\/)/;
const MARKS = { added: "+", removed: "−" };

interface Events {
  pick(line: Line): void;
  /** The rows in sight, the cursor or the matches have changed. */
  moved(): void;
}

function highlighted(text: string): (Node | string)[] {
  return text.split(TOKENS).map((part, n) => (n % 2 ? h("span", { class: "pl-muted" }, part) : part));
}

export class ListingPane {
  private readonly sheet = h("div", { class: "sheet" });
  readonly node = h(
    "div",
    { class: "listing pl-mono", tabindex: 0, role: "listbox", "aria-label": "Compiled code" },
    this.sheet,
  );
  rows: Row[] = [];
  /** The rows that came from the selected line. */
  matches: number[] = [];
  cursor = -1;
  private line: Line | null = null;
  private readonly id = uniqueId("row");

  constructor(
    private readonly events: Events,
    signal: AbortSignal,
  ) {
    this.node.addEventListener("scroll", () => this.draw());
    this.node.addEventListener("keydown", (event) => this.onKey(event));
    this.sheet.addEventListener("click", (event) => {
      const row = (event.target as Element).closest<HTMLElement>("[data-row]");
      if (row && document.getSelection()?.isCollapsed !== false) this.moveTo(Number(row.dataset.row));
    });
    onResize(this.node, () => this.reveal(this.cursor), signal);
  }

  show(rows: Row[], line: Line | null): void {
    this.rows = rows;
    this.cursor = -1;
    const widest = rows.reduce((most, row) => Math.max(most, row.text.length), 0);
    this.sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.sheet.style.width = `${widest + 10}ch`;
    this.node.scrollTo(0, 0);
    this.select(line);
    if (this.cursor < 0) this.reveal(rows.findIndex((row) => row.change));
  }

  select(line: Line | null): void {
    this.line = line;
    this.matches = line ? this.rows.flatMap((row, n) => (row.line === line ? [n] : [])) : [];
    if (!line || this.rows[this.cursor]?.line !== line) this.cursor = this.matches[0] ?? -1;
    this.reveal(this.cursor);
  }

  step(direction: 1 | -1): void {
    const row = nextMatch(this.matches, this.cursor, direction);
    if (row !== undefined) this.moveTo(row);
  }

  moveTo(row: number): void {
    this.cursor = Math.max(0, Math.min(this.rows.length - 1, row));
    const line = this.rows[this.cursor]?.line;
    if (line) this.events.pick(line);
    this.reveal(this.cursor);
  }

  /** The first and last rows in sight. */
  get visible(): [number, number] {
    const { scrollTop, clientHeight } = this.node;
    const last = Math.min(this.rows.length, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT)) - 1;
    return [Math.floor(scrollTop / ROW_HEIGHT), last];
  }

  private reveal(row: number): void {
    const { scrollTop, clientHeight } = this.node;
    const top = row * ROW_HEIGHT;
    if (row >= 0 && (top < scrollTop || top + ROW_HEIGHT > scrollTop + clientHeight)) {
      this.node.scrollTop = top - Math.round(clientHeight / 3 / ROW_HEIGHT) * ROW_HEIGHT;
    }
    this.draw();
  }

  private onKey(event: KeyboardEvent): void {
    const page = Math.floor(this.node.clientHeight / ROW_HEIGHT);
    const all = this.rows.length;
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: all, Home: -all };
    if (event.key in moves) this.moveTo(this.cursor + moves[event.key as keyof typeof moves]);
    else if (event.key === "Enter") this.step(event.shiftKey ? -1 : 1);
    else return;
    event.preventDefault();
  }

  private draw(): void {
    const [top, bottom] = this.visible;
    const first = Math.max(0, top - SPARE_ROWS);
    const nodes = this.rows.slice(first, bottom + SPARE_ROWS).map((row, offset) => {
      const n = first + offset;
      return h(
        "div",
        {
          class: `row ${row.change ?? ""}`,
          id: n === this.cursor ? this.id : null,
          role: "option",
          "aria-selected": row.line !== null && row.line === this.line,
          "data-row": n,
          "data-cursor": n === this.cursor,
          style: { top: `${n * ROW_HEIGHT}px` },
        },
        h("span", { class: "gutter" }, row.line && lineNumber(row.line)),
        h("span", { class: "mark" }, row.change && MARKS[row.change]),
        highlighted(row.text),
      );
    });
    this.sheet.replaceChildren(...nodes);
    this.node.setAttribute("aria-activedescendant", this.cursor < 0 ? "" : this.id);
    this.events.moved();
  }
}
