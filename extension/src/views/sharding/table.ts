/** A table with one chosen row, whose number is the view's state of this name. */
import { h, type Host } from "../kit";
import { stepWithKeys } from "./sheet";

/** A row of cells with these classes, and then its line of source. */
export function sourceRow({ cells, source }: { cells: string[]; source: string }, classes: string[]): HTMLElement {
  const own = cells.map((cell, n) => h("td", { class: classes[n] }, cell));
  return h("tr", {}, own, h("td", { class: "pl-mono source", title: source }, source));
}

export function sourceHead(columns: string[], classes: string[]): HTMLElement[] {
  return [...columns, ""].map((name, n) => h("th", { class: classes[n]?.startsWith("number") ? "number" : "" }, name));
}

export function choiceTable(host: Host, label: string, head: HTMLElement[], rows: HTMLElement[], state = "selection"): HTMLElement {
  const node = h("div", { class: "rows" }, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows)));
  const chosen = (): HTMLElement | undefined => rows[host.get<number | null>(state) ?? -1];
  const visible = () => rows.filter((row) => !row.hidden);
  const choose = (row?: HTMLElement) => host.set(state, row ? rows.indexOf(row) : null);
  for (const row of rows) row.onclick = () => choose(row);
  stepWithKeys(node, label, () => visible().length, () => visible().indexOf(chosen()!), (n) => choose(visible()[n]));

  function mark(): void {
    const row = chosen();
    for (const each of rows) each.setAttribute("aria-selected", `${each === row}`);
    if (!row) return;
    // Only the table scrolls: `scrollIntoView` would move the notebook too.
    const top = row.offsetTop;
    node.scrollTop = Math.min(Math.max(node.scrollTop, top + row.offsetHeight - node.clientHeight), top - row.offsetHeight);
  }
  host.on(state, mark);
  requestAnimationFrame(mark);
  mark();
  return node;
}
