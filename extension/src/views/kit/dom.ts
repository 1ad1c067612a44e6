/** Builds DOM nodes. Strings always become text, never markup. */

export type Child = Node | string | number | null | undefined | false | Child[];

type Listeners = {
  [Name in keyof HTMLElementEventMap as `on${Name}`]?: (event: HTMLElementEventMap[Name]) => void;
};
/** Attributes by their HTML names, `on<event>` listeners, and `style` as CSS properties. */
export type Attributes = Listeners & { style?: Record<string, string> } & Record<string, unknown>;

function append(node: Element, child: Child): void {
  if (Array.isArray(child)) child.forEach((each) => append(node, each));
  else if (child instanceof Node) node.append(child);
  else if (child !== null && child !== undefined && child !== false) node.append(String(child));
}

function fill<E extends HTMLElement | SVGElement>(node: E, attributes: Attributes, children: Child[]): E {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value as EventListener);
    else if (name === "style") {
      for (const [key, text] of Object.entries(value as Record<string, string>)) {
        node.style.setProperty(key.replace(/[A-Z]/g, (c) => `-${c.toLowerCase()}`), text);
      }
    } else if (typeof value !== "boolean" || name.startsWith("aria-")) {
      node.setAttribute(name, String(value));
    } else node.toggleAttribute(name, value);
  }
  append(node, children);
  return node;
}

/** `h("button", { class: "pl-button", onclick: go }, "Step")` */
export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  return fill(document.createElement(tag), attributes, children);
}

export function svg<Tag extends keyof SVGElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
): SVGElementTagNameMap[Tag] {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function button(label: string, content: Child, onclick: () => void): HTMLButtonElement {
  return h("button", { class: "pl-button", "aria-label": label, title: label, onclick }, content);
}

/** An id that no other view on the page has. */
export const uniqueId = (stem: string) => `pl-${stem}-${Math.random().toString(36).slice(2)}`;

/** Scrolls one box only; `scrollIntoView` would move the notebook too. */
export function reveal(box: HTMLElement, top: number, height: number): void {
  if (top < box.scrollTop || top + height > box.scrollTop + box.clientHeight) {
    box.scrollTop = top - Math.max(0, box.clientHeight - height) / 3;
  }
}

/** Calls `listener` when a node has been laid out, and whenever its size changes. */
export function onResize(node: Element, listener: () => void, signal: AbortSignal): void {
  const observer = new ResizeObserver(listener);
  observer.observe(node);
  signal.addEventListener("abort", () => observer.disconnect());
}
