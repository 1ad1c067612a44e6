/** Draws a snapshot as a heat map, with its legend. */
import { h, rgbOf, type Point, type Theme } from "../kit";
import { ALL_LOOKS, cssOf, fillOf, key, type Look } from "./colors";
import { cover } from "./grid";
import { HEAT_GRADIENT, NOT_FINITE, pixels, valueRgb } from "./heat";
import type { Touch } from "./history";
import type { Model } from "./model";
import type { Snapshot } from "./snapshot";
import { dmaLook } from "./tracks";
import { numberText } from "./values";

const HATCH = 6;
const LARGEST_CELL = 28;

export class MemoryMap {
  /** Colour cells by what wrote them, even where their values are known. */
  byWriter = false;
  private box = { left: 0, top: 0, cellWidth: 1, cellHeight: 1 };

  constructor(private readonly model: Model) {}

  cellAt({ grid }: Snapshot, { x, y }: Point): number | null {
    const { left, top, cellWidth, cellHeight } = this.box;
    const [row, column] = [Math.floor((y - top) / cellHeight), Math.floor((x - left) / cellWidth)];
    return row in grid.rows && column in grid.columns ? row * grid.columns.length + column : null;
  }

  private showsValues(snapshot: Snapshot): boolean {
    return !this.byWriter && snapshot.known.includes(1);
  }

  private lookOf(snapshot: Snapshot, cell: number): Look | null {
    const [state, change] = [snapshot.stateOf(cell), snapshot.changeOf(cell)];
    if (state !== "written") return state === "given" ? "kernel" : state === "unrecorded" ? "step" : null;
    return change!.item.table === "dmas" ? dmaLook(this.model.data, this.model.tables, change!.item.row) : "compute";
  }

  legend(snapshot: Snapshot, arriving: boolean): (HTMLElement | false)[] {
    const { known, values, range } = snapshot;
    const looks = new Set<Look | null>();
    for (let cell = 0; cell < known.length; cell++) looks.add(this.lookOf(snapshot, cell));
    const names: Partial<Record<Look, string>> = { compute: "stored", kernel: "as passed in", step: "not recorded" };
    const marks = [looks.has(null) && key("unwritten", "", "hatched"), arriving && key("DMA arriving", "", "outlined")];
    if (!this.showsValues(snapshot)) {
      return [
        ...ALL_LOOKS.filter((look) => looks.has(look)).map((look) => key(names[look] ?? look, cssOf(look))),
        ...marks,
      ];
    }
    return [
      range !== null &&
        h(
          "span",
          { class: "key" },
          numberText(range[0]),
          h("i", { class: "scale", style: { background: HEAT_GRADIENT } }),
          numberText(range[1]),
        ),
      values.some((value, cell) => known[cell] && !Number.isFinite(value)) &&
        key("NaN or infinite", `rgb(${NOT_FINITE})`),
      known.some((has, cell) => !has && this.lookOf(snapshot, cell)) && key("value unknown", cssOf("kernel")),
      ...marks,
    ];
  }

  draw(
    context: CanvasRenderingContext2D,
    width: number,
    height: number,
    theme: Theme,
    snapshot: Snapshot,
    arriving: Touch[],
    picked: number | null,
  ): void {
    const { grid, known, values, range } = snapshot;
    const [rows, columns] = [grid.rows.length, grid.columns.length];
    if (!rows || !columns) return;
    context.font = `10px ${theme.font}`;
    const rowText = (row: number) => grid.leading[row].join(",");
    const left = Math.ceil(context.measureText(rowText(rows - 1)).width) + 10;
    const [top, cellWidth, cellHeight] = [
      15,
      Math.min(LARGEST_CELL, (width - left - 8) / columns),
      Math.min(LARGEST_CELL, (height - 19) / rows),
    ];
    this.box = { left, top, cellWidth, cellHeight };
    const area = [left, top, columns * cellWidth, rows * cellHeight] as const;

    context.save();
    context.beginPath();
    context.rect(...area);
    context.clip();
    context.beginPath();
    for (let x = -height; x < width; x += HATCH) {
      context.moveTo(x, height);
      context.lineTo(x + height, 0);
    }
    context.strokeStyle = theme.border;
    context.stroke();
    const heat = this.showsValues(snapshot);
    const flat = Object.fromEntries(ALL_LOOKS.map((look) => [look, rgbOf(fillOf(look, theme.dark))]));
    const picture = pixels(rows, columns, (cell) => {
      if (heat && known[cell]) return valueRgb(values[cell], range);
      const look = this.lookOf(snapshot, cell);
      return look && flat[heat ? "kernel" : look];
    });
    context.imageSmoothingEnabled = false;
    context.drawImage(picture, ...area);
    context.restore();
    context.strokeStyle = theme.border;
    context.strokeRect(...area);

    context.fillStyle = theme.muted;
    context.textBaseline = "top";
    context.fillText(String(grid.columns[0]), left, 3);
    context.textAlign = "right";
    if (columns > 1) context.fillText(String(grid.columns.at(-1)), left + area[2], 3);
    // Each 2D plane of a higher-rank buffer begins with a gap and a label, where there is room.
    let labelled = -Infinity;
    const planeOf = (row: number) => grid.leading[row].slice(0, -1).join();
    const roomy = new Set(grid.rows.map((_, row) => planeOf(row))).size * 5 < area[3];
    grid.rows.forEach((_, row) => {
      const y = top + row * cellHeight;
      const begins = !row || planeOf(row) !== planeOf(row - 1);
      if (row && begins && roomy) context.clearRect(left, Math.round(y) - 1, area[2], 2);
      if (y - labelled < (grid.shape.length > 2 ? 12 : 32) || (grid.shape.length > 2 && !begins) || y > height - 12)
        return;
      context.fillText(rowText(row), left - 4, (labelled = y) + 1);
    });

    const outline = (row: number, column: number, rowCount: number, columnCount: number, color: string) => {
      const rectangle = [
        left + column * cellWidth,
        top + row * cellHeight,
        columnCount * cellWidth,
        rowCount * cellHeight,
      ] as const;
      for (const [style, lineWidth] of [
        [theme.background, 4],
        [color, 2],
      ] as const) {
        Object.assign(context, { strokeStyle: style, lineWidth });
        context.strokeRect(...rectangle);
      }
    };
    for (const touch of arriving) {
      const covered = cover(grid, this.model.data.regions[touch.region]);
      const runs = covered.columns.length ? covered.rows.filter((row, n) => covered.rows[n - 1] !== row - 1) : [];
      const ends = covered.rows.filter((row, n) => covered.rows[n + 1] !== row + 1);
      runs.forEach((row, n) =>
        outline(row, covered.columns[0], ends[n] - row + 1, covered.columns.length, theme.error),
      );
    }
    if (picked !== null) outline(Math.floor(picked / columns), picked % columns, 1, 1, theme.text);
  }
}
