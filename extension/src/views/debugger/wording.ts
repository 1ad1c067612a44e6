/** Events in the author's words. */
import { h, plural, sizeText, sliceText, timeText } from "../kit";
import { CREDIT, SIGNAL, type Data, type Item } from "./data";
import type { Model } from "./model";
import { rowsText, runsOf } from "./scattered";
import { dmaLook } from "./tracks";

export interface Description {
  title: string;
  facts: [label: string, text: string][];
}

/** `slots[1, 0:8]` */
export function partText({ buffers, regions }: Data, buffer: number, region: number): string {
  const [{ name, shape }, box] = [buffers[buffer], regions[region]];
  return `${box.length % 2 ? "part of " : ""}${name}${sliceText(box, shape, "")}`;
}

export function lineText({ sites, files }: Data, site: number): string {
  const [frame] = sites[site]?.frames ?? [];
  return frame ? `${files[frame[0]].label}, line ${frame[1]}` : "";
}

export function amountText({ semaphores }: Data, semaphore: number, amount: number): string {
  return semaphores[semaphore]?.kind === "dma" ? sizeText(amount) : String(amount);
}

export function chipText({ topology }: Data, chip: number): string {
  const { coords, slice } = topology.chips[chip];
  return `(${coords.slice(0, topology.shape.length).join(", ")})${topology.slices > 1 ? ` of slice ${slice}` : ""}`;
}

/** As the mesh panel labels it. A chip that a route only passes through has just its coordinates. */
export function deviceText(data: Data, chip: number): string {
  return data.lanes.find((lane) => lane.chip === chip)?.device_name ?? `chip ${chipText(data, chip)}`;
}

/** A time with enough digits to tell it from one that is `stepNs` away. */
export function instantText(timeNs: number, stepNs: number, unitOfNs = timeNs): string {
  const power = Math.min(3, Math.max(0, Math.floor(Math.log10(unitOfNs || 1) / 3)));
  const digits = Math.min(9, Math.max(0, Math.ceil(3 * power - Math.log10(stepNs) - 1e-9)));
  return `${(timeNs / 1000 ** power).toFixed(digits)} ${["ns", "µs", "ms", "s"][power]}`;
}

export function timeAt(model: Model, timeNs: number): string {
  const [start, end] = model.window;
  return instantText(timeNs, (end - start) / 1000);
}

function routeText({ data, tables: { dmas } }: Model, row: number): string {
  const [from, to] = [dmas.lane[row], dmas.peer[row]].map((lane) => data.lanes[lane].chip);
  if (from === to) return "within the chip";
  if (dmas.route[row] < 0) return `DCN, ${deviceText(data, from)} → ${deviceText(data, to)}`;
  const links = data.routes[dmas.route[row]];
  const stops = [from, ...links.map((link) => data.topology.links[link][1])].map((chip) => deviceText(data, chip));
  return `${plural(links.length, "hop")}: ${(stops.length > 5 ? [...stops.slice(0, 2), "…", stops.at(-1)] : stops).join(" → ")}`;
}

/** What fits on a bar. */
export function barText({ data, tables: { spans, dmas } }: Model, { table, row }: Item): string {
  if (table === "dmas") {
    const target = partText(data, dmas.target_buffer[row], dmas.target_region[row]);
    if (dmas.peer[row] !== dmas.lane[row]) return `→ ${data.lanes[dmas.peer[row]].name} ${target}`;
    const fetches = data.sites[dmas.site[row]].role === "fetch";
    return fetches ? partText(data, dmas.source_buffer[row], dmas.source_region[row]) : `→ ${target}`;
  }
  const [label, line] = [data.labels[spans.label[row]], data.sites[spans.site[row]].frames[0]?.[1]];
  if (label === undefined) return line ? `line ${line}` : "";
  return data.span_kinds[spans.kind[row]] === "scope" ? label.split("/").at(-1)! : label;
}

function describeDma(model: Model, row: number): Description {
  const { data, tables } = model;
  const { dmas } = tables;
  const remote = dmas.peer[row] !== dmas.lane[row];
  const end = (buffer: number, region: number, lane: number) =>
    `${partText(data, buffer, region)} in ${data.buffers[buffer].space.toUpperCase()}${remote ? ` on ${data.lanes[lane].name}` : ""}`;
  const semaphores = [dmas.send_semaphore[row], dmas.receive_semaphore[row]].flatMap(
    (n) => data.semaphores[n]?.name ?? [],
  );
  const role = data.sites[dmas.site[row]].role;
  const rows = (buffer: number, region: number) => {
    const runs = runsOf(data, region);
    return runs ? rowsText(runs, data.buffers[buffer].shape) : "";
  };
  return {
    title: role && !remote ? `pipeline ${role}` : dmaLook(data, tables, row),
    facts: [
      ["from", end(dmas.source_buffer[row], dmas.source_region[row], dmas.lane[row])],
      ["to", end(dmas.target_buffer[row], dmas.target_region[row], dmas.peer[row])],
      ["rows read", rows(dmas.source_buffer[row], dmas.source_region[row])],
      ["rows written", rows(dmas.target_buffer[row], dmas.target_region[row])],
      ["size", sizeText(dmas.size_bytes[row])],
      ["route", remote ? routeText(model, row) : ""],
      ["signals", semaphores.join(", ")],
      ["latency and queue", timeText(dmas.transfer_ns[row] - dmas.start_ns[row])],
    ],
  };
}

function describeOwn(model: Model, { table, row }: Item): Description {
  const { data } = model;
  const { spans, accesses, semaphores } = model.tables;
  if (table === "dmas") return describeDma(model, row);
  if (table === "accesses") {
    const verb = ["load", "store", "release"][accesses.operation[row]];
    return { title: `${verb} ${partText(data, accesses.buffer[row], accesses.region[row])}`, facts: [] };
  }
  if (table === "semaphores") {
    const [number, operation] = [semaphores.semaphore[row], semaphores.operation[row]];
    const { name, lane } = data.semaphores[number];
    const verb = operation === SIGNAL ? "signal to" : operation === CREDIT ? "DMA signal to" : "wait on";
    return {
      title: `${verb} ${name}${lane === semaphores.lane[row] ? "" : ` on ${data.lanes[lane].name}`}`,
      facts: [
        ["amount", amountText(data, number, semaphores.amount[row])],
        ["leaves", amountText(data, number, semaphores.value[row])],
      ],
    };
  }
  const [kind, label] = [data.span_kinds[spans.kind[row]], data.labels[spans.label[row]]];
  const name = { "dma wait": "DMA wait", step: "grid step", print: "debug_print" }[kind] ?? kind;
  return { title: label === undefined ? name : `${name}: ${label}`, facts: [] };
}

export function describe(model: Model, item: Item): Description {
  const { title, facts } = describeOwn(model, item);
  const { data } = model;
  const [own, { row }, [start, end]] = [model.tables[item.table], item, model.extent(item)];
  const endless = "kind" in own && data.span_kinds[own.kind[row]] === "blocked";
  const length = endless ? ", never ends" : end > start ? `, for ${timeText(end - start)}` : "";
  const critical = "critical" in own && own.critical[row] ? ", on the critical path" : "";
  facts.push(
    ["core", model.lanes.length > 1 ? data.lanes[own.lane[row]].name : ""],
    ["estimated", `at ${timeAt(model, start)}${length}${critical}`],
    ["source", lineText(data, own.site[row])],
  );
  return { title, facts: facts.filter(([, text]) => text) };
}

export function descriptionNodes({ title, facts }: Description): HTMLElement[] {
  const fact = ([label, text]: string[]) =>
    h("span", { class: "fact" }, h("span", { class: "pl-muted" }, `${label} `), h("span", {}, `${text} `));
  return [h("b", {}, `${title} `), ...facts.map(fact)];
}
