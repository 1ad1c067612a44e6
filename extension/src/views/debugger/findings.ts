/** A list of the findings, the prints and the time's figures, beside the one that is open. */
import { button, h, plural, reveal, uniqueId, type Child } from "../kit";
import { link, onKeys, type Panel } from "./controls";
import { clamp, type Finding } from "./data";
import { ValueCard, placeOf } from "./heat";
import type { Model } from "./model";
import { WAITING, lackOfReplay, type Values } from "./values";
import { waitGraph } from "./wait-graph";
import { outcomePictures } from "./witness";
import { describe, timeAt } from "./wording";

const MOST_PRINTS = 500;

interface Entry {
  node: HTMLElement;
  detail(): Child;
}

export class Findings implements Panel {
  readonly body: HTMLElement;
  private readonly list = h("div", { class: "entries", tabindex: 0, role: "listbox", "aria-label": "Findings" });
  private readonly detail = h("div", { class: "detail", role: "region", "aria-label": "Finding" });
  private readonly entries: Entry[] = [];
  private readonly prefix = uniqueId("entry");
  private shown = -1;
  private cards: ValueCard[] = [];

  constructor(
    private readonly model: Model,
    private readonly values: Values,
    private readonly openWitness: (index: number) => Promise<void>,
  ) {
    const { data, tables } = model;
    for (const finding of data.findings) {
      const { kind, severity, allowed, message } = finding;
      const [name, look] = allowed ? [`${kind} (allowed)`, "allowed"] : [kind, severity];
      this.add(name, look, message.split("\n")[0], () => this.explain(finding));
    }
    const prints = [...tables.spans.kind.keys()].filter((row) => data.span_kinds[tables.spans.kind[row]] === "print");
    if (prints.length) this.add("debug_print", "note", plural(prints.length, "line"), () => this.printed(prints));
    if (data.figures.length) this.add("time", "note", "where the estimated time goes", () => this.figures());
    this.body = h("div", { class: "findings-split" }, this.list, this.detail);
    onKeys(this.list, {
      ArrowUp: () => this.open(this.shown - 1),
      ArrowDown: () => this.open(this.shown + 1),
      Enter: () => this.open(this.shown),
    });
    this.show(0);
    model.follow(
      ["selection"],
      () => model.selection?.kind === "finding" && model.finding && this.show(data.findings.indexOf(model.finding)),
    );
    values.onChange(() => this.fillCards());
  }

  private add(kind: string, severity: string, headline: string, detail: () => Child): void {
    const index = this.entries.length;
    const attributes = {
      class: `entry ${severity}`,
      id: `${this.prefix}-${index}`,
      role: "option",
      title: headline,
      onclick: () => this.open(index),
    };
    const node = h("div", attributes, h("b", {}, `${kind} `), headline);
    this.entries.push({ node, detail });
    this.list.append(node);
  }

  private open(wanted: number): void {
    const index = clamp(wanted, 0, this.entries.length - 1);
    if (index < this.model.data.findings.length) this.model.openFinding(index);
    this.show(index);
    reveal(this.list, this.entries[index].node.offsetTop, this.entries[index].node.offsetHeight);
  }

  private show(index: number): void {
    if (index === this.shown) return;
    this.shown = index;
    this.cards = [];
    this.entries.forEach(({ node }, n) => (node.ariaSelected = String(n === index)));
    this.list.setAttribute("aria-activedescendant", this.entries[index].node.id);
    this.detail.replaceChildren(h("div", {}, this.entries[index].detail()));
    this.fillCards();
  }

  private fillCards(): void {
    const { cards } = this;
    void this.values
      .sample(cards.map((card) => card.pick))
      .then((samples) => cards.forEach((card, n) => card.show(samples, n)));
  }

  private explain(finding: Finding): Child {
    const { model } = this;
    const [headline, ...rest] = finding.message.split("\n");
    const oneFile = model.data.files.filter((file) => file.lines.length).length === 1;
    const places = finding.places.map(({ file, line, label, source, note }) => [
      link(
        oneFile && file >= 0 ? `line ${line}` : label,
        () => (model.selection = { kind: "line", lane: model.lane, file, line }),
      ),
      h("span", { class: "pl-muted" }, ` ${note} `),
      h("code", { class: "pl-mono", title: source }, source),
    ]);
    const text = h(
      "div",
      { class: "words" },
      h("b", {}, headline),
      h("div", { class: "places of-source" }, places),
      h("p", {}, rest.join("\n").trim()),
      finding.hint && h("p", {}, h("b", {}, "Hint: "), finding.hint),
      finding.allowed && h("p", { class: "pl-muted" }, "This is allowed, and does not count as an error."),
    );
    if (finding.waits.length) return [text, waitGraph(model, finding)];
    return [
      text,
      finding.moments.length > 1 &&
        h(
          "div",
          { class: "accesses" },
          finding.moments.map((_, n) => this.access(finding, n)),
          finding === model.data.findings[0] && outcomePictures(model.host),
          !model.data.outcomes && [
            h("p", { class: "pl-muted" }, "The schedule shows one possible timing. Nothing keeps these two apart."),
            finding.writes.length > 0 && this.witnessButton(model.data.findings.indexOf(finding)),
          ],
        ),
    ];
  }

  private witnessButton(index: number): HTMLElement {
    const said = h("span", { class: "pl-muted", role: "status" });
    const open = async () => {
      said.textContent = lackOfReplay(this.model) || WAITING;
      if (lackOfReplay(this.model)) return;
      said.textContent = await this.openWitness(index).then(
        () => "",
        (error: Error) => error.message,
      );
    };
    return h("p", {}, button("Replay this race so that it goes the other way", "Show a witness", open), " ", said);
  }

  /** One side of a race. Its letter marks it in the schedule too. */
  private access({ moments, writes }: Finding, n: number): Child {
    const { model } = this;
    const item = model.itemAt(moments[n]);
    if (!item || !placeOf(model, item)) return null;
    const what =
      item.table === "dmas"
        ? `${describe(model, item).title} ${writes[n] ? "writes" : "reads"}`
        : describe(model, item).title;
    const text = `${model.data.lanes[moments[n].lane].name}: ${what} at ${timeAt(model, moments[n].time_ns)}`;
    const card = new ValueCard(model, item, [
      h("span", { class: "letter" }, "AB"[n]),
      link(text, () => model.jumpTo(item)),
    ]);
    this.cards.push(card);
    return card.node;
  }

  private printed(rows: number[]): Child {
    const { model } = this;
    const { spans } = model.tables;
    const first = rows.toSorted((a, b) => spans.start_ns[a] - spans.start_ns[b]).slice(0, MOST_PRINTS);
    const lines = first.map((row) => [
      link(timeAt(model, spans.start_ns[row]), () => model.jumpTo({ table: "spans", row })),
      h("span", { class: "pl-muted" }, ` ${model.data.lanes[spans.lane[row]].name} `),
      h("code", { class: "pl-mono printed" }, model.data.labels[spans.label[row]]),
    ]);
    const more =
      rows.length > first.length &&
      h("p", { class: "pl-muted" }, "The rest are in the schedule and in run.trace.spans.");
    return h("div", { class: "words" }, h("div", { class: "places" }, lines), more);
  }

  private figures(): Child {
    const entries = this.model.data.figures.map(([label, text]) => h("div", {}, h("dt", {}, label), h("dd", {}, text)));
    return h("div", { class: "words" }, h("dl", {}, entries), h("p", { class: "pl-muted" }, this.model.data.basis));
  }
}
