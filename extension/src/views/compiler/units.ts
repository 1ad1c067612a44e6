/** How full each unit's issue slots are, along the bundles. */
import { Surface, grouped, h, type Column } from "../kit";

const LANE = 13;
const LABELS = 124;
const RULER = 22;

export interface Marks {
  /** Bundles that hold the selected line's instructions. */
  selected: number[];
  /** The first and last bundles in sight in the listing. */
  visible: [number, number] | null;
}

export class UnitsChart {
  readonly node: HTMLElement;
  private readonly surface: Surface;
  private marks: Marks = { selected: [], visible: null };
  private means: [string, number][] = [];
  private levels: Column = new Uint8Array();
  private bundles = 0;

  constructor(goTo: (bundle: number) => void, signal: AbortSignal) {
    this.surface = new Surface((context, width, _height, theme) => {
      const span = width - LABELS - 8;
      const columns = this.levels.length / this.means.length;
      const xOf = (bundle: number) => LABELS + (span * bundle) / this.bundles;
      const bottom = this.means.length * LANE;
      context.textBaseline = "middle";
      context.font = `10px ${theme.font}`;
      this.means.forEach(([unit, mean], lane) => {
        const y = lane * LANE;
        context.fillStyle = theme.panel;
        context.fillRect(LABELS, y, span, LANE - 1);
        context.fillStyle = mean ? theme.text : theme.muted;
        context.textAlign = "left";
        context.fillText(unit, 8, y + LANE / 2);
        context.textAlign = "right";
        context.fillText(mean && mean < 0.005 ? "<1%" : `${Math.round(mean * 100)}%`, LABELS - 6, y + LANE / 2);
        context.fillStyle = /SPILL|FILL/.test(unit) ? theme.error : theme.accent;
        const steps = Math.min(columns, Math.floor(span));
        for (let step = 0; step < steps; step++) {
          const [from, to] = [step, step + 1].map((n) => Math.floor((n * columns) / steps));
          let total = 0;
          for (let n = from; n < to; n++) total += this.levels[lane * columns + n];
          const height = total && Math.max(1, ((LANE - 1) * total) / (255 * (to - from)));
          const [left, right] = [step, step + 1].map((n) => Math.round(LABELS + (span * n) / steps));
          context.fillRect(left, y + LANE - 1 - height, right - left, height);
        }
      });
      context.fillStyle = theme.warning;
      for (const bundle of this.marks.selected) {
        context.fillRect(Math.floor(xOf(bundle)), bottom + 1, Math.ceil(span / this.bundles), 4);
      }
      context.fillStyle = theme.muted;
      context.fillText(`bundle ${grouped(this.bundles - 1)}`, LABELS + span, bottom + 14);
      context.textAlign = "left";
      context.fillText("0", LABELS, bottom + 14);
      if (this.marks.visible) {
        const [left, right] = [xOf(this.marks.visible[0]), xOf(this.marks.visible[1] + 1)];
        context.strokeStyle = theme.text;
        context.strokeRect(Math.round(left) + 0.5, 0.5, Math.max(2, Math.round(right - left)), bottom - 1);
      }
    }, signal);
    this.node = h("div", { class: "units", role: "img" }, this.surface.node);
    this.surface.node.addEventListener("click", (event) => {
      const share = (this.surface.point(event).x - LABELS) / (this.surface.node.clientWidth - LABELS - 8);
      if (share >= 0 && share < 1) goTo(Math.floor(share * this.bundles));
    });
  }

  show(means: Record<string, number>, levels: Column, bundles: number): void {
    this.means = Object.entries(means);
    this.levels = levels;
    this.bundles = bundles || levels.length / this.means.length;
    const shares = this.means.map(([unit, mean]) => `${unit} ${Math.round(mean * 100)}%`);
    this.node.setAttribute("aria-label", `Issue slots used: ${shares.join(", ")}`);
    this.node.style.height = `${this.means.length * LANE + RULER}px`;
    this.surface.redraw();
  }

  mark(marks: Marks): void {
    this.marks = marks;
    this.surface.redraw();
  }
}
