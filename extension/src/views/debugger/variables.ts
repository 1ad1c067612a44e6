/** The author's names at the line where stepping has stopped, and one of them in full. */
import { h, type Child } from "../kit";
import { link, type Panel } from "./controls";
import type { Model } from "./model";
import type { Stepping, Stop, Variable } from "./stepping";
import { ValueTable } from "./value-table";

export class Variables implements Panel {
  readonly body: HTMLElement[];
  readonly tools = h("span", { class: "pl-muted where" });
  private readonly list = h("div", { class: "variables", "aria-label": "Variables" });
  private readonly note = h("output", { class: "said" });
  private readonly table: ValueTable;
  private shown: Stop | null | undefined;
  /** The name that is open, which stays so from step to step. */
  private opened = "";

  constructor(
    private readonly model: Model,
    private readonly stepping: Stepping,
  ) {
    this.table = new ValueTable(model, stepping, (name) => this.mark(name));
    this.body = [this.note, h("div", { class: "inspected" }, this.list, this.table.node)];
    stepping.onChange(() => this.show());
    model.host.on("selection", () => this.followSelection());
    this.show();
  }

  private followSelection(): void {
    const { selection, item, tables } = this.model;
    if (selection?.kind === "line") {
      void this.stepping.go("line", { file: selection.file, line: selection.line }, false);
    } else if (item && item.table !== "spans" && this.stepping.stop) {
      const event = tables[item.table].event[item.row];
      void this.stepping.go("stay", { time: undefined, time_ns: undefined, event }, false);
    }
  }

  private mark(name: string, node?: Element): void {
    this.opened = name;
    const rows = [...this.list.querySelectorAll<HTMLElement>(".variable")];
    const chosen = node ?? rows.find((row) => row.dataset.name === name && !row.closest(".made"));
    for (const row of rows) row.ariaPressed = String(row === chosen);
  }

  private row(variable: Variable): HTMLElement {
    const { name, type, space, text, not_finite } = variable;
    const node = h(
      "button",
      {
        class: "variable",
        "data-name": name,
        onclick: () => {
          const closes = node.ariaPressed === "true";
          this.mark(closes ? "" : name, closes ? undefined : node);
          this.table.open(closes ? null : variable);
        },
      },
      h("b", { class: "pl-mono" }, name),
      h("span", { class: "pl-muted" }, ` ${space ? `${space.toUpperCase()} ` : ""}${type} `),
      h(
        "span",
        { class: "pl-mono held", title: text },
        text,
        Boolean(not_finite) && type.includes("[") && h("span", { class: "odd" }, ` ${not_finite} not finite`),
      ),
    );
    return node;
  }

  private group(title: string, variables: Variable[], kind = ""): Child {
    const rows = variables.map((variable) => this.row(variable));
    return rows.length > 0 && h("div", { class: `scope ${kind}` }, h("p", { class: "pl-muted" }, title), rows);
  }

  private show(): void {
    const { stop, note, lack } = this.stepping;
    const { data, lanes } = this.model;
    this.note.textContent = note;
    if (stop && stop === this.shown) return;
    this.shown = stop;
    const step = stop?.step.length ? `grid step (${stop.step.join(", ")})` : "";
    this.tools.textContent = [stop && lanes.length > 1 && data.lanes[stop.lane].name, step].filter(Boolean).join(", ");
    if (!stop) {
      const invitation = [link("Show them at the cursor", () => void this.stepping.go("stay")), ", click a line, or step."];
      this.list.replaceChildren(h("p", { class: "note" }, lack || invitation));
      return this.table.open(null);
    }
    const { frames, refs, made, is_end } = stop;
    const title = (n: number) =>
      is_end ? `at the end of ${frames[n].function}` : `in ${frames[n].function}, ${n ? "at" : "before"} line ${frames[n].line}`;
    const groups = [
      this.group(`line ${frames[0].line} gives`, made, "made"),
      frames.map((frame, n) => this.group(title(n), frame.rows)),
      this.group("other refs", refs),
    ];
    this.list.replaceChildren(h("div", {}, groups));
    const known = [...frames.flatMap((frame) => frame.rows), ...refs];
    const same = (all: Variable[]) => all.find(({ name }) => name === this.opened);
    const clicked = this.model.selection?.kind === "line" ? made[0] : undefined;
    const variable = clicked ?? same(known) ?? same(made);
    const inMade = variable && made.includes(variable) ? this.list.querySelectorAll(".variable")[made.indexOf(variable)] : undefined;
    this.mark(variable?.name ?? this.opened, inMade);
    this.table.open(variable ?? null);
  }
}
