/** Which lanes the schedule shows, and where their tracks lie. */
import { h } from "../kit";
import type { Model } from "./model";
import type { Lane } from "./schema";
import type { Track } from "./tracks";

export interface Line {
  track: Track;
  top: number;
  height: number;
}

export interface Band {
  lane: number;
  top: number;
  height: number;
  activity: Line;
  lines: Line[];
  /** The SparseCore whose first subcore this is. */
  heads: string;
  /** Its SparseCore is collapsed. */
  packed: boolean;
}

const TERM = /(?:([^\s,=<>!\d-][^\s,=<>!]*)\s*)?([<>!=]=|[<>=])?\s*(\d+)(?:\s*-\s*(\d+))?/g;
const NAMED = /([^\s,=]+)[= ](\d+)/g;
const GROUP_HEADING = 17;
const PACKED_LINE = 2;

/**
 * Whether a lane's name passes a filter such as `x=0-3, 7 y=1`, `x>60` or `core 1`. A bare number
 * belongs to the axis named before it, or else to the first. Of an axis's values any may match, and
 * every one of its comparisons must.
 */
export function passes(name: string, filter: string): boolean {
  const own = new Map([...name.matchAll(NAMED)].map(([, axis, value]) => [axis, Number(value)]));
  const verdicts = new Map<string | number, boolean>();
  let [axis] = own.keys();
  for (const [, named, sign, first, last] of filter.matchAll(TERM)) {
    axis = named ?? axis;
    const [value, low] = [own.get(axis) ?? NaN, Number(first)];
    const compared = { "<": value < low, "<=": value <= low, ">": value > low, ">=": value >= low, "!=": value !== low }[sign];
    if (compared !== undefined) verdicts.set(verdicts.size, compared);
    else verdicts.set(axis, verdicts.get(axis) || (value >= low && value <= Number(last ?? first)));
  }
  return verdicts.size ? [...verdicts.values()].every(Boolean) : name.includes(filter.trim());
}

/** The name of a subcore's SparseCore, and nothing for a TensorCore. */
export function groupOf({ name, kind }: Lane): string {
  return kind?.endsWith("subcore") ? name.replace(/ (scalar subcore|subcore \d+)$/, "") : "";
}

export function laneOptions({ lanes, data }: Model): HTMLElement[] {
  const groups = new Map<string | number, HTMLElement>();
  for (const lane of lanes) {
    const [label, option] = [groupOf(data.lanes[lane]), h("option", { value: lane }, data.lanes[lane].name)];
    if (label && !groups.has(label)) groups.set(label, h("optgroup", { label }));
    if (label) groups.get(label)!.append(option);
    else groups.set(lane, option);
  }
  return [...groups.values()];
}

/** `open` holds lanes and the names of SparseCores. A closed one has a thin line for each subcore. */
export function layOut(model: Model, lanes: number[], open: Set<number | string>): Band[] {
  const groups = lanes.map((lane) => groupOf(model.data.lanes[lane]));
  let [y, groupTop] = [0, 0];
  const line = (track: Track, height: number, gap: number): Line => ({
    track,
    height,
    top: (y += height + gap) - height - gap,
  });
  return lanes.map((lane, n) => {
    const { above, activity, below, copies } = model.tracks(lane);
    const [top, expanded, group] = [y, open.has(lane), groups[n]];
    const heads = group !== groups[n - 1] ? group : "";
    if (heads) groupTop = top;
    if (group && !open.has(group)) {
      y += heads ? 3 : 0;
      const own = line(activity, PACKED_LINE, 0);
      if (group !== groups[n + 1]) y = Math.max(y + 3, groupTop + GROUP_HEADING);
      return { lane, top, height: y - top, activity: own, lines: [own], heads, packed: true };
    }
    y += (expanded ? 3 : 2) + (heads ? GROUP_HEADING : 0);
    const upper = expanded ? above.map((track) => line(track, 12, 1)) : [];
    const own = line(activity, expanded ? 15 : 8, expanded ? 3 : 2);
    const lower = expanded ? below.map((track) => line(track, 12, 2)) : [line(copies, 3, 0)];
    y += 2;
    return { lane, top, height: y - top, activity: own, lines: [...upper, own, ...lower], heads, packed: false };
  });
}
