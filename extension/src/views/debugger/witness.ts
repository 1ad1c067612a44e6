/** A race's witness: a debugger of its own, and its outputs beside those of the run. */
import { grouped, h, type Child, type Host } from "../kit";
import type { Data } from "./data";
import { NOT_FINITE, heatPicture, pixels } from "./heat";
import { finiteRange } from "./values";

type State = Record<string, unknown>;

/** Asks for a finding's witness. Its cursor and selection are its own, and the kernel is not told. */
export async function witnessHost(host: Host<Data>, witness: number, signal: AbortSignal): Promise<Host<Data>> {
  const payload = await host.ask<Data & { state: State }>({ witness });
  const [{ state }, events] = [payload.data, new EventTarget()];
  return {
    ...payload,
    signal,
    get live() {
      return host.live;
    },
    onLive: (listener) => host.onLive((live) => signal.aborted || listener(live)),
    ask: (request) => host.ask({ witness, request }),
    get: <Value>(name: string) => state[name] as Value,
    set(name, value) {
      if (JSON.stringify(state[name]) === JSON.stringify(value)) return;
      state[name] = value;
      events.dispatchEvent(new Event(name));
    },
    on: <Value>(name: string, listener: (value: Value) => void) =>
      events.addEventListener(name, () => listener(state[name] as Value), { signal }),
  };
}

export function outcomePictures({ data, arrays, shapes }: Host<Data>): Child {
  return (data.outcomes ?? []).map(({ name, changed, size }, n) => {
    const [usual, witness, differs] = ["usual", "witness", "changed"].map((key) => arrays[`${key}.${n}`]);
    const [rows, columns] = shapes[`changed.${n}`];
    const range = usual && finiteRange([...usual, ...witness]);
    const figure = (picture: Child, caption: string) => h("figure", {}, picture, h("figcaption", {}, caption));
    return h(
      "div",
      { class: "outcome" },
      usual && figure(heatPicture(usual, [rows, columns], range), `${name} of the run`),
      usual && figure(heatPicture(witness, [rows, columns], range), "in this order"),
      figure(
        pixels(rows, columns, (cell) => (differs[cell] ? NOT_FINITE : null)),
        `${grouped(changed)} of ${grouped(size)} differ`,
      ),
    );
  });
}
