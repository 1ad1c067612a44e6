/** What `pallas_lab/views/compiler.py` sends. */

/** A source line, as `"<file number>:<line>"`. */
export type Line = string;

export interface Listing {
  rows: string[];
  lines: (Line | null)[];
  left_out: number;
  /** Since the previous pass: `removed` gave way to rows `start` to `end`. */
  changes?: { removed: string[]; start: number; end: number }[];
  no_changes?: string;
}

export interface Stage {
  name: string;
  kind: "jaxpr" | "mosaic" | "hlo" | "bundles";
  listing?: Listing;
}

export interface Count {
  units: number[];
  spills: number;
  fills: number;
}

export interface Buffer {
  name: string;
  role: string;
  dtype: string;
  shape: number[];
  padded_shape: number[];
  copies: number;
  size_bytes: number;
  location: Line | null;
}

export interface Kernel {
  name: string;
  bundles: number;
  vmem_bytes: number | null;
  vmem_limit_bytes: number;
  buffers: Buffer[];
  /** By line, and under `own` for the compiler's own code. */
  counts: Record<string, Count | undefined>;
  source: { file: number; label: string; lines: [number, string][] }[];
  stages: Stage[];
  utilization: Record<string, number> | null;
  missing: Record<string, string | undefined>;
}

export interface Finding {
  kind: string;
  /** Absent in outputs that version 0.1 stored, as `headline` is. */
  severity?: "error" | "warning";
  message: string;
  hint: string;
  places: { line: Line | null; label: string; note: string }[];
}

export interface LogEntry {
  stage: string;
  seconds: number;
  message: string;
  cached: boolean;
}

export interface Report {
  name: string;
  topology: string;
  verdict: string;
  headline?: string;
  units: string[];
  findings: Finding[];
  log: LogEntry[];
  kernels: Kernel[];
}

export const sum = (values: number[]): number => values.reduce((a, b) => a + b, 0);
export const lineNumber = (line: Line): string => line.slice(line.indexOf(":") + 1);
