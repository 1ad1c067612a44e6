/** One array's placement, with buttons that change its PartitionSpec. */
import { grouped, h, type Mount } from "../kit";
import type { Slices } from "../sharding/devices";
import { PlacementPanel, type Placed } from "../sharding/panel";
import "./style.css";

type Spec = string[][];
type Variant = Placed | { error: string };

interface Data {
  slices: Slices;
  shape: number[];
  axes: string[];
  /** By the JSON of their spec. Others come from the kernel. */
  variants: Record<string, Variant>;
}

/** An axis leaves the dimension if it is there, and otherwise becomes its innermost. */
function toggled(spec: Spec, dimension: number, axis: string): Spec {
  const without = spec.map((names) => names.filter((name) => name !== axis));
  if (!spec[dimension]?.includes(axis)) without[dimension]?.push(axis);
  return without;
}

function specText(spec: Spec): string {
  const quoted = spec.map((names) => names.map((name) => `'${name}'`));
  return `P(${quoted.map((names) => (names.length > 1 ? `(${names.join(", ")})` : (names[0] ?? "None"))).join(", ")})`;
}

export const mount: Mount<Data> = (root, host) => {
  const { slices, shape, axes, variants } = host.data;
  const panel = new PlacementPanel(slices, host.signal);
  const headline = h("b");
  const problem = h("div", { class: "problem", role: "alert" });
  const buttons = shape.map((_, dimension) =>
    axes.map((axis) =>
      h("button", {
        class: "pl-button",
        "aria-label": `Cut dimension ${dimension} along ${axis}`,
        onclick: () => host.set("spec", toggled(host.get<Spec>("spec"), dimension, axis)),
      }),
    ),
  );

  async function update(): Promise<void> {
    const spec = host.get<Spec>("spec");
    const key = JSON.stringify(spec);
    buttons.forEach((row, dimension) =>
      row.forEach((button, n) => {
        const names = spec[dimension] ?? [];
        const place = names.indexOf(axes[n]);
        button.setAttribute("aria-pressed", `${place >= 0}`);
        button.replaceChildren(axes[n], h("sub", {}, place >= 0 && names.length > 1 && place + 1));
      }),
    );
    const variant =
      variants[key] ??
      (await host.ask<Variant>({ spec }).then(
        (answer) => (variants[key] = answer.data),
        (error: Error) => ({ error: error.message }),
      ));
    if (key !== JSON.stringify(host.get("spec"))) return;
    problem.textContent = "error" in variant ? variant.error : "";
    panel.node.hidden = "error" in variant;
    headline.textContent = "error" in variant ? `${specText(spec)} cannot be shown` : variant.headline;
    if (!("error" in variant)) panel.show(variant);
  }

  const editor = buttons.map((row, n) =>
    h("span", {}, h("span", { class: "pl-muted" }, `dimension ${n} (${grouped(shape[n])})`), row),
  );
  root.classList.add("pl-framed");
  root.append(
    h("header", {}, headline),
    h("nav", { "aria-label": "PartitionSpec", hidden: !axes.length || !shape.length }, editor),
    problem,
    panel.node,
  );
  host.on("spec", update);
  host.onLive(update);
  void update();
};
