/** The collectives and the arrays of a function, with the chosen one of each on the chips. */
import { h, type Mount } from "../kit";
import type { Slices } from "../sharding/devices";
import { PlacementPanel, type Placed } from "../sharding/panel";
import { choiceTable, sourceHead, sourceRow } from "../sharding/table";
import { communicationPanel, type Communication } from "./communication";
import "./style.css";

interface Data {
  headline: string;
  caveat: string;
  columns: string[];
  rows: { cells: string[]; source: string; notable: boolean; placed: number | null; from: string | null }[];
  placements: Placed[];
  slices: Slices;
  /** Absent in outputs that version 0.1 stored. */
  communication?: Communication;
}

const CLASSES = ["", "pl-mono", "pl-mono", "pl-muted", "number", "number receives", "pl-muted"];

export const mount: Mount<Data> = (root, host) => {
  const { headline, caveat, columns, rows, placements, slices, communication } = host.data;
  const panel = new PlacementPanel(slices, host.signal);
  const chosen = h("output");
  const lines = rows.map((row) => sourceRow(row, CLASSES));
  const brief = h("input", {
    type: "checkbox",
    onchange: () => lines.forEach((line, n) => (line.hidden = brief.checked && !rows[n].notable)),
  });

  function show(): void {
    const row = rows[host.get<number | null>("selection") ?? -1];
    const placed = placements[row?.placed ?? -1];
    panel.node.hidden = !placed;
    chosen.textContent = !row ? "Choose a row." : `${row.cells[0]}: ${placed?.headline ?? "no sharding is known"}`;
    if (row?.from) chosen.append(h("span", { class: "receives" }, `, resharded from ${row.from}`));
    if (placed) panel.show(placed);
  }

  root.classList.add("pl-framed");
  root.append(
    h("header", {}, h("b", {}, headline), h("label", {}, brief, "Hide inherited")),
    h("div", { class: "problem" }, caveat || null),
    ...(communication ? communicationPanel(host, communication, slices) : []),
    choiceTable(host, "Arrays", sourceHead(columns, CLASSES), lines),
    h("header", { class: "chosen" }, chosen),
    panel.node,
  );
  host.on("selection", show);
  show();
};
