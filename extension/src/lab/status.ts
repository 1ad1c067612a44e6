/** The status bar's target, and a notification when a kernel's link to its host is in trouble. */
import { Notification } from "@jupyterlab/apputils";
import type { INotebookTracker } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";
import { h } from "../views/kit/dom";
import { hostOf, type Targets } from "./targets";

const WORDS = { reconnecting: "link down", lost: "variables lost", failed: "not running" };

export class Status extends Widget {
  /** The last trouble of each kernel that has had its notification. */
  private readonly told = new Map<string, string | undefined>();

  constructor(
    private readonly targets: Targets,
    private readonly notebooks: INotebookTracker,
    onclick: () => void,
  ) {
    super({ node: h("button", { class: "pl-tpu-status", onclick }) });
    targets.changed.connect(() => this.notify());
  }

  draw(): void {
    const kernel = this.notebooks.currentWidget?.sessionContext.session?.kernel;
    const trouble = kernel ? this.targets.overview?.troubles[kernel.id] : undefined;
    const where = kernel ? this.place(kernel.name, kernel.id) : "none";
    this.node.textContent = `Target: ${where}${trouble ? ` · ${WORDS[trouble.state]}` : ""}`;
    this.node.title = trouble?.message ?? "Show TPUs";
    this.toggleClass("pl-tpu-error", trouble !== undefined);
  }

  private place(name: string, id: string): string {
    // By the kernel's name, which stays true when its host has left the hosts file.
    const host = hostOf(name);
    if (host) return `TPU on ${host}`;
    const { targets = [], chips = [] } = this.targets.overview ?? {};
    const held = chips.filter((chip) => chip.holder?.kernel_id === id).map((chip) => `#${chip.index}`);
    const title = targets.find((target) => target.kernel === name)?.title ?? "this machine";
    return held.length ? `${title} (${held.join(", ")})` : title;
  }

  private notify(): void {
    this.notebooks.forEach(({ sessionContext, title }) => {
      const id = sessionContext.session?.kernel?.id;
      if (!id) return;
      const trouble = this.targets.overview?.troubles[id];
      if (trouble && trouble.state !== "reconnecting" && trouble.message !== this.told.get(id)) {
        Notification.error(`${title.label}: ${trouble.message}`, { autoClose: 15000 });
      }
      this.told.set(id, trouble?.message);
    });
  }
}
