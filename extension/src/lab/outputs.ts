/** Draws views in cell outputs, from what the notebook stores, with or without their kernel. */
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { MainAreaWidget, type ISessionContext } from "@jupyterlab/apputils";
import { IRenderMimeRegistry, type IRenderMime } from "@jupyterlab/rendermime";
import { bugIcon } from "@jupyterlab/ui-components";
import { Widget } from "@lumino/widgets";
import { h } from "../views/kit/dom";
import type { Saved, ViewModule } from "../widget/link";
import { kernelLink } from "./kernel-link";
import { request } from "./server";

const MIME_TYPE = "application/vnd.pallas-lab.view.v1+json";
const modules = new Map<string, Promise<ViewModule>>();

/** Code comes from the installed package, never from the notebook, so untrusted ones draw too. */
export function loadView(kind: string): Promise<ViewModule> {
  if (!/^[a-z][a-z0-9_-]*$/.test(kind)) return Promise.reject(new Error("unknown kind of view"));
  if (!modules.has(kind)) {
    const loading = request(`views/${kind}`).then(async (response) => {
      const url = URL.createObjectURL(new Blob([await response.text()], { type: "text/javascript" }));
      return import(/* webpackIgnore: true */ url).finally(() => URL.revokeObjectURL(url));
    });
    loading.catch(() => modules.delete(kind));
    modules.set(kind, loading);
  }
  return modules.get(kind)!;
}

/** The session of the notebook or console that holds `node`, once `node` is in one. */
function owner(app: JupyterFrontEnd, node: HTMLElement, signal: AbortSignal): Promise<ISessionContext> {
  return new Promise((resolve) => {
    const look = () => {
      for (const widget of app.shell.widgets("main")) {
        const { sessionContext } = widget as { sessionContext?: ISessionContext };
        if (sessionContext && widget.node.contains(node)) {
          observer.disconnect();
          resolve(sessionContext);
        }
      }
    };
    const observer = new IntersectionObserver(look);
    observer.observe(node);
    signal.addEventListener("abort", () => observer.disconnect());
  });
}

class ViewOutput extends Widget implements IRenderMime.IRenderer {
  private removal = new AbortController();

  /** A view in a panel of its own is given its `session`; one in a cell finds it. */
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly session?: Promise<ISessionContext>,
  ) {
    super();
    this.toggleClass("pl-dockable", !session);
  }

  private dock(model: IRenderMime.IMimeModel, label: string): void {
    const notebook = [...this.app.shell.widgets("main")].find((widget) => widget.node.contains(this.node));
    const { sessionContext } = (notebook ?? {}) as { sessionContext?: ISessionContext };
    const content = new ViewOutput(this.app, new Promise((resolve) => sessionContext && resolve(sessionContext)));
    Object.assign(content.node.style, { overflow: "auto", padding: "8px" });
    content.addClass("pl-docked");
    const panel = new MainAreaWidget({ content });
    Object.assign(panel.title, { label, icon: bugIcon });
    this.app.shell.add(panel, "main", { mode: "split-right", ref: notebook?.id });
    void content.renderModel(model);
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.removal.abort();
    const { signal } = (this.removal = new AbortController());
    const saved = model.data[MIME_TYPE] as unknown as Saved;
    this.node.replaceChildren();
    try {
      const view = await loadView(saved.kind);
      if (signal.aborted) return;
      const link = saved.model_id
        ? kernelLink(saved.model_id, this.session ?? owner(this.app, this.node, signal))
        : null;
      this.node.addEventListener("pallas-lab:dock", (event) => this.dock(model, (event as CustomEvent).detail), {
        signal,
      });
      await view.showSaved(this.node, saved, link, signal);
      if (saved.payload === null) this.showPicture(model);
    } catch (error) {
      this.node.append(h("p", {}, `Pallas Lab cannot draw this view: ${(error as Error).message}`));
      this.showPicture(model);
    }
  }

  private showPicture({ data }: IRenderMime.IMimeModel): void {
    const text = String(data["text/plain"] ?? "");
    const picture = data["image/png"]
      ? h("img", { src: `data:image/png;base64,${data["image/png"]}`, alt: text, style: { maxWidth: "100%" } })
      : h("pre", {}, text);
    picture.className = "pl-stand-in";
    this.node.append(h("style", {}, ".pl-view[data-ready] ~ .pl-stand-in { display: none }"), picture);
  }

  override dispose(): void {
    this.removal.abort();
    super.dispose();
  }
}

export const outputs: JupyterFrontEndPlugin<void> = {
  id: "pallas-lab:outputs",
  description: "Draws Pallas Lab's views in cell outputs.",
  autoStart: true,
  requires: [IRenderMimeRegistry],
  activate(app, registry: IRenderMimeRegistry) {
    // The lowest rank wins, and the widget manager's is -10.
    registry.addFactory({ safe: true, mimeTypes: [MIME_TYPE], createRenderer: () => new ViewOutput(app) }, -20);
  },
};
