/** The breakpoints under the source, each with its condition. */
import { button, h } from "../kit";
import type { Model } from "./model";
import type { Breakpoint, Stepping } from "./stepping";

export function breakpointList({ data }: Model, stepping: Stepping): HTMLElement {
  const node = h("div", { class: "breakpoints", "aria-label": "Breakpoints" });
  const [axis] = data.mesh.axes[0] ?? [];
  const entry = (breakpoint: Breakpoint) => {
    const condition = h("input", {
      type: "text",
      class: "pl-mono",
      value: breakpoint.condition,
      placeholder: `always, or such as ${axis ? `${axis} == 1 and ` : ""}step[0] > 2`,
      "aria-label": `Condition of line ${breakpoint.line}`,
      oninput: () => (breakpoint.condition = condition.value),
      onkeydown: (event) => {
        if (event.key === "Enter" && !event.shiftKey) void stepping.go("run");
      },
    });
    const remove = button("Remove this breakpoint", "×", () => stepping.toggleBreakpoint(breakpoint));
    const title = data.files[breakpoint.file].label;
    return h("div", {}, h("span", { title }, h("i", {}), `line ${breakpoint.line} if`), condition, remove);
  };
  let listed = stepping.breakpoints;
  stepping.onChange(() => {
    if (listed !== stepping.breakpoints) node.replaceChildren(...(listed = stepping.breakpoints).map(entry));
  });
  return node;
}
