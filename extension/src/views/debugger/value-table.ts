/** One variable: a picture, a page of its exact numbers, and the way back to what made it. */
import { button, h, type Child, type Payload } from "../kit";
import { link, onKeys } from "./controls";
import { clamp } from "./data";
import { heatPicture } from "./heat";
import type { Model } from "./model";
import type { Stepping, Variable } from "./stepping";
import { Latest } from "./values";

interface Page {
  index: number[];
  shape: number[];
  text: string;
  top: number;
  left: number;
  cells: string[][];
  origin?: { operation: string; time: number | null; line: number | null; operands: Variable[] };
}

export class ValueTable {
  readonly node = h("div", { class: "value-table", "aria-label": "Value", hidden: true });
  private readonly heading = h("b", { class: "pl-mono" });
  private readonly origin = h("p", { class: "origin" });
  private readonly problem = h("p", { class: "odd", role: "alert" });
  private readonly picture = h("span", { class: "overview", onclick: (event) => this.point(event) });
  private readonly cells = h("table", { class: "pl-mono", tabindex: 0, "aria-label": "Elements" });
  private readonly index = h("input", { type: "text", class: "pl-mono", "aria-label": "Go to index", placeholder: "index" });
  private readonly writes = [-1, 1].map((direction) =>
    button(`Run to the ${direction < 0 ? "last" : "next"} write of this element`, direction < 0 ? "◂ write" : "write ▸", () =>
      void this.stepping.go("write", { direction, row: this.variable, index: this.page?.index }),
    ),
  );
  private readonly latest = new Latest();
  private variable: Variable | null = null;
  private page: Page | null = null;

  constructor(
    private readonly model: Model,
    private readonly stepping: Stepping,
    private readonly followed: (name: string) => void,
  ) {
    const odd = button("Find the next NaN or infinity", "NaN, ∞", () => this.ask({ not_finite: true }));
    this.index.addEventListener("keydown", ({ key }) => key === "Enter" && this.ask({ index: this.index.value }));
    onKeys(this.cells, {
      ArrowLeft: () => this.walk(0, -1),
      ArrowRight: () => this.walk(0, 1),
      ArrowUp: () => this.walk(-1, 0),
      ArrowDown: () => this.walk(1, 0),
    });
    this.node.append(
      h("div", { class: "about" }, this.picture, h("div", {}, this.heading, this.origin)),
      h("div", { class: "finding-aids" }, this.index, odd, this.writes),
      this.problem,
      h("div", { class: "elements" }, this.cells),
    );
  }

  /** It keeps the index that was picked, as far as the new shape allows. */
  open(variable: Variable | null): void {
    this.variable = variable;
    if (variable) this.ask({});
    else this.node.hidden = true;
  }

  private ask(more: object): void {
    void this.latest.run(async () => {
      const { variable: row, page } = this;
      if (!row) return;
      const answer = await this.model.host
        .ask<Page>({ value: { row, index: page?.index, ...more } })
        .catch((error: Error) => error);
      if (row !== this.variable) return;
      this.node.hidden = false;
      this.problem.textContent = answer instanceof Error ? answer.message : "";
      if (!(answer instanceof Error)) this.show(row, answer);
      else if (!Object.keys(more).length) [this.heading, this.origin, this.picture, this.cells].forEach((node) => node.replaceChildren());
    });
  }

  /** Goes to a row and a column of the last two axes. */
  private goTo(row: number, column: number): void {
    const { index, shape } = this.page!;
    const wanted = [...index.slice(0, -2), ...[row, column].slice(-Math.min(2, shape.length) || 2)];
    this.ask({ index: wanted.map((n, axis) => clamp(n, 0, shape[axis] - 1)) });
  }

  private walk(down: number, across: number): void {
    const [row, column] = [0, 0, ...this.page!.index].slice(-2);
    this.goTo(row + down, column + across);
  }

  private point({ offsetX, offsetY }: MouseEvent): void {
    const [rows, columns] = [1, 1, ...this.page!.shape].slice(-2);
    const { clientHeight, clientWidth } = this.picture;
    this.goTo(Math.floor((rows * offsetY) / clientHeight), Math.floor((columns * offsetX) / clientWidth));
  }

  private madeBy({ lane }: Variable, { origin }: Page): Child {
    if (!origin) return null;
    const { operation, time, line, operands } = origin;
    const follow = (operand: Variable) =>
      link(operand.name, () => {
        this.followed(operand.name);
        this.open(operand);
      });
    const made = operands.map((operand, n) => [n ? ", " : " of ", follow(operand)]);
    const place = time !== null && link(`line ${line}`, () => void this.stepping.go("stay", { lane, time }));
    return [operation, made, place && [", on ", place]];
  }

  private show(variable: Variable, { data: page, arrays, shapes }: Payload<Page>): void {
    const { index, top, left, cells, text } = (this.page = page);
    const [row, column] = [0, 0, ...index].slice(-2);
    this.heading.textContent = `${variable.name}${index.length ? `[${index.join(", ")}]` : ""} = ${text}`;
    this.origin.replaceChildren(h("span", {}, this.madeBy(variable, page)));
    this.writes.forEach((one) => (one.hidden = !variable.space));
    this.picture.replaceChildren(arrays.picture && index.length ? heatPicture(arrays.picture, shapes.picture) : "");
    const cell = (number: string, i: number, j: number) =>
      h("td", { "aria-current": top + i === row && left + j === column, onclick: () => this.goTo(top + i, left + j) }, number);
    const rows = [
      h("tr", {}, h("th", {}), cells[0].map((_, j) => h("th", {}, left + j))),
      ...cells.map((numbers, i) => h("tr", {}, h("th", {}, top + i), numbers.map((number, j) => cell(number, i, j)))),
    ];
    this.cells.replaceChildren(...(index.length ? rows : []));
    const [box, picked] = [this.cells.parentElement!, this.cells.querySelector<HTMLElement>("[aria-current=true]")];
    if (picked) box.scrollTo(picked.offsetLeft - box.clientWidth / 2, picked.offsetTop - box.clientHeight / 2);
  }
}
