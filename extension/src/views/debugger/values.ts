/** What events loaded, stored or copied: from the output where it was saved, or else by a replay. */
import { planeOf } from "./grid";
import type { Model } from "./model";

/** Some rows and columns of the box that an event touched. */
export interface Pick {
  lane: number;
  event: number;
  rows: number[];
  columns: number[];
}

export type Sample = ArrayLike<number> | undefined;

export interface Samples {
  samples: Sample[];
  /** Why some are missing. */
  lack: string;
}

export const WAITING = "Replaying… If the kernel is busy with a cell, this waits for it.";

/** Why the run cannot be replayed here, or nothing if it can. */
export function lackOfReplay({ host, data }: Model): string {
  if (data.target !== "simulator") return "No values were simulated: use lab.simulate for them.";
  return host.live && data.replays
    ? ""
    : "A saved run keeps only the values at its findings. Run it again for the rest, its variables and its witnesses.";
}

export class Values {
  /** A replay takes as long as the run, so none starts until someone has used the debugger. */
  private wanted = false;
  private readonly listeners: (() => void)[] = [];

  constructor(private readonly model: Model) {
    model.host.onLive(() => this.changed());
  }

  /** Calls `listener` when values that were missing may have become available. */
  onChange(listener: () => void): void {
    this.listeners.push(listener);
  }

  want(): void {
    if (this.wanted) return;
    this.wanted = true;
    this.changed();
  }

  /** What the output holds, and no more. */
  stored(picks: Pick[]): Sample[] {
    const { arrays, shapes } = this.model.host;
    return picks.map(({ lane, event, rows, columns }) => {
      const name = `values.${lane}.${event}`;
      if (!arrays[name]) return undefined;
      const [, width] = planeOf(shapes[name]);
      return rows.flatMap((row) => columns.map((column) => arrays[name][row * width + column]));
    });
  }

  async sample(picks: Pick[]): Promise<Samples> {
    const { host } = this.model;
    const samples = this.stored(picks);
    const missing = [...picks.keys()].filter((n) => !samples[n]);
    if (!missing.length) return { samples, lack: "" };
    const lack = lackOfReplay(this.model);
    if (lack) return { samples, lack };
    if (!this.wanted) return { samples, lack: "Click to replay the values." };
    try {
      const { arrays } = await host.ask({ picks: missing.map((n) => picks[n]) });
      missing.forEach((n, position) => (samples[n] = arrays[position]));
      return {
        samples,
        lack: samples.every(Boolean) ? "" : "Some values are too large to replay at once, or are not real numbers.",
      };
    } catch (error) {
      return { samples, lack: (error as Error).message };
    }
  }

  private changed(): void {
    this.listeners.forEach((listener) => listener());
  }
}

/** Runs one job at a time, and of those that come meanwhile only the last. */
export class Latest {
  private next: (() => Promise<void>) | null = null;
  private running = false;

  async run(job: () => Promise<void>): Promise<void> {
    this.next = job;
    if (this.running) return;
    this.running = true;
    try {
      while (this.next) {
        const current = this.next;
        this.next = null;
        await current();
      }
    } finally {
      this.running = false;
    }
  }
}

/** The fewest digits that tell a number from every other float32, or from every double if it is none. */
export function numberText(value: number): string {
  const isShortened = Math.fround(value) === value && !(Number.isInteger(value) && Math.abs(value) < 2 ** 53);
  for (let digits = 1; isShortened && digits <= 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return String(short);
  }
  return String(value);
}

/** The least and greatest finite values, or null if there are none. */
export function finiteRange(values: ArrayLike<number>): [number, number] | null {
  let [low, high] = [Infinity, -Infinity];
  for (let n = 0; n < values.length; n++) {
    if (Number.isFinite(values[n])) [low, high] = [Math.min(low, values[n]), Math.max(high, values[n])];
  }
  return low <= high ? [low, high] : null;
}
