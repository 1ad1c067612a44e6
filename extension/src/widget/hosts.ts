/** Wraps a view's `mount` as the entry points of its bundle. */
import { h, onTheme, type Mount, type Payload } from "../views/kit";
import { decode, fromBase64 } from "../views/kit/payload";
import { isDark } from "../views/kit/theme";
import { modelLink, type Model } from "./anywidget";
import { shareKeys } from "./keys";
import type { Link, Saved } from "./link";
import { Session } from "./session";

const TOO_LARGE = "This view is too large to store in a notebook. It draws while its kernel is running.";

export function hosts(kind: string, mount: Mount, css: string) {
  /** Adds the view's root to `parent`, and returns a function that draws it afresh. */
  function frame(parent: HTMLElement, session: Session, signal: AbortSignal) {
    const style = h("style", {}, css);
    let root = h("div");
    let drawing = new AbortController();
    const reflect = () => {
      root.dataset.theme = isDark() ? "dark" : "light";
      root.dataset.live = String(session.live);
    };
    parent.append(style, root);
    onTheme(reflect, signal);
    session.onLive(reflect, signal);
    signal.addEventListener("abort", () => {
      drawing.abort();
      root.remove();
      style.remove();
    });

    return async (content: Promise<Payload> | string): Promise<void> => {
      const payload = await Promise.resolve(content).catch((error: Error) => error);
      if (signal.aborted) return;
      drawing.abort();
      drawing = new AbortController();
      const previous = root;
      root = h("div", { class: `pl-view pl-${kind}` });
      shareKeys(root, drawing.signal);
      previous.replaceWith(root);
      reflect();
      try {
        if (payload instanceof Error) throw payload;
        if (typeof payload === "string") return root.append(h("p", { class: "pl-muted" }, payload));
        const { signal } = drawing;
        mount(root, {
          ...payload,
          signal,
          get live() {
            return session.live;
          },
          onLive: (listener) => session.onLive(listener, signal),
          ask: (request) => session.ask(request),
          get: (name) => session.get(name),
          set: (name, value) => session.set(name, value),
          on: (name, listener) => session.on(name, listener, signal),
        });
        root.dataset.ready = "true";
      } catch (error) {
        console.error(error);
        root.replaceChildren(h("div", { class: "pl-failure", role: "alert" }, (error as Error).message));
      }
    };
  }

  /** Notebook output and HTML files. */
  async function showSaved(parent: HTMLElement, saved: Saved, link: Link | null, signal: AbortSignal) {
    const session = new Session({ ...saved.state }, link, signal);
    const draw = frame(parent, session, signal);
    await draw(saved.payload === null ? TOO_LARGE : (async () => decode(fromBase64(saved.payload!)))());
    let complete = saved.complete;
    const fetchRest = async () => {
      if (complete || !session.live) return;
      const payload = await session.ask(null).catch(() => null);
      complete = payload !== null;
      if (payload) await draw(Promise.resolve(payload));
    };
    session.onLive(fetchRest, signal);
    void fetchRest();
  }

  /** anywidget. */
  function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
    const removal = new AbortController();
    const state = model.get<string[]>("_state_names").map((name) => [name, model.get(name)]);
    const session = new Session(Object.fromEntries(state), modelLink(model), removal.signal);
    el.classList.add("pl-widget");
    void frame(el, session, removal.signal)(decode(model.get<DataView>("_payload")));
    return () => removal.abort();
  }

  return { showSaved, render };
}
