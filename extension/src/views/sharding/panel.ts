/** An array's tiles beside the chips that hold them. Pointing at either marks both. */
import { Surface, h, listText, type Theme } from "../kit";
import { DeviceMap, deviceCount, deviceText, type Slices } from "./devices";
import { inkOn, stepWithKeys, tileAt, tileBox, type Sheet } from "./sheet";
import "./style.css";

export interface Placed {
  headline: string;
  facts: [string, string][];
  sheet: Sheet;
  tiles: string[];
  holders: number[][];
  colors: string[];
  /** Device ids in the order of the mesh, whose axes follow. */
  order: number[];
  axes: [string, number][];
}

export class PlacementPanel {
  readonly node: HTMLElement;
  private readonly status = h("output", { class: "status" });
  private readonly caption = h("figcaption", { class: "pl-muted" });
  private readonly facts = h("dl");
  private readonly tiles: Surface;
  private readonly chips: Surface;
  private placed?: Placed;
  private tileOf = new Map<number, number>();
  private tile = -1;
  private device = -1;

  constructor(
    private readonly slices: Slices,
    signal: AbortSignal,
  ) {
    const tiles = (this.tiles = new Surface((...args) => this.drawTiles(...args), signal));
    const chips = (this.chips = new Surface((...args) => this.drawChips(...args), signal));
    const map = () => new DeviceMap(slices, chips.node.clientWidth, chips.node.clientHeight);
    const onTile = (tile: number) => this.mark(tile, -1);
    const onDevice = (device: number) => this.mark(this.tileOf.get(device) ?? -1, device);
    tiles.node.onmousemove = (event) => onTile(tileAt(this.placed!.sheet, tiles.point(event), tiles.node));
    chips.node.onmousemove = (event) => onDevice(map().deviceAt(chips.point(event)));
    tiles.node.onmouseleave = chips.node.onmouseleave = () => onTile(-1);
    stepWithKeys(tiles.node, "Tiles", () => this.placed!.tiles.length, () => this.tile, onTile);
    stepWithKeys(chips.node, "Chips", () => deviceCount(slices), () => this.device, onDevice);
    const height = `${slices.chips.length > 16 ? 380 : 240}px`;
    this.node = h(
      "div",
      { class: "placed" },
      h(
        "div",
        { class: "pair", style: { height } },
        h("figure", {}, h("div", {}, tiles.node), this.caption),
        h("figure", {}, h("div", {}, chips.node)),
      ),
      this.status,
      this.facts,
    );
  }

  show(placed: Placed): void {
    this.placed = placed;
    this.tileOf = new Map(placed.holders.flatMap((ids, tile) => ids.map((id) => [id, tile] as const)));
    this.caption.textContent = placed.sheet.caption;
    this.facts.replaceChildren(...placed.facts.flatMap(([name, text]) => [h("dt", {}, name), h("dd", {}, text)]));
    this.mark(-1, -1);
  }

  private mark(tile: number, device: number): void {
    [this.tile, this.device] = [tile, device];
    this.status.textContent = this.describe(this.placed!);
    this.status.classList.toggle("pl-muted", tile < 0 && device < 0);
    this.tiles.redraw();
    this.chips.redraw();
  }

  private describe({ tiles, holders, order, axes }: Placed): string {
    const { tile, device } = this;
    if (device < 0) {
      if (tile < 0) return "Point at a tile or a chip.";
      return `${tiles[tile]} is on device${holders[tile].length > 1 ? "s" : ""} ${listText(holders[tile], 16)}`;
    }
    if (tile < 0) return `${deviceText(this.slices, device)}, holds nothing`;
    let [rest, inMesh] = [order.indexOf(device), ""];
    for (const [name, size] of [...axes].reverse()) {
      inMesh = `, ${name}=${rest % size}${inMesh}`;
      rest = Math.floor(rest / size);
    }
    return `${deviceText(this.slices, device)}${inMesh}, holds ${tiles[tile]}`;
  }

  private drawTiles(context: CanvasRenderingContext2D, width: number, height: number, theme: Theme): void {
    if (!this.placed) return;
    const { sheet, tiles, holders, colors } = this.placed;
    context.textAlign = "center";
    context.textBaseline = "middle";
    tiles.forEach((index, tile) => {
      const [x, y, w, h] = tileBox(sheet, tile, width, height);
      const faded = this.tile >= 0 && tile !== this.tile;
      context.globalAlpha = faded ? 0.25 : 1;
      context.fillStyle = colors[tile];
      context.fillRect(x, y, w, h);
      context.globalAlpha = 1;
      if (h < 12) return;
      const ids = listText(holders[tile], 4);
      const fits = (lines: string[]) => 14 * lines.length <= h + 2 && lines.every((l) => context.measureText(l).width < w);
      const lines = [[index, `on ${ids}`], [`${index} on ${ids}`], [ids]].find(fits) ?? [];
      context.fillStyle = faded ? theme.muted : inkOn(colors[tile]);
      lines.forEach((line, n) => context.fillText(line, x + w / 2, y + h / 2 + 14 * (n - (lines.length - 1) / 2)));
    });
  }

  private drawChips(context: CanvasRenderingContext2D, width: number, height: number, theme: Theme): void {
    const map = new DeviceMap(this.slices, width, height);
    map.drawLinks(context, theme);
    map.drawNetwork(context, theme);
    map.drawDevices(context, theme, (device) => {
      const tile = this.tileOf.get(device);
      const fill = tile === undefined ? undefined : this.placed!.colors[tile];
      return { fill, faded: this.tile >= 0 && tile !== this.tile, outlined: tile === this.tile };
    });
  }
}
