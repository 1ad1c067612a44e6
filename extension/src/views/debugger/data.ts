/** What `pallas_lab/views/debugger/view.py` sends. `pallas_lab/results/schema.py` describes the trace. */
import type { Column } from "../kit";
import type { Catalog, Tables } from "./schema";

export type { Buffer, Tables } from "./schema";

export interface Moment {
  lane: number;
  event: number;
  time_ns: number;
}

export interface Wait {
  lane: number;
  site: number;
  on: string;
  held: number;
  needed: number;
  waits_for: number[];
}

export interface Finding {
  kind: string;
  severity: "error" | "warning";
  allowed?: boolean;
  message: string;
  hint: string;
  places: { file: number; line: number; label: string; source: string; note: string }[];
  time_ns: number | null;
  moments: Moment[];
  writes: boolean[];
  waits: Wait[];
}

export interface Data extends Omit<Catalog, "files"> {
  name: string;
  target: string;
  finished: boolean;
  measured_seconds: number | null;
  /** Whether the kernel can run it again to get any value. */
  replays: boolean;
  panels: string[];
  /** The time that the tables cover, if they were cut. */
  kept_ns: [number, number] | null;
  verdict: string;
  figures: [string, string][];
  /** Where the times come from. Views stored by earlier versions lack it. */
  basis?: string;
  findings: Finding[];
  span_kinds: string[];
  /** The files and lines that no core ran. Notebooks that were saved by version 0.1 lack what is optional. */
  never_ran?: [number, number][];
  /** For a witness, the outputs that it changes. */
  outcomes?: { name: string; changed: number; size: number }[] | null;
  files: { label: string; lines: [number, [style: string, text: string][]][] }[];
}

export const [SIGNAL, CREDIT, WAIT] = [0, 1, 2];
export const [READ, WRITE, CLEAR] = [0, 1, 2];

/** A row of a table. */
export interface Item {
  table: keyof Tables;
  row: number;
}

export function tablesOf(arrays: Record<string, Column>): Tables {
  const table = (name: string) =>
    Object.fromEntries(
      Object.entries(arrays).flatMap(([key, column]) =>
        key.startsWith(`${name}.`) ? [[key.slice(name.length + 1), column]] : [],
      ),
    );
  return Object.fromEntries(
    ["dmas", "semaphores", "accesses", "spans"].map((name) => [name, table(name)]),
  ) as unknown as Tables;
}

/** Looks up the rows that have a value in `column`, from an index that is made on first use. */
export function rowsBy(column: Column): (value: number) => number[] {
  let groups: number[][] | undefined;
  return (value) => {
    if (!groups) {
      groups = [];
      for (let row = 0; row < column.length; row++) (groups[column[row] + 1] ??= []).push(row);
    }
    return groups[value + 1] ?? [];
  };
}

export function memo<Value>(make: (key: number) => Value): (key: number) => Value {
  const known = new Map<number, Value>();
  return (key) => known.get(key) ?? known.set(key, make(key)).get(key)!;
}

/** How many leading positions below `length` pass a test that holds up to a point and then fails. */
export function countWhile(length: number, passes: (position: number) => boolean): number {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (passes(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

export const clamp = (value: number, low: number, high: number) => Math.min(Math.max(value, low), high);
