import { h } from "./dom";
import { onTheme, readTheme, type Theme } from "./theme";

type Draw = (context: CanvasRenderingContext2D, width: number, height: number, theme: Theme) => void;

/**
 * A canvas that is sharp at any pixel density. Put `node` in the page and size it with CSS (it
 * fills its parent by default). `draw` works in CSS pixels on a cleared canvas, and runs again
 * after a resize, a change of theme, or `redraw()`.
 */
export class Surface {
  readonly node = h("canvas", { style: { display: "block", width: "100%", height: "100%" } });
  private readonly observer = new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width >= 1 && contentRect.height >= 1) this.redraw();
  });
  private frame = 0;

  constructor(
    private readonly draw: Draw,
    private readonly signal: AbortSignal,
  ) {
    this.observer.observe(this.node);
    onTheme(() => this.redraw(), signal);
    signal.addEventListener("abort", () => {
      this.observer.disconnect();
      cancelAnimationFrame(this.frame);
    });
  }

  /** Draws at the next frame, once however often it is called. */
  redraw(): void {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.drawNow();
    });
  }

  private drawNow(): void {
    const { clientWidth: width, clientHeight: height } = this.node;
    if (!width || !height) {
      // JupyterLab hides the page for less than a frame when its theme changes. Observing afresh
      // reports the size once more, even though it has not changed.
      this.observer.unobserve(this.node);
      if (!this.signal.aborted) this.observer.observe(this.node);
      return;
    }
    const ratio = window.devicePixelRatio || 1;
    const [columns, rows] = [Math.round(width * ratio), Math.round(height * ratio)];
    if (this.node.width !== columns) this.node.width = columns;
    if (this.node.height !== rows) this.node.height = rows;
    const context = this.node.getContext("2d")!;
    const theme = readTheme(this.node);
    context.save();
    context.scale(ratio, ratio);
    context.clearRect(0, 0, width, height);
    context.font = `11px ${theme.font}`;
    this.draw(context, width, height, theme);
    context.restore();
  }

  /** Where a pointer event is, in the coordinates that `draw` uses. */
  point(event: MouseEvent): { x: number; y: number } {
    const box = this.node.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top };
  }
}
