/** Devices on a `ChipMap`. A chip with two devices is drawn in halves. */
import { ChipMap, strokePath, type Chips, type Point, type Theme } from "../kit";
import { inkOn, type Box } from "./sheet";

export interface Slices extends Chips {
  chips: { coords: number[]; slice: number; host: number }[];
  devicesPerChip: number;
}

export interface DeviceStyle {
  fill?: string;
  faded?: boolean;
  outlined?: boolean;
}

export const deviceCount = (slices: Slices) => slices.chips.length * slices.devicesPerChip;
export const chipOf = (slices: Slices, device: number) => Math.floor(device / slices.devicesPerChip);

export function deviceText(slices: Slices, device: number): string {
  const { coords, slice, host } = slices.chips[chipOf(slices, device)];
  const where = slices.chips.at(-1)!.slice ? `, slice ${slice}` : "";
  return `Device ${device}, at (${coords.slice(0, slices.shape.length).join(", ")}) on host ${host}${where}`;
}

export class DeviceMap extends ChipMap {
  constructor(
    private readonly slices: Slices,
    width: number,
    height: number,
  ) {
    super(slices, width, height);
  }

  private box(device: number): Box {
    const { x, y } = this.centers[chipOf(this.slices, device)];
    const width = this.size / this.slices.devicesPerChip;
    return [x - this.size / 2 + (device % this.slices.devicesPerChip) * width, y - this.size / 2, width, this.size];
  }

  /** The device under a point, or -1. */
  deviceAt(point: Point): number {
    const [chip, count] = [this.chipAt(point), this.slices.devicesPerChip];
    return chip < 0 ? -1 : chip * count + (point.x > this.centers[chip].x ? count - 1 : 0);
  }

  /** The data-centre network, as a dashed line between slices that stand next to each other. */
  drawNetwork(context: CanvasRenderingContext2D, theme: Theme): void {
    const count = 1 + this.slices.chips.at(-1)!.slice;
    const each = this.centers.length / count;
    const edge = this.size / 2 + 2;
    for (let slice = 1; slice < count; slice++) {
      const [first, last, next] = [(slice - 1) * each, slice * each - 1, slice * each].map((n) => this.centers[n]);
      const [x, y] = [(first.x + last.x) / 2, (first.y + last.y) / 2];
      const line =
        next.x > last.x
          ? [{ x: last.x + edge, y }, { x: next.x - edge, y }]
          : [{ x, y: last.y + edge }, { x, y: next.y - edge }];
      strokePath(context, [line], { color: theme.muted, dash: [4, 3] });
      context.textAlign = next.x > last.x ? "center" : "left";
      context.textBaseline = "bottom";
      const middle = { x: (line[0].x + line[1].x) / 2, y: (line[0].y + line[1].y) / 2 };
      if (this.pitch > 24) context.fillText("DCN", middle.x + (next.x > last.x ? 0 : 4), middle.y - 2);
    }
  }

  /** Traffic on one link. `share` is its load, as a part of the heaviest. */
  drawFlow(context: CanvasRenderingContext2D, theme: Theme, link: number, share: number): void {
    const [from, to] = this.slices.links[link];
    const stroke = { color: theme.accent, width: Math.min(5, this.size / 4) * (0.2 + 0.8 * share) };
    const path = this.path(from, to);
    if (this.size <= 20 || path.length !== 1 || path[0].length !== 2) return strokePath(context, path, stroke);
    // The line stops short, so that its blunt end does not show beside the arrow's point.
    const [a, b] = path[0];
    strokePath(context, [[a, { x: a.x + 0.8 * (b.x - a.x), y: a.y + 0.8 * (b.y - a.y) }]], stroke);
    strokePath(context, path, { ...stroke, width: Math.min(stroke.width, 2.5), arrow: true });
  }

  drawDevices(context: CanvasRenderingContext2D, theme: Theme, style: (device: number) => DeviceStyle): void {
    context.save();
    context.font = `${this.size < 28 ? 9 : 12}px ${theme.font}`;
    context.textAlign = "center";
    context.textBaseline = "middle";
    for (let device = 0; device < deviceCount(this.slices); device++) {
      const { fill, faded, outlined } = style(device);
      const [x, y, width, height] = this.box(device);
      context.beginPath();
      context.roundRect(x, y, width, height, width / 7);
      context.fillStyle = theme.panel;
      context.fill();
      context.globalAlpha = faded ? 0.25 : 1;
      context.fillStyle = fill ?? theme.panel;
      context.fill();
      context.globalAlpha = 1;
      context.strokeStyle = outlined ? theme.text : theme.border;
      context.lineWidth = outlined ? 2 : 0.5;
      context.stroke();
      context.fillStyle = fill && !faded ? inkOn(fill) : theme.muted;
      if (height >= 11 && context.measureText(`${deviceCount(this.slices) - 1}`).width <= width) {
        context.fillText(`${device}`, x + width / 2, y + height / 2 + 0.5);
      }
    }
    context.restore();
  }
}
