/** The tiles of an array laid flat by `pallas_lab/views/tile_sheet.py`. */
import { rgbOf, type Point } from "../kit";

export interface Sheet {
  x: number[];
  y: number[];
  width: number;
  height: number;
  caption: string;
}

export type Box = [x: number, y: number, width: number, height: number];

/** A tile on a canvas of this size, with a seam around it where there is room. */
export function tileBox(sheet: Sheet, tile: number, width: number, height: number): Box {
  const [w, h] = [sheet.width * width, sheet.height * height];
  return [sheet.x[tile] * width, sheet.y[tile] * height, w - (w > 5 ? 1 : -0.3), h - (h > 5 ? 1 : -0.3)];
}

/** The tile under a point of the canvas, or -1. */
export function tileAt(sheet: Sheet, point: Point, canvas: HTMLElement): number {
  const [x, y] = [point.x / canvas.clientWidth, point.y / canvas.clientHeight];
  return sheet.x.findIndex(
    (left, n) => x >= left && x <= left + sheet.width && y >= sheet.y[n] && y <= sheet.y[n] + sheet.height,
  );
}

/** Black or white, whichever reads on a `#rrggbb` colour. */
export function inkOn(color: string): string {
  const [r, g, b] = rgbOf(color);
  return 0.3 * r + 0.59 * g + 0.11 * b > 127 ? "#000000" : "#ffffff";
}

/** Lets the arrow keys step through `count()` things, and Escape choose none, which is -1. */
export function stepWithKeys(
  node: HTMLElement,
  label: string,
  count: () => number,
  current: () => number,
  choose: (n: number) => void,
): void {
  node.tabIndex = 0;
  node.setAttribute("aria-label", label);
  node.addEventListener("keydown", (event) => {
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, Escape: 0 }[event.key];
    if (step === undefined) return;
    event.preventDefault();
    event.stopPropagation();
    choose(step ? Math.min(count() - 1, Math.max(0, current() + step)) : -1);
  });
}
