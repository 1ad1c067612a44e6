/** Where an output differs from its reference, by block and by device. */
import { PALETTE, Surface, grouped, h, plural, sliceText, type Mount, type Theme } from "../kit";
import { stepWithKeys, tileAt, tileBox, type Sheet } from "../sharding/sheet";
import "../sharding/style.css";
import "./style.css";

interface BlockMap {
  label: string;
  name: string;
  summary: string;
  tolerance: string;
  wrong: number;
  shape: number[];
  /** Where each block starts, along each axis. */
  edges: number[][];
  sheet: Sheet;
  devices: string[];
}

interface Data {
  headline: string;
  ok: boolean;
  findings: string;
  maps: BlockMap[];
}

function boxOf({ edges, shape }: BlockMap, block: number): number[] {
  const box: number[] = [];
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    const n = block % edges[axis].length;
    box.unshift(edges[axis][n], edges[axis][n + 1] ?? shape[axis]);
    block = Math.floor(block / edges[axis].length);
  }
  return box;
}

const volume = (box: number[]) => box.reduce((product, at, n) => (n % 2 ? product * (at - box[n - 1]) : product), 1);
const errorText = (error: number) => (Number.isFinite(error) ? `${Number(error.toPrecision(3))}` : "NaN or infinite");

export const mount: Mount<Data> = (root, host) => {
  const { headline, ok, findings, maps } = host.data;
  const [status, summary, caption] = [h("output", { class: "status" }), h("p"), h("figcaption", { class: "pl-muted" })];
  const byDevice = h("tbody");
  let [block, device] = [-1, -1];

  function current() {
    const n = maps[host.get<number>("selection")] ? host.get<number>("selection") : 0;
    const [wrong, error, owner] = ["wrong", "error", "device"].map((name) => host.arrays[name + n]);
    return { map: maps[n], wrong, error, owner };
  }

  function draw(context: CanvasRenderingContext2D, width: number, height: number, theme: Theme): void {
    const { map, wrong, owner } = current();
    wrong.forEach((count, n) => {
      // Even one wrong element must stand out.
      const strength = count ? 0.55 + (0.45 * count) / volume(boxOf(map, n)) : 0.22;
      context.globalAlpha = strength * (device >= 0 && owner[n] !== device ? 0.3 : 1);
      context.fillStyle = count ? PALETTE.vermilion : PALETTE.sky;
      context.fillRect(...tileBox(map.sheet, n, width, height));
    });
    context.globalAlpha = 1;
    context.fillStyle = context.strokeStyle = theme.text;
    context.textBaseline = "top";
    if (map.devices.length <= 16) {
      map.devices.forEach((name, n) => {
        const [x, y] = tileBox(map.sheet, owner.indexOf(n), width, height);
        context.fillText(name, x + 4, y + 4);
      });
    }
    context.lineWidth = 2;
    if (block >= 0) context.strokeRect(...tileBox(map.sheet, block, width, height));
  }
  const blocks = new Surface(draw, host.signal);

  function mark(nextBlock: number, nextDevice = -1): void {
    [block, device] = [nextBlock, nextDevice];
    const { map, wrong, error, owner } = current();
    status.classList.toggle("pl-muted", block < 0);
    status.textContent = "Orange blocks differ, the more strongly the more elements do. Point at one.";
    if (block >= 0) {
      const [box, name] = [boxOf(map, block), map.devices[owner[block]]];
      const count = `${grouped(wrong[block])} of ${plural(volume(box), "element")} wrong`;
      const where = `${map.name}${sliceText(box, map.shape)}${name && ` on ${name}`}`;
      status.textContent = `${where}: ${count}, worst error ${errorText(error[block])}`;
    }
    blocks.redraw();
  }

  const tabs = maps.map((map, n) =>
    h("button", { class: "pl-button", onclick: () => host.set("selection", n) }, map.wrong ? "✗ " : "✓ ", map.label),
  );

  function show(): void {
    const { map, wrong, error, owner } = current();
    tabs.forEach((tab, n) => tab.setAttribute("aria-pressed", `${maps[n] === map}`));
    summary.replaceChildren(map.summary, h("br"), h("span", { class: "pl-muted" }, map.tolerance));
    caption.textContent = map.sheet.caption;
    const totals = map.devices.map((name) => ({ name, count: 0, worst: 0 }));
    wrong.forEach((count, n) => {
      const total = totals[owner[n]];
      [total.count, total.worst] = [total.count + count, Math.max(total.worst, error[n])];
    });
    const row = ({ name, count, worst }: (typeof totals)[number], n: number) =>
      h(
        "tr",
        { class: count ? "wrong" : "", onmouseenter: () => mark(-1, n), onmouseleave: () => mark(-1) },
        h("td", {}, name || "all"),
        [grouped(count), errorText(worst)].map((cell) => h("td", { class: "number" }, cell)),
      );
    byDevice.replaceChildren(...totals.map(row));
    mark(-1);
  }

  root.classList.add("pl-framed");
  root.append(h("header", {}, h("b", { class: ok ? "" : "wrong" }, headline), tabs));
  if (maps.length) {
    const { node } = blocks;
    node.onmousemove = (event) => mark(tileAt(current().map.sheet, blocks.point(event), node));
    node.onmouseleave = () => mark(-1);
    stepWithKeys(node, "Blocks", () => current().wrong.length, () => block, mark);
    const head = h("tr", {}, h("th", {}, "device"), ["wrong", "worst error"].map((name) => h("th", { class: "number" }, name)));
    const table = h("table", { "aria-label": "By device" }, h("thead", {}, head), byDevice);
    const side = h("aside", {}, summary, h("div", { class: "rows" }, table));
    root.append(h("div", { class: "pair" }, h("figure", {}, h("div", {}, node), caption), side), status);
    host.on("selection", show);
    show();
  }
  if (findings) root.append(h("pre", { class: "pl-mono" }, findings));
};
