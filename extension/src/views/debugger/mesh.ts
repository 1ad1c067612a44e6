/** The chips where they physically are, the load on each link, and the copies in flight. */
import {
  ChipMap,
  Surface,
  h,
  listText,
  plural,
  pointAlong,
  sizeText,
  strokePath,
  type Path,
  type Point,
  type Theme,
} from "../kit";
import { cssOf, fillOf, inkOf, key, type Look } from "./colors";
import { onKeys, type Panel, type Tooltip } from "./controls";
import type { Model } from "./model";
import { Traffic, type Flow } from "./traffic";
import { chipText, describe, deviceText, type Description } from "./wording";

const MOST_DETOURS = 40;
const NEAR_PIXELS = 5;
/** The sides, in pixels, of the smallest chips that show their coordinates in the mesh, and their names. */
const [SMALLEST_LABELLED, SMALLEST_NAMED] = [13, 32];

function distance(point: Point, path: Path): number {
  const along = Array.from({ length: 41 }, (_, n) => pointAlong(path, n / 40));
  return Math.min(...along.map(({ x, y }) => Math.hypot(x - point.x, y - point.y)));
}

export class Mesh implements Panel {
  readonly body: HTMLElement[];
  readonly tools: Panel["tools"];
  private readonly traffic: Traffic;
  private readonly lanesOn: number[][];
  /** Flows between chips of one slice that are not neighbours. */
  private readonly detours: Flow[];
  private readonly crossings: Flow[];
  private map?: ChipMap;
  private dots: (Point & { row: number })[] = [];

  constructor(
    private readonly model: Model,
    tooltip: Tooltip,
  ) {
    const { data, tables, lanes, host } = model;
    const { flows } = (this.traffic = new Traffic(data, tables));
    this.detours = flows.filter((flow) => flow.links.length > 1);
    this.crossings = flows.filter((flow) => !flow.links.length);
    this.lanesOn = data.topology.chips.map(() => []);
    for (const lane of lanes) this.lanesOn[data.lanes[lane].chip].push(lane);

    const surface = new Surface((...frame) => this.draw(...frame), host.signal);
    const map = h("div", { class: "map", tabindex: 0, role: "application", "aria-label": "Mesh" }, surface.node);
    map.addEventListener("pointermove", (event) => tooltip.show(event, this.describeAt(surface.point(event))));
    map.addEventListener("pointerleave", () => tooltip.hide());
    map.addEventListener("click", (event) => this.click(surface.point(event)));
    onKeys(map, {
      ArrowLeft: () => this.walk(-1, 0),
      ArrowRight: () => this.walk(1, 0),
      ArrowUp: () => this.walk(0, -1),
      ArrowDown: () => this.walk(0, 1),
    });
    const flying = h("span", { class: "pl-muted flying" });
    this.tools = flying;
    this.body = [map, h("div", { class: "caption" }, this.caption())];
    model.follow(["cursor", "selection"], () => {
      flying.textContent = `${plural(this.inFlight().length, "copy")} in flight`;
      surface.redraw();
    });
  }

  private caption(): HTMLElement[] {
    const { flows, mostBytes } = this.traffic;
    const { detours, crossings } = this;
    const longest = detours.reduce((most, flow) => Math.max(most, flow.links.length), 0);
    const dcnBytes = crossings.reduce((total, flow) => total + flow.sizeBytes, 0);
    const within = flows.length - crossings.length;
    const entries = [
      !flows.length && h("span", {}, "No DMA leaves its chip."),
      within && key(`load, up to ${sizeText(mostBytes)} a link`, cssOf("remote DMA"), "rule"),
      within && !detours.length && h("span", {}, "Every ICI copy goes to a neighbour."),
      detours.length &&
        key(
          `${detours.length} of ${plural(within, "route")} with more than one hop, up to ${longest}`,
          "var(--pl-error)",
          "rule dashed",
        ),
      this.model.data.topology.slices > 1 &&
        key(`DCN between slices: ${sizeText(dcnBytes)}`, cssOf("collective"), "rule"),
    ];
    return entries.filter((entry): entry is HTMLElement => Boolean(entry));
  }

  private inFlight(): [number, Flow][] {
    const [{ cursor }, { start_ns, end_ns }] = [this.model, this.model.tables.dmas];
    return this.traffic.copies.filter(([row]) => start_ns[row] <= cursor && cursor < end_ns[row]);
  }

  private linkPath(link: number): Path {
    const [from, to] = this.model.data.topology.links[link];
    return this.map!.path(from, to);
  }

  private hops({ from, to, links }: Flow): Path[] {
    return links.length ? links.map((link) => this.linkPath(link)) : [this.map!.curve(from, to)];
  }

  private stateOf(chip: number): Look | undefined {
    const { model } = this;
    const lanes = this.lanesOn[chip];
    const span = lanes.length ? model.spanOf(lanes.includes(model.lane) ? model.lane : lanes[0]) : -1;
    return model.data.span_kinds[model.tables.spans.kind[span]] as Look | undefined;
  }

  private draw(context: CanvasRenderingContext2D, width: number, height: number, theme: Theme): void {
    const { data, tables, cursor, item, lane } = this.model;
    const { dmas } = tables;
    const { linkBytes, mostBytes, copies } = this.traffic;
    const map = (this.map = new ChipMap(data.topology, width, height));
    const [green, thickest] = [fillOf("remote DMA", theme.dark), Math.min(3.5, Math.max(1.5, map.size / 7))];
    context.font = `10px ${theme.font}`;
    map.drawLinks(context, theme);
    linkBytes.forEach((sizeBytes, link) => {
      if (!sizeBytes) return;
      strokePath(context, this.linkPath(link), {
        color: green,
        width: Math.max(0.75, (thickest * sizeBytes) / mostBytes),
        arrow: map.size >= 26,
      });
    });
    context.globalAlpha = this.crossings.length > 16 ? 0.4 : 1;
    for (const flow of this.crossings)
      strokePath(context, this.hops(flow)[0], { color: fillOf("collective", theme.dark), width: 1.5, arrow: true });
    context.globalAlpha = 1;

    const own = data.lanes[lane].chip;
    // Curves between layers would cover the picture, so there the sender's outline has to do.
    const layer = (chip: number) => data.topology.chips[chip].coords[2];
    const detours = this.detours.filter(
      ({ from, to }) => from === own || (this.detours.length <= MOST_DETOURS && layer(from) === layer(to)),
    );
    const farSenders = new Set(this.detours.map((flow) => flow.from));
    for (const { from, to } of detours)
      strokePath(context, map.curve(from, to), { color: theme.error, width: 1.25, dash: [4, 3], arrow: true });
    map.drawChips(context, theme, (chip) => {
      const [state, first] = [this.stateOf(chip), data.lanes[this.lanesOn[chip][0]]];
      const short = first?.device_name.match(/(?<==)\d+/g)?.join(",");
      return {
        fill: state ? fillOf(state, theme.dark) : first ? theme.hover : theme.background,
        labelColor: state && inkOf(state, theme.dark),
        labels:
          first && map.size >= SMALLEST_LABELLED
            ? [first.device_name, short ?? ""].slice(Number(map.size < SMALLEST_NAMED))
            : [],
        outline: chip === own ? theme.text : farSenders.has(chip) ? theme.error : undefined,
      };
    });
    const selected = item?.table === "dmas" && copies.find(([row]) => row === item.row);
    for (const path of selected ? this.hops(selected[1]) : [])
      strokePath(context, path, { color: theme.text, width: 2, arrow: true });

    context.fillStyle = theme.background;
    context.strokeStyle = theme.text;
    context.lineWidth = map.size < 16 ? 1 : 1.5;
    this.dots = this.inFlight().map(([row, flow]) => {
      const hops = this.hops(flow);
      const progress = (hops.length * (cursor - dmas.start_ns[row])) / (dmas.end_ns[row] - dmas.start_ns[row]);
      const { x, y } = pointAlong(hops[Math.min(hops.length - 1, Math.floor(progress))], progress % 1);
      context.beginPath();
      context.arc(x, y, Math.min(4, Math.max(1.5, map.size / 7)), 0, 2 * Math.PI);
      context.fill();
      context.stroke();
      return { x, y, row };
    });
  }

  private dotAt({ x, y }: Point): number | undefined {
    return this.dots.find((dot) => Math.hypot(dot.x - x, dot.y - y) <= NEAR_PIXELS)?.row;
  }

  private describeAt(point: Point): Description | null {
    const { data } = this.model;
    const [row, chip] = [this.dotAt(point), this.map?.chipAt(point) ?? -1];
    if (row !== undefined) return describe(this.model, { table: "dmas", row });
    if (chip >= 0) {
      const names = listText(
        this.lanesOn[chip].map((lane) => data.lanes[lane].name),
        4,
      );
      const facts: Description["facts"] = [
        ["cores", names],
        ["at the cursor", this.stateOf(chip) ?? "finished"],
      ];
      return { title: `chip ${chipText(data, chip)}`, facts: names ? facts : [["cores", "not in the mesh"]] };
    }
    if (!this.map) return null;
    const loaded = [...this.traffic.linkBytes].flatMap((sizeBytes, link) => {
      const [from, to] = data.topology.links[link];
      return sizeBytes ? [{ kind: "ICI link", from, to, sizeBytes }] : [];
    });
    const [nearest] = [...loaded, ...this.crossings.map((flow) => ({ ...flow, kind: "DCN" }))]
      .map((way) => ({ ...way, away: distance(point, this.map!.path(way.from, way.to)) }))
      .sort((a, b) => a.away - b.away);
    if (!nearest || nearest.away > NEAR_PIXELS) return null;
    const title = `${nearest.kind} ${deviceText(data, nearest.from)} → ${deviceText(data, nearest.to)}`;
    return { title, facts: [["carries", `${sizeText(nearest.sizeBytes)} in the whole run`]] };
  }

  private click(point: Point): void {
    const row = this.dotAt(point);
    if (row !== undefined) return this.model.select({ table: "dmas", row });
    const lanes = this.lanesOn[this.map?.chipAt(point) ?? -1] ?? [];
    // A second click on a chip goes to its other core.
    if (lanes.length)
      this.model.selection = { kind: "core", lane: lanes[(lanes.indexOf(this.model.lane) + 1) % lanes.length] };
  }

  /** Follows the nearest chip in use that lies straight that way in the picture. */
  private walk(dx: number, dy: number): void {
    const { centers = [] } = this.map ?? {};
    const from = centers[this.model.data.lanes[this.model.lane].chip];
    const [next] = centers
      .map(({ x, y }, chip) => ({
        chip,
        ahead: (x - from.x) * dx + (y - from.y) * dy,
        aside: (x - from.x) * dy + (y - from.y) * dx,
      }))
      .filter(({ chip, ahead, aside }) => ahead > 1 && Math.abs(aside) < 1 && this.lanesOn[chip].length)
      .sort((a, b) => a.ahead - b.ahead);
    if (next) this.model.selection = { kind: "core", lane: this.lanesOn[next.chip][0] };
  }
}
