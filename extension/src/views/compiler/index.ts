/** The compiler explorer: source on the left, a stage on the right, one selected line for both. */
import { button, h, plural, type Host, type Mount } from "../kit";
import { lineNumber, sum, type Kernel, type Line, type Listing, type Report, type Stage } from "./data";
import { ListingPane } from "./listing";
import { facts, findingBox, logPanel, vmemPanel } from "./panels";
import { bundleOfRows, rowsOf } from "./rows";
import { SourcePane, countText, unitLegend } from "./source";
import { UnitsChart } from "./units";
import "./style.css";

const TABS = { jaxpr: "jaxpr", mosaic: "Mosaic", hlo: "HLO", bundles: "Bundles", vmem: "VMEM", log: "Log" };
type Tab = keyof typeof TABS;
const TAB_NAMES = Object.keys(TABS) as Tab[];

class Explorer {
  private readonly source: SourcePane;
  private readonly listing: ListingPane;
  private readonly units: UnitsChart;
  private readonly tabs = TAB_NAMES.map((tab) =>
    h("button", { role: "tab", onclick: () => this.open(tab) }, TABS[tab]),
  );
  private readonly passes = h("select", {
    "aria-label": "Mosaic pass",
    onchange: () => this.host.set("stage", this.passes.value),
  });
  private readonly diff = button("Show what this pass changed", "Diff", () =>
    this.host.set("diff", !this.host.get("diff")),
  );
  private readonly changes = h("span", { class: "pl-muted changes" });
  private readonly passBar = h(
    "div",
    { class: "bar" },
    button("Previous pass", "‹", () => this.stepPass(-1)),
    this.passes,
    button("Next pass", "›", () => this.stepPass(1)),
    this.diff,
    this.changes,
  );
  private readonly position = h("span", { class: "pl-muted" });
  private readonly matchBar = h(
    "span",
    { class: "matches" },
    this.position,
    button("Previous row from this line (Shift+Enter)", "↑", () => this.listing.step(-1)),
    button("Next row from this line (Enter)", "↓", () => this.listing.step(1)),
  );
  private readonly panel = h("div", { class: "panel", tabindex: 0 });
  private readonly status = h("output");
  private readonly noUnits = h("p", { class: "pl-muted note" });
  private readonly legend: HTMLElement;
  readonly facts = h("span", { class: "facts" });
  readonly nodes: HTMLElement[];
  private bundleOf: number[] = [];
  private lastPass = "";
  /** Counts the stages opened, so that a slow answer cannot replace a later one. */
  private opened = 0;
  private wantedBundle: number | null = null;

  constructor(private readonly host: Host<Report>) {
    const pick = (line: Line | null) => host.set("line", line);
    this.listing = new ListingPane({ pick, moved: () => this.showPosition() }, host.signal);
    this.source = new SourcePane(host.data, pick, (way) => this.listing.step(way), host.signal);
    this.units = new UnitsChart((bundle) => this.goToBundle(bundle), host.signal);
    this.legend = h("span", { class: "legend" }, unitLegend(host.data.units));
    const onkeydown = (event: KeyboardEvent) => this.onTabKey(event);
    this.nodes = [
      h(
        "div",
        { class: "split" },
        h("section", {}, h("div", { class: "bar" }, h("b", {}, "Source"), this.legend), this.source.node),
        h(
          "section",
          {},
          h("div", { class: "bar tabs" }, h("div", { role: "tablist", onkeydown }, this.tabs), this.matchBar),
          this.passBar,
          this.listing.node,
          this.panel,
        ),
      ),
      h("div", { class: "bar status" }, this.status),
      this.units.node,
      this.noUnits,
    ];
    host.on("kernel", () => this.showKernel());
    host.on("stage", () => void this.showStage());
    host.on("diff", () => void this.showStage());
    host.on("line", () => this.showLine());
    host.onLive(() => {
      if (this.stage && !this.stage.listing) void this.showStage();
    });
    this.showKernel();
  }

  private get kernelIndex(): number {
    const index = this.host.get<number>("kernel");
    return index in this.host.data.kernels ? index : 0;
  }

  private get kernel(): Kernel {
    return this.host.data.kernels[this.kernelIndex];
  }

  private get stage(): Stage | undefined {
    return this.kernel.stages.find((stage) => stage.name === this.host.get("stage"));
  }

  private get tab(): Tab {
    const name = this.host.get<Tab>("stage");
    return this.stage?.kind ?? (TAB_NAMES.includes(name) ? name : "mosaic");
  }

  private get mosaic(): Stage[] {
    return this.kernel.stages.filter((stage) => stage.kind === "mosaic");
  }

  private open(tab: Tab): void {
    const pass = this.mosaic.find((stage) => stage.name === this.lastPass) ?? this.mosaic[0];
    this.host.set("stage", tab === "mosaic" && pass ? pass.name : tab);
  }

  private onTabKey(event: KeyboardEvent): void {
    const step = { ArrowRight: 1, ArrowLeft: TAB_NAMES.length - 1 }[event.key];
    if (!step) return;
    const next = (TAB_NAMES.indexOf(this.tab) + step) % TAB_NAMES.length;
    this.open(TAB_NAMES[next]);
    this.tabs[next].focus();
    event.preventDefault();
  }

  private stepPass(direction: number): void {
    const pass = this.mosaic[this.passes.selectedIndex + direction];
    if (pass) this.host.set("stage", pass.name);
  }

  private goToBundle(bundle: number): void {
    if (this.bundleOf.length) return this.listing.moveTo(this.bundleOf.indexOf(bundle));
    this.wantedBundle = bundle;
    this.open("bundles");
  }

  private showKernel(): void {
    const { kernel } = this;
    this.facts.replaceChildren(...facts(kernel));
    this.source.show(kernel);
    this.legend.hidden = !kernel.bundles;
    this.passes.replaceChildren(
      ...this.mosaic.map(({ name }, n) => h("option", { value: name }, `${n + 1}. ${name}`)),
    );
    this.units.node.hidden = !kernel.utilization;
    this.noUnits.hidden = Boolean(kernel.utilization) || this.host.data.verdict !== "compiles";
    this.noUnits.textContent = kernel.missing.utilization ?? "";
    if (kernel.utilization) {
      this.units.show(kernel.utilization, this.host.arrays[`utilization${this.kernelIndex}`], kernel.bundles);
    }
    void this.showStage();
    this.showLine();
  }

  private async showStage(): Promise<void> {
    const { kernel, stage, tab, host } = this;
    const turn = ++this.opened;
    this.tabs.forEach((node, n) => {
      node.setAttribute("aria-selected", String(TAB_NAMES[n] === tab));
      node.tabIndex = TAB_NAMES[n] === tab ? 0 : -1;
    });
    this.passBar.hidden = stage?.kind !== "mosaic";
    this.diff.setAttribute("aria-pressed", String(host.get("diff")));
    this.changes.textContent = "";
    if (stage?.kind === "mosaic") this.passes.value = this.lastPass = stage.name;
    if (tab === "log") return this.showPanel(logPanel(host.data.log));
    if (tab === "vmem") return this.showPanel(vmemPanel(kernel, (line) => host.set("line", line)));
    if (!stage) return this.showPanel(kernel.missing[tab] ?? kernel.missing.bundles ?? "This kernel has no such stage.");
    if (!stage.listing) {
      this.showPanel("Loading…");
      try {
        stage.listing = (await host.ask<Listing>({ kernel: this.kernelIndex, stage: stage.name })).data;
      } catch (error) {
        const reason = (error as Error).message;
        if (turn === this.opened) this.showPanel(`This stage was too large to store with the output. ${reason}`);
        return;
      }
    }
    if (turn === this.opened) this.showListing(stage, stage.listing);
  }

  private showPanel(content: HTMLElement | string): void {
    this.bundleOf = [];
    this.listing.show([], null);
    this.listing.node.hidden = true;
    this.panel.hidden = false;
    this.panel.replaceChildren(typeof content === "string" ? h("p", { class: "pl-muted" }, content) : content);
  }

  private showListing(stage: Stage, listing: Listing): void {
    const rows = rowsOf(listing, this.host.get("diff"));
    this.bundleOf = stage.kind === "bundles" ? bundleOfRows(rows) : [];
    if (listing.left_out) {
      rows.push({ text: `… and ${plural(listing.left_out, "more row")}: see kernel.stage(name).text`, line: null });
    }
    const added = sum(listing.changes?.map(({ start, end }) => end - start) ?? []);
    const removed = sum(listing.changes?.map((change) => change.removed.length) ?? []);
    const summary = added + removed ? `+${added} −${removed} rows` : "no change";
    this.changes.textContent = listing.changes ? summary : (listing.no_changes ?? "as Pallas emitted it");
    this.panel.hidden = true;
    this.listing.node.hidden = false;
    this.listing.show(rows, this.host.get("line"));
    const wanted = this.wantedBundle;
    this.wantedBundle = null;
    if (wanted !== null && this.bundleOf.length) this.goToBundle(wanted);
  }

  private showLine(): void {
    const line = this.host.get<Line | null>("line");
    const count = line === null ? undefined : this.kernel.counts[line];
    this.source.select(line);
    this.listing.select(line);
    if (line === null) this.status.textContent = "Select a line to see what it became, or a row to see where it came from.";
    else if (count) this.status.textContent = `Line ${lineNumber(line)}: ${countText(count, this.host.data.units)}`;
    else this.status.textContent = `Line ${lineNumber(line)}${this.kernel.bundles ? ": no instructions of its own" : ""}`;
  }

  private showPosition(): void {
    const { matches, cursor, visible } = this.listing;
    const at = matches.indexOf(cursor);
    const bundle = (row: number) => this.bundleOf[Math.min(row, this.bundleOf.length - 1)];
    this.matchBar.hidden = !matches.length;
    this.position.textContent = at < 0 ? plural(matches.length, "row") : `${at + 1} of ${matches.length}`;
    this.units.mark(
      this.bundleOf.length
        ? { selected: [...new Set(matches.map(bundle))], visible: [bundle(visible[0]), bundle(visible[1])] }
        : { selected: [], visible: null },
    );
  }
}

export const mount: Mount<Report> = (root, host) => {
  const { name, topology, verdict, headline, findings, kernels, log } = host.data;
  const explorer = kernels.length ? new Explorer(host) : null;
  const chooser = h(
    "select",
    { "aria-label": "Kernel", onchange: () => host.set("kernel", chooser.selectedIndex) },
    kernels.map((kernel) => h("option", {}, kernel.name)),
  );
  chooser.selectedIndex = host.get("kernel");
  host.on<number>("kernel", (index) => (chooser.selectedIndex = index));
  root.toggleAttribute("data-findings", findings.length > 0);
  root.append(
    h(
      "header",
      { class: "bar" },
      h("b", { class: "verdict", "data-verdict": verdict }, verdict),
      h("span", {}, h("b", {}, name), h("span", { class: "pl-muted" }, ` for ${topology}`)),
      kernels.length > 1 && chooser,
      explorer?.facts ?? h("span", { class: "facts" }, "no Pallas kernel"),
    ),
    ...(verdict === "lowers" ? [h("p", { class: "pl-muted note" }, `Without the compiler: ${headline}.`)] : []),
    ...findings.map((finding) => findingBox(finding, (line) => host.set("line", line))),
    ...(explorer?.nodes ?? [h("div", { class: "panel" }, logPanel(log))]),
  );
};
