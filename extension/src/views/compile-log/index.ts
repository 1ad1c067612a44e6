/** A table of compilations that grows while cells run. The newest is on top. */
import { PALETTE, h, timeText, type Mount } from "../kit";
import "./style.css";

const STAGES = [
  ["trace", PALETTE.sky],
  ["lower", PALETTE.green],
  ["compile", PALETTE.orange],
] as const;

interface Compilation extends Record<`${(typeof STAGES)[number][0]}_seconds`, number> {
  name: string;
  target: string;
  arguments: string;
  cached: boolean;
  repeat: boolean;
  reason: string;
  location: string;
}

interface History {
  summary: string;
  recording: boolean;
  count: number;
  rows: Compilation[];
}

const times = (row: Compilation) => STAGES.map(([stage]) => row[`${stage}_seconds`]);
const total = (row: Compilation) => times(row).reduce((a, b) => a + b);

function tableRow(row: Compilation, longest: number): HTMLElement {
  const bars = times(row).map((seconds, n) =>
    h("i", { style: { width: `${(100 * seconds) / longest}%`, background: STAGES[n][1] } }),
  );
  return h(
    "tr",
    {},
    h("td", { class: "pl-mono", title: row.arguments }, row.name),
    times(row).map((seconds) => h("td", { class: "number" }, timeText(seconds * 1e9))),
    h("td", {}, h("span", { class: "bars" }, bars)),
    h("td", { class: "place" }, row.location),
    h("td", { class: row.repeat ? "repeat" : "pl-muted" }, row.reason, row.cached && " (cached)"),
  );
}

export const mount: Mount = (root, host) => {
  const summary = h("output");
  const state = h("span", { class: "pl-muted state" });
  const body = h("tbody");
  const repeatsOnly = h("input", { type: "checkbox", onchange: () => host.set("repeats_only", repeatsOnly.checked) });
  const stages = STAGES.map(([stage, color]) =>
    h("th", { class: "number" }, h("i", { class: "key", style: { background: color } }), stage),
  );
  const head = h("tr", {}, h("th", {}, "function"), stages, h("th"), h("th", {}, "called at"), h("th", {}, "why"));

  function draw(): void {
    const history = host.get<History>("history");
    repeatsOnly.checked = Boolean(host.get("repeats_only"));
    const rows = history.rows.filter((row) => row.repeat || !repeatsOnly.checked).reverse();
    const longest = Math.max(1e-9, ...rows.map(total));
    const cut = history.count > history.rows.length ? `; showing the last ${history.rows.length}` : "";
    summary.textContent = history.summary + cut;
    state.textContent = !history.recording ? "stopped" : host.live ? "recording" : "not connected";
    body.replaceChildren(...rows.map((row) => tableRow(row, longest)));
  }

  root.append(
    h("header", {}, summary, state, h("label", {}, repeatsOnly, "Repeats only")),
    h("div", { class: "rows", tabindex: 0 }, h("table", {}, h("thead", {}, head), body)),
  );
  host.on("history", draw);
  host.on("repeats_only", draw);
  host.onLive(draw);
  draw();
};
