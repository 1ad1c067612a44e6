/** The debugger: seven panels over one cursor and one selection. */
import { button, h, plural, timeText, type Host, type Mount } from "../kit";
import { Tooltip, icon, onKeys, toggle, type Panel } from "./controls";
import type { Data } from "./data";
import { Findings } from "./findings";
import { Memory } from "./memory";
import { Mesh } from "./mesh";
import { Model } from "./model";
import { Schedule } from "./schedule";
import { Semaphores } from "./semaphores";
import { Source } from "./source";
import { Stepping } from "./stepping";
import { Transport, navigation } from "./transport";
import { Values } from "./values";
import { Variables } from "./variables";
import { witnessHost } from "./witness";
import "./style.css";
import "./stepping.css";

const TITLES = {
  findings: "Findings",
  schedule: "DMA schedule",
  semaphores: "Semaphores",
  source: "Source",
  variables: "Variables",
  mesh: "Mesh",
  memory: "Memory",
};
type Name = keyof typeof TITLES;

function header(data: Data, back: (() => void) | null): HTMLElement {
  const { name, target, topology, findings, finished, totals, measured_seconds, verdict, outcomes } = data;
  const errors = findings.filter((finding) => finding.severity === "error" && !finding.allowed).length;
  const allowed = findings.filter((finding) => finding.allowed).length;
  // JupyterLab's side of this is in `lab/outputs.ts`.
  const dock = button("Open in a panel beside the notebook", icon("dock"), () =>
    dock.dispatchEvent(new CustomEvent("pallas-lab:dock", { bubbles: true, detail: name })),
  );
  dock.classList.add("dock");
  const [state, text] = errors
    ? ["error", plural(errors, "error")]
    : target === "simulator"
      ? ["ok", "no errors"]
      : ["note", target === "estimate" ? "estimate" : `ran on ${target}`];
  const times = [
    measured_seconds !== null && `${timeText(measured_seconds * 1e9)} measured`,
    finished && !outcomes && `${timeText(totals.end_ns)} estimated`,
  ];
  return h(
    "header",
    {},
    back && button("Back to the run", "← run", back),
    h("b", { class: `verdict ${state}` }, outcomes ? "witness" : text, allowed > 0 && `, ${allowed} allowed`),
    h(
      "span",
      {},
      h("b", {}, name),
      h("span", { class: "pl-muted" }, ` on ${topology.slices > 1 ? `${topology.slices} × ` : ""}${topology.name}`),
    ),
    h("b", {}, times.filter(Boolean).join(", ")),
    h("span", { class: "pl-muted" }, outcomes ? "One legal order, with one core or DMA made slow." : verdict),
    !back && dock,
  );
}

function section(name: Name, { body, tools }: Panel): HTMLElement {
  const title = TITLES[name];
  const fold = toggle(`Show or hide ${title}`, [icon("open"), title], true, (open) =>
    node.toggleAttribute("data-folded", !open),
  );
  const enlarge = toggle(`Enlarge ${title}`, icon("enlarge"), false, (large) =>
    node.toggleAttribute("data-large", large),
  );
  fold.className = "fold";
  enlarge.className = "enlarge";
  const node: HTMLElement = h(
    "section",
    { "data-panel": name },
    h("div", { class: "bar" }, fold, h("div", { class: "tools" }, tools), enlarge),
    h("div", { class: "body" }, body),
  );
  return node;
}

/** Adds the debugger of one run to `root`. A witness has a way `back` to the run that it came from. */
function draw(root: HTMLElement, host: Host<Data>, back: (() => void) | null): HTMLElement {
  const { data } = host;
  const model = new Model(host);
  const [values, stepping, tooltip] = [new Values(model), new Stepping(model), new Tooltip()];
  const node = h("div", { class: "run", tabindex: -1 });
  const openWitness = async (index: number) => {
    const closing = new AbortController();
    const own = await witnessHost(host, index, AbortSignal.any([host.signal, closing.signal]));
    if (node.hidden) return closing.abort();
    const witness = draw(root, own, () => {
      closing.abort();
      witness.remove();
      node.hidden = false;
    });
    node.hidden = true;
    witness.focus({ preventScroll: true });
  };
  const makers: Record<Name, () => Panel> = {
    findings: () => new Findings(model, values, openWitness),
    schedule: () => new Schedule(model, tooltip),
    semaphores: () => new Semaphores(model, tooltip),
    source: () => new Source(model, values, stepping),
    variables: () => new Variables(model, stepping),
    mesh: () => new Mesh(model, tooltip),
    memory: () => new Memory(model, values),
  };
  const whole = !data.panels.length;
  const isOfUse = { mesh: new Set(data.lanes.map((lane) => lane.chip)).size > 1, variables: data.replays };
  const shows = (name: Name) => (whole ? ((isOfUse as Record<string, boolean>)[name] ?? true) : data.panels.includes(name));
  const sections = (...names: Name[]) => names.filter(shows).map((name) => section(name, makers[name]()));
  const box = (kind: string, nodes: HTMLElement[]) => (nodes.length ? [h("div", { class: kind }, nodes)] : []);
  const transport = new Transport(model, shows("schedule") || shows("semaphores"));

  const cut = data.kept_ns?.map((timeNs) => timeText(Math.min(timeNs, model.endNs))).join(" to ");
  const parts = [
    (whole || back) && header(data, back),
    cut &&
      h(
        "p",
        { class: "cut", role: "note" },
        `This run is too long to hold here: only ${cut} is shown. run.trace has all of it.`,
      ),
    sections("findings"),
    data.panels.join() !== "findings" && transport.node,
    box("overview-row", [...box("timelines", sections("schedule", "semaphores")), ...sections("mesh")]),
    box("beside", sections("source", "variables", "memory")),
  ];
  node.append(h("div", { class: "frame" }, parts), tooltip.node);
  root.append(node);
  onKeys(node, { ...navigation(model), ...stepping.keys(), " ": () => transport.toggle() });
  node.addEventListener("keydown", ({ key }) => key === "Escape" && (model.selection = null));
  transport.stopOnUse(node);
  for (const type of ["click", "keyup"]) node.addEventListener(type, () => values.want());
  for (const name of ["cursor", "selection"]) host.on(name, () => values.want());
  if (back) values.want();
  return node;
}

export const mount: Mount<Data> = (root, host) => void draw(root, host, null);
