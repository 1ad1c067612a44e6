/** A time axis over rows that scroll: the frame of the schedule and of the semaphores. */
import { Surface, h, type Theme } from "../kit";
import type { Tooltip } from "./controls";
import { clamp, type Item } from "./data";
import type { Model } from "./model";
import { describe, instantText, timeAt } from "./wording";

const RULER = 20;
const MARGIN = 4;
const TICK_SPACING = 90;
const DRAG_THRESHOLD = 3;

/** One drawing of the rows. `y` counts from the first row, of which `top` to `bottom` is in view. */
export interface Frame {
  context: CanvasRenderingContext2D;
  theme: Theme;
  width: number;
  top: number;
  bottom: number;
  startNs: number;
  endNs: number;
  nsPerPixel: number;
  x(timeNs: number): number;
}

export interface Rows {
  paint(frame: Frame): void;
  itemAt(timeNs: number, y: number, nsPerPixel: number): Item | null;
  /** A click where there is no item. */
  missed?(y: number): void;
}

function tickStep(roughNs: number): number {
  const power = 10 ** Math.floor(Math.log10(roughNs));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= roughNs)!;
}

export class Sheet {
  readonly labels = h("div", { class: "labels" });
  readonly scroller = h("div", { class: "scroller", tabindex: -1 }, this.labels);
  readonly node: HTMLElement;
  /** The time under the mouse. */
  pointerNs: number | null = null;
  private readonly surface: Surface;
  private band: [number, number] | null = null;

  constructor(
    private readonly model: Model,
    private readonly tooltip: Tooltip,
    label: string,
    private readonly rows: Rows,
  ) {
    this.surface = new Surface((...frame) => this.draw(...frame), model.host.signal);
    this.node = h(
      "div",
      { class: "sheet", tabindex: 0, role: "application", "aria-label": label },
      h("div", { class: "plot" }, this.surface.node),
      h("div", { class: "corner pl-muted" }, "estimated time"),
      this.scroller,
    );
    this.scroller.addEventListener("scroll", () => this.redraw());
    this.node.addEventListener("pointerdown", (event) => this.press(event));
    this.node.addEventListener("pointermove", (event) => this.hover(event));
    this.node.addEventListener("pointerleave", () => {
      this.pointerNs = null;
      tooltip.hide();
    });
    this.node.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    model.follow(["cursor", "selection", "window"], () => this.redraw());
    model.host.on("window", () => tooltip.hide());
  }

  redraw(): void {
    this.surface.redraw();
  }

  private place(event: MouseEvent) {
    const { x, y } = this.surface.point(event);
    const [start, end] = this.model.window;
    const width = this.surface.node.clientWidth;
    const nsPerPixel = (end - start) / (width - 2 * MARGIN);
    const timeNs = clamp(start + (x - MARGIN) * nsPerPixel, start, end);
    return {
      timeNs,
      nsPerPixel,
      inside: x >= 0 && x <= width,
      onRuler: y < RULER,
      y: y - RULER + this.scroller.scrollTop,
    };
  }

  private hover(event: PointerEvent): void {
    const { timeNs, nsPerPixel, inside, onRuler, y } = this.place(event);
    this.pointerNs = inside ? timeNs : null;
    const item = inside && !onRuler && !event.buttons ? this.rows.itemAt(timeNs, y, nsPerPixel) : null;
    this.node.style.cursor = !inside ? "" : onRuler ? "ew-resize" : item ? "pointer" : "grab";
    this.tooltip.show(event, item && describe(this.model, item));
  }

  /** The ruler drags the cursor. Below it a drag pans, or with Shift zooms, and a click selects. */
  private press(down: PointerEvent): void {
    const { model, scroller } = this;
    const from = this.place(down);
    if (down.button || !from.inside) return;
    const [window, scrollTop, gesture] = [model.window, scroller.scrollTop, new AbortController()];
    let dragged = false;
    const move = (event: PointerEvent) => {
      const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY];
      dragged ||= Math.hypot(dx, dy) > DRAG_THRESHOLD;
      if (from.onRuler) model.cursor = this.place(event).timeNs;
      else if (dragged && down.shiftKey) {
        this.band = [from.timeNs, this.place(event).timeNs].sort((a, b) => a - b) as [number, number];
        this.redraw();
      } else if (dragged) {
        model.window = [window[0] - dx * from.nsPerPixel, window[1] - dx * from.nsPerPixel];
        scroller.scrollTop = scrollTop - dy;
      }
    };
    const end = () => {
      gesture.abort();
      this.band = null;
      this.redraw();
    };
    const release = () => {
      if (this.band) model.window = this.band;
      else if (!dragged && !from.onRuler) this.click(from.timeNs, from.y, from.nsPerPixel);
    };
    this.node.focus({ preventScroll: true });
    this.node.setPointerCapture(down.pointerId);
    this.node.addEventListener("pointermove", move, { signal: gesture.signal });
    this.node.addEventListener("pointerup", release, { signal: gesture.signal });
    this.node.addEventListener("lostpointercapture", end, { signal: gesture.signal });
    move(down);
  }

  private click(timeNs: number, y: number, nsPerPixel: number): void {
    const { model } = this;
    const item = this.rows.itemAt(timeNs, y, nsPerPixel);
    model.cursor = item ? clamp(timeNs, ...model.extent(item)) : timeNs;
    if (item) model.select(item);
    else this.rows.missed?.(y);
  }

  /** A plain wheel is left to scroll the rows and the notebook. */
  private wheel(event: WheelEvent): void {
    const { timeNs, nsPerPixel } = this.place(event);
    if (event.ctrlKey || event.metaKey) this.model.zoom(Math.exp(clamp(event.deltaY, -50, 50) / 120), timeNs);
    else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY))
      this.model.pan((event.deltaX || event.deltaY) * nsPerPixel);
    else return;
    event.preventDefault();
  }

  private draw(context: CanvasRenderingContext2D, width: number, height: number, theme: Theme): void {
    const [startNs, endNs] = this.model.window;
    const nsPerPixel = (endNs - startNs) / Math.max(1, width - 2 * MARGIN);
    const x = (timeNs: number) => MARGIN + (timeNs - startNs) / nsPerPixel;
    const top = this.scroller.scrollTop;
    context.font = `10px ${theme.font}`;
    context.textBaseline = "middle";
    const { cursor } = this.model;
    const flagText = timeAt(this.model, cursor);
    const flagWidth = cursor >= startNs && cursor <= endNs ? context.measureText(flagText).width + 10 : 0;
    const flagLeft = clamp(x(cursor) - flagWidth / 2, 0, width - flagWidth);
    const step = tickStep(TICK_SPACING * nsPerPixel);
    const first = Math.ceil(startNs / step);
    for (let n = 0; n <= width / TICK_SPACING && (first + n) * step <= endNs; n++) {
      const [left, text] = [Math.round(x((first + n) * step)), instantText((first + n) * step, step, endNs)];
      context.fillStyle = theme.hover;
      context.fillRect(left, 4, 1, height);
      context.fillStyle = theme.muted;
      const right = left + 6 + context.measureText(text).width;
      const covered = flagWidth && right > flagLeft && left < flagLeft + flagWidth;
      if (right < width && !covered) context.fillText(text, left + 4, RULER / 2);
    }

    context.save();
    context.beginPath();
    context.rect(0, RULER, width, height);
    context.clip();
    context.translate(0, RULER - Math.round(top));
    this.rows.paint({ context, theme, width, top, bottom: top + height - RULER, startNs, endNs, nsPerPixel, x });
    context.restore();

    context.fillStyle = theme.accent;
    if (this.band) {
      context.globalAlpha = 0.2;
      context.fillRect(x(this.band[0]), 0, x(this.band[1]) - x(this.band[0]), height);
      context.globalAlpha = 1;
    }
    if (!flagWidth) return;
    context.fillStyle = theme.text;
    context.fillRect(Math.round(x(cursor)), 10, 1, height);
    context.beginPath();
    context.roundRect(flagLeft, 3, flagWidth, 14, 3);
    context.fill();
    context.fillStyle = theme.background;
    context.fillText(flagText, flagLeft + 5, RULER / 2 + 0.5);
  }
}
