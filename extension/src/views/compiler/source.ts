/** The author's source, with each line's instructions as a bar. */
import { PALETTE, grouped, h, onResize, plural, reveal, uniqueId } from "../kit";
import { sum, type Count, type Kernel, type Line, type Report } from "./data";

const UNIT_COLORS = [PALETTE.blue, PALETTE.orange, PALETTE.green, PALETTE.purple, PALETTE.grey, PALETTE.sky];

export function unitLegend(units: string[]): HTMLElement[] {
  return units.map((unit, n) => h("span", { class: "key" }, h("i", { style: { background: UNIT_COLORS[n] } }), unit));
}

export function countText(count: Count, units: string[]): string {
  const parts = count.units.flatMap((n, unit) => (n ? [`${grouped(n)} ${units[unit]}`] : []));
  const spills = count.spills + count.fills ? `; ${plural(count.spills, "spill")}, ${plural(count.fills, "fill")}` : "";
  return `${plural(sum(count.units), "instruction")} (${parts.join(", ")}${spills})`;
}

export class SourcePane {
  readonly node = h("div", { class: "source pl-mono", tabindex: 0, role: "listbox", "aria-label": "Source" });
  private readonly rows = new Map<Line, HTMLElement>();
  private line: Line | null = null;
  private readonly id = uniqueId("line");

  constructor(
    private readonly report: Report,
    private readonly pick: (line: Line | null) => void,
    step: (direction: 1 | -1) => void,
    signal: AbortSignal,
  ) {
    this.node.addEventListener("keydown", (event) => {
      const lines = [...this.rows.keys()];
      const at = this.line ? lines.indexOf(this.line) : -1;
      const moves = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: lines.length - 1 };
      if (event.key in moves) pick(lines[moves[event.key as keyof typeof moves]] ?? this.line);
      else if (event.key === "Enter") step(event.shiftKey ? -1 : 1);
      else if (event.key === "Escape" && this.line) pick(null);
      else return;
      event.preventDefault();
    });
    onResize(this.node, () => this.select(this.line), signal);
  }

  show(kernel: Kernel): void {
    const most = Math.max(1, ...Object.values(kernel.counts).map((count) => sum(count?.units ?? [])));
    const faults = new Set(this.report.findings.map((finding) => finding.places[0]?.line));
    const nodes: HTMLElement[] = [];
    this.rows.clear();
    for (const { file, label, lines } of kernel.source) {
      nodes.push(h("div", { class: "file", role: "presentation" }, label));
      lines.forEach(([number, text], n) => {
        const line = `${file}:${number}`;
        const row = h(
          "div",
          {
            class: `row${faults.has(line) ? " fault" : ""}${n && lines[n - 1][0] < number - 1 ? " after-gap" : ""}`,
            id: `${this.id}-${line}`,
            role: "option",
            "data-line": number,
            onclick: () => this.pick(line),
          },
          kernel.bundles > 0 && this.heat(kernel.counts[line], most),
          h("span", { class: "gutter" }, number),
          h("span", { class: "code" }, text),
        );
        this.rows.set(line, row);
        nodes.push(row);
      });
    }
    if (kernel.counts.own) {
      const text = h("span", { class: "pl-muted" }, "grid loop, DMAs and other compiler code");
      const row = [this.heat(kernel.counts.own, most), h("span", { class: "gutter" }), text];
      nodes.push(h("div", { class: "row after-gap", role: "presentation" }, row));
    }
    this.node.replaceChildren(h("div", { class: "sheet", role: "presentation" }, nodes));
  }

  select(line: Line | null): void {
    this.line = line;
    this.rows.forEach((row, key) => row.setAttribute("aria-selected", String(key === line)));
    const row = line === null ? undefined : this.rows.get(line);
    this.node.setAttribute("aria-activedescendant", row?.id ?? "");
    if (row) reveal(this.node, row.offsetTop, row.offsetHeight);
  }

  private heat(count: Count | undefined, most: number): HTMLElement {
    const bars = count?.units.map((n, unit) =>
      h("i", { style: { width: `${(100 * n) / most}%`, background: UNIT_COLORS[unit] } }),
    );
    return h(
      "span",
      { class: "heat", title: count && countText(count, this.report.units) },
      h("span", { class: count?.spills ? "count spilled" : "count" }, count && grouped(sum(count.units))),
      h("span", { class: "bars" }, bars),
    );
  }
}
