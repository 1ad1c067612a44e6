/** The parts of the explorer that do not change once drawn. */
import { categoryColor, h, plural, sizeText, timeText, type Child } from "../kit";
import { sum, type Finding, type Kernel, type Line, type LogEntry } from "./data";

type Pick = (line: Line) => void;

function table(head: string[], numeric: number[], rows: Child[][]): HTMLElement {
  const cells = (tag: "th" | "td", row: Child[]) =>
    h("tr", {}, row.map((cell, n) => h(tag, { class: numeric.includes(n) ? "number" : null }, cell)));
  return h("table", {}, h("thead", {}, cells("th", head)), h("tbody", {}, rows.map((row) => cells("td", row))));
}

function link(text: string, line: Line | null, pick: Pick): Child {
  return line ? h("button", { class: "link", onclick: () => pick(line) }, text) : text;
}

export function findingBox(finding: Finding, pick: Pick): HTMLElement {
  const [headline, ...rest] = finding.message.split("\n");
  const places = finding.places.map((place) =>
    h("span", {}, link(place.label, place.line, pick), " ", h("span", { class: "pl-muted" }, place.note)),
  );
  return h(
    "div",
    { class: "finding", "data-severity": finding.severity ?? "error" },
    h("div", {}, h("b", { class: "kind" }, finding.kind, finding.severity === "warning" && " (warning)"), " ", h("b", {}, headline)),
    places.length > 0 && h("div", { class: "places" }, places),
    finding.hint && h("div", {}, h("span", { class: "pl-muted" }, "Hint: "), finding.hint),
    rest.length > 0 && h("pre", { class: "pl-mono", tabindex: 0 }, rest.join("\n").trim()),
  );
}

const bufferBytes = (kernel: Kernel) => sum(kernel.buffers.map((buffer) => buffer.size_bytes));

export function facts(kernel: Kernel): HTMLElement[] {
  const counts = Object.values(kernel.counts).flatMap((count) => count ?? []);
  const spills = sum(counts.map((count) => count.spills));
  const shown: [string, boolean][] = [];
  if (kernel.bundles) {
    shown.push([plural(kernel.bundles, "bundle"), false]);
    shown.push([plural(sum(counts.flatMap((count) => count.units)), "instruction"), false]);
    shown.push([plural(spills, "spill"), spills > 0]);
  }
  const [name, used] = kernel.vmem_bytes === null ? ["buffers", bufferBytes(kernel)] : ["VMEM", kernel.vmem_bytes];
  shown.push([`${name} ${sizeText(used)} of ${sizeText(kernel.vmem_limit_bytes)}`, used > kernel.vmem_limit_bytes]);
  return shown.map(([text, notable]) => h("span", { class: notable ? "spilled" : null }, text));
}

export function vmemPanel(kernel: Kernel, pick: Pick): HTMLElement {
  const { buffers, vmem_bytes: used, vmem_limit_bytes: limit } = kernel;
  const declared = bufferBytes(kernel);
  const share = (size: number) => `${(100 * size) / Math.max(declared, used ?? 0, limit)}%`;
  const swatch = (color: string) => h("span", { class: "key" }, h("i", { style: { background: color } }));
  const bar = h(
    "div",
    { class: "budget", role: "presentation" },
    buffers.map((b, n) => h("i", { title: b.name, style: { width: share(b.size_bytes), background: categoryColor(n) } })),
    h("i", { style: { width: share(Math.max(0, (used ?? 0) - declared)), background: "var(--pl-muted)" } }),
    h("b", { title: "limit", style: { left: share(limit) } }),
  );
  const rows: Child[][] = buffers.map((b, n) => [
    [swatch(categoryColor(n)), link(b.name, b.location, pick)],
    b.role,
    `${b.dtype}[${b.shape.join(", ")}]`,
    String(b.shape) === String(b.padded_shape) ? "" : `[${b.padded_shape.join(", ")}]`,
    b.copies,
    sizeText(b.size_bytes),
  ]);
  const total = (name: Child, size: Child) => rows.push([name, "", "", "", "", size]);
  total(h("b", {}, "all buffers"), h("b", { class: declared > limit ? "spilled" : null }, sizeText(declared)));
  if (used !== null && used > declared) total([swatch("var(--pl-muted)"), "temporaries"], sizeText(used - declared));
  if (used !== null) total(h("b", {}, "compiler's total"), h("b", {}, sizeText(used)));
  total("limit", sizeText(limit));
  const note =
    used !== null && used < declared
      ? "The total is lower than the buffers' sum when XLA already keeps an operand in VMEM, or drops an unused copy."
      : `Buffer sizes are worked out from their shapes.${used === null ? " The compiler adds temporaries and spills." : ""}`;
  const head = ["buffer", "role", "block", "padded to", "copies", "size"];
  return h("div", {}, bar, table(head, [4, 5], rows), h("p", { class: "pl-muted" }, note));
}

export function logPanel(log: LogEntry[]): HTMLElement {
  const rows = log.map((entry) => [
    h("span", { class: entry.stage === "warning" ? "spilled" : null }, entry.stage),
    entry.stage === "warning" ? "" : timeText(entry.seconds * 1e9),
    entry.cached ? "cached" : "",
    entry.message,
  ]);
  return table(["step", "time", "", ""], [1], rows);
}
