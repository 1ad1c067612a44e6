/** The TPU panel: every target, this machine's chips, and who holds them. */
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Poll } from "@lumino/polling";
import { Widget } from "@lumino/widgets";
import { h, type Child } from "../views/kit/dom";
import { sizeText } from "../views/kit/format";
import type { Actions } from "./actions";
import { hostForm } from "./host-form";
import css from "./sidebar.css";
import { call, hostOf, type Check, type Chip, type Target, type Targets } from "./targets";

const MARKS = { ok: "✓", warning: "!", error: "✗" };

function isRemote(notebook: NotebookPanel): boolean {
  return hostOf(notebook.sessionContext.session?.kernel?.name) !== undefined;
}

export class Sidebar extends Widget {
  private readonly list = h("div");
  private readonly form = h("section", { hidden: true });
  private readonly poll: Poll;

  constructor(
    private readonly targets: Targets,
    private readonly actions: Actions,
    private readonly notebooks: INotebookTracker,
  ) {
    super();
    this.id = "pallas-lab-tpus";
    this.addClass("pl-tpu");
    this.node.append(h("style", {}, css), this.list, this.form);
    this.poll = new Poll({
      factory: () => targets.refresh(),
      frequency: { interval: 3000 },
      // The status bar shows the state of a remote kernel's link, whether the panel is open or not.
      standby: () => document.hidden || !(this.isVisible || notebooks.find(isRemote)),
    });
  }

  /** Shows the form for a new host, or for the one named. */
  async editHost(host?: string): Promise<void> {
    const saved = host ? { ...(await call<Record<string, string>>(`hosts/${host}`)), name: host } : null;
    const form = hostForm(saved, async (name) => {
      this.form.hidden = true;
      this.list.hidden = false;
      await this.targets.refresh();
      const target = this.targets.overview?.targets.find((each) => each.host === name);
      if (target) await this.actions.check(target);
    });
    this.form.replaceChildren(h("h2", {}, host ? `Edit ${host}` : "Add a host"), form);
    this.form.hidden = false;
    this.list.hidden = true;
    form.querySelector<HTMLElement>("input:not([readonly])")?.focus();
  }

  protected override onAfterShow(): void {
    void this.poll.refresh();
  }

  /** Replaces only the sections that changed, so that focus and a click in progress survive. */
  draw(): void {
    if (!this.targets.overview) return;
    const { targets, chips, problem } = this.targets.overview;
    const cards = (...kinds: string[]) =>
      targets.filter((target) => kinds.includes(target.kind)).map((target) => this.card(target));
    const tutorials = this.button("Tutorials", () => this.actions.tutorials());
    const sections = [
      h("section", { hidden: !problem }, h("p", { class: "pl-tpu-error", role: "alert" }, problem)),
      h("section", {}, h("h2", {}, "Simulator"), cards("simulator"), h("div", { class: "pl-tpu-buttons" }, tutorials)),
      h(
        "section",
        {},
        h("h2", {}, "This machine"),
        chips.length ? cards("chips") : h("p", { class: "pl-tpu-muted" }, "No TPU is attached to this machine."),
      ),
      h("section", { hidden: !chips.length }, chips.map((chip) => this.chip(chip))),
      h(
        "section",
        {},
        h("h2", {}, "Remote hosts"),
        cards("host", "slice"),
        h("div", { class: "pl-tpu-buttons" }, this.button("Add a host", () => this.editHost())),
      ),
    ];
    sections.forEach((section, n) => {
      const old = this.list.children[n];
      if (!old) this.list.append(section);
      else if (!old.isEqualNode(section)) old.replaceWith(section);
    });
  }

  private button(label: string, action: () => Promise<unknown>, extra = {}): HTMLElement {
    const onclick = (event: Event) => {
      const isRepeat = (event as MouseEvent).detail > 1;
      if (!isRepeat) void this.actions.attempt(`${label} failed`, action);
    };
    return h("button", { onclick, ...extra }, label);
  }

  private card(target: Target): HTMLElement {
    const notebook = this.notebooks.currentWidget;
    const current = notebook?.sessionContext.session?.kernel?.name === target.kernel;
    const checks = this.targets.checks.get(target.host);
    const work = this.targets.work.get(target.kernel);
    const disabled = work !== undefined;
    const troubles = this.notebooks
      .filter(({ sessionContext }) => sessionContext.session?.kernel?.name === target.kernel)
      .flatMap(({ sessionContext, title }) => {
        const trouble = this.targets.overview?.troubles[sessionContext.session!.kernel!.id];
        return trouble ? h("p", { class: "pl-tpu-error", role: "alert" }, `${title.label}: ${trouble.message}`) : [];
      });
    return h(
      "article",
      { "data-kernel": target.kernel, "aria-label": target.title, "aria-current": current },
      h("h3", {}, target.title, !target.free && h("span", { class: "pl-tpu-warning" }, "busy")),
      h("p", { class: "pl-tpu-muted" }, target.detail),
      troubles,
      h(
        "div",
        { class: "pl-tpu-buttons" },
        this.button("New notebook", () => this.actions.open(target), { class: "pl-tpu-primary", disabled }),
        notebook &&
          !current &&
          this.button("Move here", () => this.actions.move(target), {
            disabled,
            title: `Run ${notebook.title.label} here, in a new kernel. Its variables are lost.`,
          }),
        target.host && [
          this.button("Check", () => this.actions.check(target), { disabled }),
          checks?.some(({ fix }) => fix.startsWith("pallas-lab targets install")) &&
            this.button("Install", () => this.actions.install(target), { disabled }),
          this.button("Edit", () => this.editHost(target.host), { disabled }),
          this.button("Remove", () => this.actions.remove(target), { disabled }),
        ],
      ),
      work ? h("p", { class: "pl-tpu-muted" }, work) : checks && checkList(checks),
    );
  }

  private chip({ index, generation, holder, usage }: Chip): HTMLElement {
    const kernel = holder?.kernel_id;
    return h(
      "div",
      { class: "pl-tpu-chip", "data-chip": index, "data-held": String(holder !== null) },
      h("b", {}, `Chip ${index}`),
      ` ${generation} · ${holder ? `held by ${holder.text}` : "free"} `,
      kernel && this.button("Shut down", () => this.actions.shutDown(kernel), { "data-kernel-id": kernel }),
      usage && [
        h("meter", { value: usage.hbm_used_bytes, max: usage.hbm_total_bytes, "aria-label": "HBM in use" }),
        h(
          "p",
          { class: "pl-tpu-muted" },
          `HBM ${sizeText(usage.hbm_used_bytes)} of ${sizeText(usage.hbm_total_bytes)}`,
          ` · duty cycle ${Math.round(usage.duty_cycle_percent)}%`,
        ),
      ],
    );
  }
}

function checkList(checks: Check[]): Child {
  return h(
    "ul",
    {},
    checks.map(({ name, status, detail, fix }) =>
      h(
        "li",
        {},
        h("span", { class: `pl-tpu-${status}`, role: "img", "aria-label": status }, MARKS[status]),
        h("div", {}, h("b", {}, name), ` ${detail}`, fix && h("code", {}, fix)),
      ),
    ),
  );
}
