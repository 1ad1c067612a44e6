/** Where stepping has stopped, the breakpoints, and the requests that move through the kernel. */
import { button, h } from "../kit";
import { icon } from "./controls";
import type { Model } from "./model";
import { WAITING, lackOfReplay } from "./values";

/** A variable at one point of one core. */
export interface Variable {
  name: string;
  id: number;
  lane: number;
  time: number;
  space: string | null;
  type: string;
  text: string;
  not_finite?: number;
}

export interface Place {
  file: number;
  line: number;
}

export interface Stop {
  lane: number;
  /** How many points the core has passed. */
  time: number;
  time_ns: number;
  step: number[];
  is_end: boolean;
  /** Innermost first. */
  frames: (Place & { function: string; rows: Variable[] })[];
  refs: Variable[];
  /** What the line is about to assign or write. */
  made: Variable[];
}

export interface Breakpoint extends Place {
  condition: string;
}

interface Answer {
  stop: Stop;
  moved: boolean;
  note: string;
}

const MOVES = [
  ["Run back to a breakpoint", "Shift+F8", "runBack", "run", -1],
  ["Back one line, into helpers", "U", "backInto", "into", -1],
  ["Back one line", "P or Shift+F10", "backOver", "over", -1],
  ["Next line", "N or F10", "over", "over", 1],
  ["Into a helper", "I or F11", "into", "into", 1],
  ["Out of a helper", "O or Shift+F11", "out", "out", 1],
  ["Run to a breakpoint", "F8 or F5", "run", "run", 1],
] as const;
const PATIENCE_MS = 400;

export class Stepping {
  /** Null once something else has moved the cursor, so the next step starts from there. */
  stop: Stop | null = null;
  note = "";
  breakpoints: Breakpoint[] = [];
  private readonly listeners: (() => void)[] = [];
  private queue = Promise.resolve();
  private moving = false;

  constructor(private readonly model: Model) {
    model.host.on("cursor", () => this.moving || this.show(null, ""));
    model.host.on("selection", () => this.moving || (this.stop?.lane !== model.lane && this.show(null, "")));
    model.host.onLive(() => this.show(null, ""));
  }

  /** Why there is no stepping here, or nothing if there is. */
  get lack(): string {
    return lackOfReplay(this.model);
  }

  onChange(listener: () => void): void {
    this.listeners.push(listener);
  }

  toggleBreakpoint({ file, line }: Place): void {
    const others = this.breakpoints.filter((one) => one.file !== file || one.line !== line);
    this.breakpoints = others.length < this.breakpoints.length ? others : [...others, { file, line, condition: "" }];
    this.show(this.stop, this.note);
  }

  /** Requests are made in turn, so keys that are pressed quickly each count. */
  go(how: string, more: object = {}, follows = true): Promise<void> {
    return (this.queue = this.queue.then(() => this.ask(how, more, follows)));
  }

  buttons(): HTMLElement {
    const all = MOVES.map(([label, keys, name, how, direction]) =>
      button(`${label} (${keys})`, icon(name), () => void this.go(how, { direction })),
    );
    const enable = () => all.forEach((one) => (one.disabled = Boolean(this.lack)));
    this.onChange(enable);
    enable();
    return h("span", { class: "steps", role: "toolbar", "aria-label": "Stepping" }, all);
  }

  keys(): Record<string, () => void> {
    const pairs = MOVES.flatMap(([, keys, , how, direction]) =>
      keys
        .split(" or ")
        .map((key) => [key.length === 1 ? key.toLowerCase() : key, () => void this.go(how, { direction })]),
    );
    return this.model.data.replays ? Object.fromEntries(pairs) : {};
  }

  private async ask(how: string, more: object, follows: boolean): Promise<void> {
    const { model, stop, breakpoints, lack } = this;
    if (lack) return this.show(null, "");
    const start = stop ? { lane: stop.lane, time: stop.time } : { lane: model.lane, time_ns: model.cursor };
    const timer = setTimeout(() => this.show(this.stop, WAITING), PATIENCE_MS);
    try {
      const { data } = await model.host.ask<Answer>({ go: { how, breakpoints, ...start, ...more } });
      if (follows && data.moved) this.follow(data.stop);
      this.show(data.moved || stop ? data.stop : null, data.note);
    } catch (error) {
      this.show(this.stop, (error as Error).message);
    } finally {
      clearTimeout(timer);
    }
  }

  private follow({ lane, time_ns }: Stop): void {
    this.moving = true;
    this.model.selection = { kind: "core", lane };
    this.model.goTo(time_ns);
    this.moving = false;
  }

  private show(stop: Stop | null, note: string): void {
    [this.stop, this.note] = [stop, note];
    this.listeners.forEach((listener) => listener());
  }
}
