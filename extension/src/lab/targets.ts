/** What the server knows of targets and chips. The types mirror `pallas_lab/launch/`. */
import type { KernelSpec } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { request } from "./server";

export interface Target {
  kernel: string;
  kind: "simulator" | "chips" | "host" | "slice";
  title: string;
  detail: string;
  host: string;
  free: boolean;
  /** The sets of chips that it could take. One that takes none has one empty set. */
  groups: number[][];
}

export interface Holder {
  text: string;
  /** Set only for a kernel of this server. */
  kernel_id: string | null;
}

export interface Trouble {
  state: "reconnecting" | "lost" | "failed";
  message: string;
}

export interface Chip {
  index: number;
  generation: string;
  holder: Holder | null;
  usage: { hbm_used_bytes: number; hbm_total_bytes: number; duty_cycle_percent: number } | null;
}

export interface Check {
  name: string;
  status: "ok" | "warning" | "error";
  detail: string;
  fix: string;
}

export interface Overview {
  targets: Target[];
  chips: Chip[];
  /** By kernel id. */
  troubles: Record<string, Trouble | undefined>;
  problem: string | null;
}

/** The host that a kernel spec's name stands for, if any. */
export function hostOf(kernelName: string | undefined): string | undefined {
  return kernelName?.match(/^pallas-host-(.+)/)?.[1];
}

export async function call<Result>(route: string, method = "GET", body?: object): Promise<Result> {
  return (await request(route, method, body)).json();
}

export class Targets {
  overview: Overview | null = null;
  /** The last preflight of each host, by its name. */
  readonly checks = new Map<string, Check[]>();
  /** What is under way on each target, by its kernel's name. */
  readonly work = new Map<string, string>();
  readonly changed = new Signal<this, void>(this);
  private asked = 0;
  private shown = 0;

  constructor(private readonly specs: KernelSpec.IManager) {}

  async refresh(): Promise<void> {
    const turn = ++this.asked;
    const overview = await call<Overview>("targets").catch((error: Error) => ({
      targets: [],
      chips: [],
      troubles: {},
      ...this.overview,
      problem: `Cannot list the targets: ${error.message}`,
    }));
    const kernels = (each: Overview | null) => each?.targets.map((target) => target.kernel).join();
    if (kernels(overview) !== kernels(this.overview)) await this.specs.refreshSpecs();
    if (turn < this.shown) return;
    this.shown = turn;
    if (JSON.stringify(overview) === JSON.stringify(this.overview)) return;
    this.overview = overview;
    this.changed.emit();
  }

  /** Does one thing at a time on a target, so that a double click does it once. */
  async working<Result>(target: Target, text: string, action: () => Promise<Result>): Promise<Result | void> {
    if (this.work.has(target.kernel)) return;
    this.work.set(target.kernel, text);
    this.changed.emit();
    try {
      return await action();
    } finally {
      this.work.delete(target.kernel);
      this.changed.emit();
    }
  }

  /** Resolves to whether a kernel can start there. Installing ends with the same checks. */
  async check(host: string, route: "preflight" | "install" = "preflight"): Promise<boolean> {
    const checks = await call<Check[]>(`hosts/${host}/${route}`, "POST").catch((error: Error): Check[] => [
      { name: route, status: "error", detail: error.message, fix: "" },
    ]);
    // Installing changes the host's Python, which an edit must not put back.
    if (route === "install") await this.refresh();
    this.checks.set(host, checks);
    this.changed.emit();
    return checks.every((check) => check.status !== "error");
  }

  async remove(host: string): Promise<void> {
    await call(`hosts/${host}`, "DELETE");
    this.checks.delete(host);
    await this.refresh();
  }
}
