/** Regions that are no box, such as the rows of an indirect copy. */
import { grouped } from "../kit";
import { countWhile, type Data } from "./data";
import type { Scattered } from "./schema";

const MOST_RANGES = 12;

export function runsOf({ scattered = [] }: Data, region: number): Scattered | undefined {
  const found = scattered[countWhile(scattered.length, (n) => scattered[n].region < region)];
  return found?.region === region ? found : undefined;
}

/** `position` counts in the flattened buffer. */
export function holds({ starts, length }: Scattered, position: number): boolean {
  return position < starts[countWhile(starts.length, (n) => starts[n] <= position) - 1] + length;
}

/** The indices along the first axis, as `3, 7:10 and 40 more`. */
export function rowsText({ starts, length }: Scattered, shape: number[]): string {
  const width = shape.slice(1).reduce((a, b) => a * b, 1);
  const ranges: [number, number][] = [];
  for (const start of starts) {
    const [first, stop] = [Math.floor(start / width), Math.ceil((start + length) / width)];
    const last = ranges.at(-1);
    if (last && last[1] >= first) last[1] = stop;
    else ranges.push([first, stop]);
  }
  const shown = ranges.slice(0, MOST_RANGES).map(([first, stop]) => (stop > first + 1 ? `${first}:${stop}` : first));
  const others = ranges.slice(MOST_RANGES).reduce((count, [first, stop]) => count + stop - first, 0);
  return shown.join(", ") + (others ? ` and ${grouped(others)} more` : "");
}
