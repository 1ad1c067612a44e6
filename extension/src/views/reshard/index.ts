/** A reshard's load on each link, and the pieces that one device receives. */
import { Surface, h, plural, sizeText, sliceText, strokePath, type Mount, type Theme } from "../kit";
import { DeviceMap, chipOf, deviceCount, deviceText, type Slices } from "../sharding/devices";
import { stepWithKeys } from "../sharding/sheet";
import "../sharding/style.css";
import "./style.css";

interface Data {
  headline: string;
  verdict: string;
  rows: { color: string | null; cells: string[] }[];
  kinds: { name: string; color: string }[];
  shape: number[];
  colors: Record<number, string>;
  /** Pairs of chips that talk over DCN. */
  arrows: number[][];
  slices: Slices;
}

const PIECES_LISTED = 300;
const swatch = (color: string | null) => h("i", { class: "key", style: { background: color ?? "none" } });

export const mount: Mount<Data> = (root, host) => {
  const { headline, verdict, rows, kinds, shape, colors, arrows, slices } = host.data;
  // A large plan is stored in a notebook without its moves.
  const { link_bytes: loads, kind, source, target = [], size_bytes: sizes, box, hops = [], routes } = host.arrays;
  const routeStarts = [0];
  for (const count of hops) routeStarts.push(routeStarts.at(-1)! + count);
  const heaviest = [...loads].reduce((most, load) => Math.max(most, load), 0);
  const status = h("output", { class: "status" });
  const pieces = h("tbody");
  let [hovered, device, incoming] = [-1, -1, [] as number[]];

  function draw(context: CanvasRenderingContext2D, width: number, height: number, theme: Theme): void {
    const map = new DeviceMap(slices, width, height);
    map.drawLinks(context, theme);
    if (!arrows.length) map.drawNetwork(context, theme);
    const used = new Set(incoming.flatMap((move) => [...routes.subarray(routeStarts[move], routeStarts[move + 1])]));
    loads.forEach((load: number, link: number) => {
      if (load && (device < 0 || used.has(link))) map.drawFlow(context, theme, link, load / heaviest);
    });
    const senders = new Set(incoming.map((move) => source[move]));
    map.drawDevices(context, theme, (id) => ({
      fill: colors[id],
      faded: device >= 0 && id !== device && !senders.has(id),
      outlined: id === device,
    }));
    const far = incoming.filter((move) => kinds[kind[move]].name === "dcn");
    for (const [from, to] of device < 0 ? arrows : far.map((move) => [source[move], device].map((id) => chipOf(slices, id)))) {
      strokePath(context, map.curve(from, to), { color: theme.text, dash: [4, 3], arrow: true });
    }
  }
  const chips = new Surface(draw, host.signal);

  function piece(move: number): HTMLElement {
    const { name, color } = kinds[kind[move]];
    const index = sliceText(box.subarray(2 * shape.length * move), shape);
    const way = name === "ici" ? `ici, ${plural(hops[move], "hop")}` : name;
    const cells = [[swatch(color), way], `from ${source[move]}`, index];
    return h("tr", {}, cells.map((cell) => h("td", {}, cell)), h("td", { class: "number" }, sizeText(sizes[move])));
  }

  function update(): void {
    const chosen = host.get<number | null>("device") ?? -1;
    device = hovered >= 0 ? hovered : chosen < deviceCount(slices) ? chosen : -1;
    incoming = [];
    if (device >= 0) target.forEach((id: number, move: number) => id === device && incoming.push(move));
    const size = sizeText(incoming.reduce((sum, move) => sum + sizes[move], 0));
    const gets = incoming.length ? `gets ${size} in ${plural(incoming.length, "piece")}` : "gets nothing";
    status.textContent =
      device < 0
        ? `Point at a chip to see what it receives.${heaviest ? ` The widest link carries ${sizeText(heaviest)}.` : ""}`
        : `${deviceText(slices, device)}${kind ? `, ${gets}` : ". Run the cell again to see its pieces."}`;
    status.classList.toggle("pl-muted", device < 0);
    pieces.replaceChildren(...incoming.slice(0, PIECES_LISTED).map(piece));
    chips.redraw();
  }

  function hover(next: number): void {
    if (next === hovered) return;
    hovered = next;
    update();
  }
  const choose = (id: number) => host.set("device", id < 0 ? null : id);
  const { node } = chips;
  node.onmousemove = (event) => hover(new DeviceMap(slices, node.clientWidth, node.clientHeight).deviceAt(chips.point(event)));
  node.onmouseleave = () => hover(-1);
  node.onclick = () => choose(hovered);
  stepWithKeys(node, "Chips", () => deviceCount(slices), () => device, choose);

  const totals = rows.map(({ color, cells: [text, ...amounts] }) =>
    h("tr", {}, h("td", {}, swatch(color), text), amounts.map((amount) => h("td", { class: "number" }, amount))),
  );
  root.classList.add("pl-framed");
  root.append(
    h("header", {}, h("b", {}, headline), h("span", {}, verdict)),
    h(
      "div",
      { class: "pair", style: { height: `${slices.chips.length > 16 ? 460 : 320}px` } },
      h(
        "aside",
        {},
        h("table", { "aria-label": "Totals" }, h("tbody", {}, totals)),
        status,
        h("div", { class: "rows" }, h("table", { "aria-label": "Pieces" }, pieces)),
      ),
      h("figure", {}, h("div", {}, node)),
    ),
  );
  host.on("device", update);
  update();
};
