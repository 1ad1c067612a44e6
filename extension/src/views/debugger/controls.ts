/** Small parts that the panels share. */
import { button, h, svg, type Child } from "../kit";
import { clamp } from "./data";
import { descriptionNodes, type Description } from "./wording";

/** A panel's body, and what goes in its title bar. */
export interface Panel {
  body: Child;
  tools?: Child;
}

const ICONS = {
  play: "M3.5 2v8l6.5-4z",
  pause: "M3 2h2v8H3zM7 2h2v8H7z",
  back: "M2 2h1.5v8H2zM10 2v8L4 6z",
  forward: "M8.5 2H10v8H8.5zM2 2v8l6-4z",
  plus: "M5.3 2h1.4v3.3H10v1.4H6.7V10H5.3V6.7H2V5.3h3.3z",
  minus: "M2 5.3h8v1.4H2z",
  enlarge: "M7 1h4v4L9.5 3.5 7.5 5.5l-1-1 2-2zM5 11H1V7l1.5 1.5 2-2 1 1-2 2z",
  open: "M2.5 4h7L6 8.5z",
  dock: "M1 2h10v8H1zM2.2 3.2v5.6H6.5V3.2z",
  run: "M1 2v8l5-4zM6 2v8l5-4z",
  runBack: "M11 2v8L6 6zM6 2v8L1 6z",
  over: "M1 7a5 5 0 0 1 8.8-2.6L11 3v4H7l1.7-1.6A3.6 3.6 0 0 0 2.4 7zM6 8.5a1.4 1.4 0 1 0 .01 0z",
  backOver: "M11 7a5 5 0 0 0-8.8-2.6L1 3v4h4L3.3 5.4A3.6 3.6 0 0 1 9.6 7zM6 8.5a1.4 1.4 0 1 0 .01 0z",
  into: "M5.3 0h1.4v4.5H9L6 7.8 3 4.5h2.3zM6 9a1.4 1.4 0 1 0 .01 0z",
  out: "M5.3 7.8h1.4V3.3H9L6 0 3 3.3h2.3zM6 9a1.4 1.4 0 1 0 .01 0z",
  backInto: "M12 5.3v1.4H7.5V9L4.2 6l3.3-3v2.3zM1.6 4.6a1.4 1.4 0 1 0 .01 0z",
};

export function icon(name: keyof typeof ICONS): SVGElement {
  return svg(
    "svg",
    { viewBox: "0 0 12 12", class: `icon ${name}`, "aria-hidden": true },
    svg("path", { d: ICONS[name] }),
  );
}

export function toggle(
  label: string,
  content: Child,
  pressed: boolean,
  changed: (pressed: boolean) => void,
): HTMLButtonElement {
  const node = button(label, content, () => {
    node.ariaPressed = String(node.ariaPressed !== "true");
    changed(node.ariaPressed === "true");
  });
  node.ariaPressed = String(pressed);
  return node;
}

export function link(content: Child, onclick: () => void): HTMLButtonElement {
  return h("button", { class: "link", onclick }, content);
}

/** Runs the action of a key that was pressed without Ctrl, Alt or Meta, such as `a` or `Shift+F10`. */
export function onKeys(node: HTMLElement, actions: Record<string, () => void>): void {
  node.addEventListener("keydown", (event) => {
    const { key, shiftKey } = event;
    const action = actions[key.length === 1 ? key.toLowerCase() : `${shiftKey ? "Shift+" : ""}${key}`];
    const target = event.target as Element;
    const taken =
      (target.matches("input:not([type=range]), select") && !/^F\d/.test(key)) ||
      (target.matches("input[type=range]") && key.startsWith("Arrow")) ||
      (target.matches("button, summary") && [" ", "Enter"].includes(key));
    if (!action || taken || event.ctrlKey || event.altKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  });
}

export class Tooltip {
  readonly node = h("div", { class: "tooltip", role: "tooltip", hidden: true });

  show(event: MouseEvent, description: Description | null): void {
    this.node.hidden = !description;
    if (!description) return;
    this.node.replaceChildren(...descriptionNodes(description));
    const box = this.node.parentElement!.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const { offsetWidth: width, offsetHeight: height } = this.node;
    const top = y + 16 + height > box.height ? y - 10 - height : y + 16;
    this.node.style.left = `${Math.max(0, x + 12 + width > box.width ? x - 12 - width : x + 12)}px`;
    this.node.style.top = `${clamp(top, 0, box.height)}px`;
  }

  hide(): void {
    this.node.hidden = true;
  }
}
