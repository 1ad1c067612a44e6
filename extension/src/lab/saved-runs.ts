/** Opens a saved run (`.plrun`) in the debugger, with no kernel. */
import { ILayoutRestorer, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { WidgetTracker } from "@jupyterlab/apputils";
import { URLExt } from "@jupyterlab/coreutils";
import { ABCWidgetFactory, Base64ModelFactory, DocumentWidget, type DocumentRegistry } from "@jupyterlab/docregistry";
import type { Contents } from "@jupyterlab/services";
import { bugIcon } from "@jupyterlab/ui-components";
import { Poll } from "@lumino/polling";
import { Widget } from "@lumino/widgets";
import { h } from "../views/kit/dom";
import type { Saved } from "../widget/link";
import { loadView } from "./outputs";
import { request } from "./server";

const NAME = "pallas-lab-run";
const FACTORY = "Pallas Debugger";
const WATCH_MS = 2000;

/** With no format, JupyterLab does not download the file, which may hold a gigabyte of outputs. */
class UnreadModelFactory extends Base64ModelFactory {
  override get name(): string {
    return NAME;
  }

  override get fileFormat(): Contents.FileFormat {
    return null;
  }
}

class RunView extends Widget {
  private removal = new AbortController();
  private version = "";
  private readonly watch = new Poll({
    factory: () => this.loadIfChanged(),
    frequency: { interval: WATCH_MS, backoff: false },
  });

  constructor(
    private readonly context: DocumentRegistry.Context,
    private readonly contents: Contents.IManager,
  ) {
    super({ node: h("div", { class: "pl-saved-run", style: { overflow: "auto", padding: "8px" } }) });
    context.model.readOnly = true;
  }

  /** JupyterLab hears of no change that it did not make itself, so the file is watched. */
  private async loadIfChanged(): Promise<void> {
    if (!this.isVisible) return;
    const { last_modified, size } = await this.contents.get(this.context.path, { content: false });
    if (this.version !== (this.version = `${last_modified} ${size}`)) await this.load();
  }

  protected override onAfterShow(): void {
    void this.watch.refresh();
  }

  protected override onAfterAttach(): void {
    void this.watch.refresh();
  }

  private async load(): Promise<void> {
    this.removal.abort();
    const { signal } = (this.removal = new AbortController());
    this.node.replaceChildren(h("p", {}, "Reading the run…"));
    try {
      const saved: Saved = await (await request(`runs/${URLExt.encodeParts(this.context.localPath)}`)).json();
      const view = await loadView(saved.kind);
      if (signal.aborted) return;
      this.node.replaceChildren();
      await view.showSaved(this.node, saved, null, signal);
    } catch (error) {
      if (!signal.aborted) this.node.replaceChildren(h("p", { role: "alert" }, (error as Error).message));
    }
  }

  override dispose(): void {
    this.watch.dispose();
    this.removal.abort();
    super.dispose();
  }
}

class RunFactory extends ABCWidgetFactory<DocumentWidget> {
  constructor(private readonly contents: Contents.IManager) {
    super({ name: FACTORY, modelName: NAME, fileTypes: [NAME], defaultFor: [NAME], readOnly: true });
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
    const widget = new DocumentWidget({ context, content: new RunView(context, this.contents) });
    widget.title.icon = bugIcon;
    return widget;
  }
}

export const savedRuns: JupyterFrontEndPlugin<void> = {
  id: "pallas-lab:saved-runs",
  description: "Opens saved Pallas Lab runs in the debugger.",
  autoStart: true,
  optional: [ILayoutRestorer],
  activate({ docRegistry, serviceManager }, restorer: ILayoutRestorer | null) {
    const factory = new RunFactory(serviceManager.contents);
    const tracker = new WidgetTracker<DocumentWidget>({ namespace: NAME });
    docRegistry.addFileType({
      name: NAME,
      displayName: "Pallas Lab run",
      extensions: [".plrun"],
      fileFormat: "base64",
      icon: bugIcon,
    });
    docRegistry.addModelFactory(new UnreadModelFactory());
    docRegistry.addWidgetFactory(factory);
    factory.widgetCreated.connect((_, widget) => {
      widget.context.pathChanged.connect(() => void tracker.save(widget));
      void tracker.add(widget);
    });
    void restorer?.restore(tracker, {
      command: "docmanager:open",
      args: ({ context }) => ({ path: context.path, factory: FACTORY }),
      name: ({ context }) => context.path,
    });
  },
};
