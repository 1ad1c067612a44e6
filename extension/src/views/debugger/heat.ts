/** Small pictures of values, and the cards that show what one event moved. */
import { h, heatColor, heatRgb } from "../kit";
import { link } from "./controls";
import type { Item } from "./data";
import { boxShape, planeOf, sampleGrid } from "./grid";
import type { Model } from "./model";
import { WAITING, finiteRange, numberText, type Samples, type Pick } from "./values";
import { describe, partText } from "./wording";

export const NOT_FINITE = [230, 60, 130];
export const HEAT_GRADIENT = `linear-gradient(90deg, ${[0, 0.25, 0.5, 0.75, 1].map(heatColor).join(", ")})`;
const CARD_SAMPLE: [number, number] = [32, 128];
const FIRST_VALUES = 4;

export function valueRgb(value: number, range: [number, number] | null): number[] {
  if (!range || !Number.isFinite(value)) return NOT_FINITE;
  return heatRgb(range[0] === range[1] ? 0.5 : (value - range[0]) / (range[1] - range[0]));
}

/** One pixel for each cell. A cell with no colour is clear. */
export function pixels(rows: number, columns: number, rgb: (cell: number) => number[] | null): HTMLCanvasElement {
  const canvas = h("canvas", { width: Math.max(1, columns), height: Math.max(1, rows) });
  const image = new ImageData(canvas.width, canvas.height);
  for (let cell = 0; cell < rows * columns; cell++) {
    const color = rgb(cell);
    if (!color) continue;
    image.data.set(color, 4 * cell);
    image.data[4 * cell + 3] = 255;
  }
  canvas.getContext("2d")!.putImageData(image, 0, 0);
  return canvas;
}

export function heatPicture(values: ArrayLike<number>, [rows, columns]: number[], range = finiteRange(values)) {
  return pixels(rows, columns, (cell) => valueRgb(values[cell], range));
}

/** The buffer and region that a load, a store or a DMA's target is. */
export function placeOf({ tables: { dmas, accesses } }: Model, { table, row }: Item): [number, number] | null {
  if (table === "dmas") return [dmas.target_buffer[row], dmas.target_region[row]];
  return table === "accesses" ? [accesses.buffer[row], accesses.region[row]] : null;
}

/** A load, store or DMA, whose values can be filled in later. */
export class ValueCard {
  readonly node: HTMLElement;
  readonly pick: Pick;
  private readonly picture = h("span", { class: "picture" });
  private readonly numbers = h("span", { class: "numbers pl-muted", title: WAITING }, WAITING);
  private readonly sampled: boolean;

  constructor(model: Model, item: Item, title?: Node[]) {
    const { data, tables } = model;
    const [buffer, region] = placeOf(model, item)!;
    const shape = boxShape(data.regions[region]);
    const { rows, columns } = sampleGrid(shape, CARD_SAMPLE);
    this.pick = { lane: tables[item.table].lane[item.row], event: tables[item.table].event[item.row], rows, columns };
    this.sampled = planeOf(shape).some((size, axis) => size > CARD_SAMPLE[axis]);
    const name = item.table === "dmas" ? `DMA to ${partText(data, buffer, region)}` : describe(model, item).title;
    const heading = h("span", { class: "heading" }, title ?? link(name, () => model.jumpTo(item)));
    this.node = h("div", { class: "card" }, this.picture, heading, this.numbers);
  }

  show({ samples, lack }: Samples, position: number): void {
    const sample = samples[position];
    this.picture.replaceChildren();
    this.numbers.classList.toggle("pl-mono", Boolean(sample));
    if (!sample) {
      this.numbers.title = this.numbers.textContent = lack;
      return;
    }
    const [values, range] = [Array.from(sample), finiteRange(sample)];
    const first = values.slice(0, FIRST_VALUES).map(numberText).join(", ");
    const odd = values.filter((value) => !Number.isFinite(value)).length;
    const spread = [range && `min ${numberText(range[0])}, max ${numberText(range[1])}`, odd && `${odd} not finite`]
      .filter(Boolean)
      .join(", ");
    const text =
      values.length <= FIRST_VALUES ? first : this.sampled ? `a sample: ${spread}` : `${spread}: ${first}, …`;
    this.picture.append(heatPicture(values, [this.pick.rows.length, this.pick.columns.length], range));
    this.numbers.title = this.numbers.textContent = text;
  }
}
