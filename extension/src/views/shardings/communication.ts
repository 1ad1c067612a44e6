/** The collectives of a function, and the chosen one on the links of the mesh. */
import { Surface, categoryColor, h, plural, strokePath, type Host, type Theme } from "../kit";
import { DeviceMap, chipOf, type Slices } from "../sharding/devices";
import { choiceTable, sourceHead, sourceRow } from "../sharding/table";

interface Pattern {
  /** Device ids. With `pairs`, each is a source and a target. */
  groups: number[][];
  pairs: boolean;
  links: number[];
}

export interface Communication {
  columns: string[];
  rows: { cells: string[]; source: string; pattern: number }[];
  patterns: Pattern[];
  note: string;
}

const CLASSES = ["", "pl-mono", "number", "number", "number", "pl-muted", "pl-muted"];
const MOST_DCN_ARROWS = 32;

function describe({ groups, pairs, links }: Pattern): string {
  if (!groups.length) return "its devices are not known";
  const who = pairs ? plural(groups.length, "pair") : `${plural(groups.length, "group")} of ${groups[0].length}`;
  return `${who}${pairs ? " of" : ""} devices, over ${plural(links.length, "link")}`;
}

export function communicationPanel(host: Host, data: Communication, slices: Slices): HTMLElement[] {
  const note = h("p", { class: "pl-muted note" }, data.note || null);
  if (!data.rows.length) return [note];
  const chosen = () => data.rows[host.get<number | null>("collective") ?? -1];
  const caption = h("figcaption", { role: "status" });

  function draw(context: CanvasRenderingContext2D, width: number, height: number, theme: Theme): void {
    const map = new DeviceMap(slices, width, height);
    const { groups = [], pairs = false, links = [] } = data.patterns[chosen()?.pattern] ?? {};
    const groupOf = new Map(groups.flatMap((group, n) => group.map((id) => [id, pairs ? 0 : n] as const)));
    map.drawLinks(context, theme);
    map.drawNetwork(context, theme);
    for (const link of links) map.drawFlow(context, theme, link, 0.5);
    map.drawDevices(context, theme, (id) => ({ fill: groupOf.has(id) ? categoryColor(groupOf.get(id)!) : undefined }));
    const steps = groups.flatMap((group) => group.slice(1).map((id, n) => [group[n], id].map((d) => chipOf(slices, d))));
    const far = steps.filter(([from, to]) => slices.chips[from].slice !== slices.chips[to].slice);
    for (const [from, to] of far.slice(0, MOST_DCN_ARROWS)) {
      strokePath(context, map.curve(from, to), { color: theme.text, dash: [4, 3], arrow: true });
    }
  }
  const chips = new Surface(draw, host.signal);

  function show(): void {
    const row = chosen();
    caption.textContent = row ? `${row.cells[0]}: ${describe(data.patterns[row.pattern])}` : "Choose a collective.";
    chips.redraw();
  }
  host.on("collective", show);
  show();
  const rows = data.rows.map((row) => sourceRow(row, CLASSES));
  const height = `${slices.chips.length > 16 ? 380 : 220}px`;
  return [
    choiceTable(host, "Collectives", sourceHead(data.columns, CLASSES), rows, "collective"),
    h("figure", { class: "links", style: { height } }, h("div", {}, chips.node), caption),
    note,
  ];
}
