/** What the sidebar, the launcher and the command palette can do. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, showDialog, showErrorMessage } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";
import { h, type Child } from "../views/kit/dom";
import { busyText, smallestSet } from "./holders";
import { call, type Target, type Targets } from "./targets";

/** Enter cancels, since each of these loses something or changes another machine. */
async function confirm(title: string, label: string, ...content: Child[]): Promise<boolean> {
  const body = new Widget({ node: h("div", { class: "pl-tpu-question" }, content) });
  const buttons = [Dialog.cancelButton(), Dialog.warnButton({ label })];
  return (await showDialog({ title, body, buttons, defaultButton: 0 })).button.accept;
}

export class Actions {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly targets: Targets,
    private readonly notebooks: INotebookTracker,
    private readonly files: IDefaultFileBrowser | null,
  ) {}

  /** Runs an action, shows its failure, and then brings the list up to date. */
  async attempt<Result>(title: string, action: () => Promise<Result>): Promise<Result | void> {
    const result = await action().catch((error: Error) => showErrorMessage(title, error.message));
    await this.targets.refresh();
    return result;
  }

  /** The kernel starts before the notebook opens, so that a failure leaves no file behind. */
  open(target: Target, folder = this.files?.model.path ?? ""): Promise<NotebookPanel | void> {
    return this.targets.working(target, "Starting…", async () => {
      if (!(await this.prepare(target))) return;
      const { contents, sessions } = this.app.serviceManager;
      const { path } = await contents.newUntitled({ path: folder, type: "notebook" });
      const kernel = { name: target.kernel };
      try {
        (await sessions.startNew({ path, name: PathExt.basename(path), type: "notebook", kernel })).dispose();
      } catch (error) {
        await contents.delete(path);
        throw error;
      }
      const notebook: NotebookPanel = await this.app.commands.execute("docmanager:open", { path, factory: "Notebook", kernel });
      notebook.isUntitled = true;
      return notebook;
    });
  }

  move(target: Target): Promise<void> {
    const notebook = this.notebooks.currentWidget;
    return this.targets.working(target, "Starting…", async () => {
      if (!notebook) return;
      const own = notebook.sessionContext.session?.kernel?.id;
      const question = `Move ${notebook.context.path} to ${target.title}?`;
      if (own && !(await confirm(question, "Move", "Its kernel ends, even in the middle of a cell. Its variables are lost."))) return;
      if (await this.prepare(target, own)) await notebook.sessionContext.changeKernel({ name: target.kernel });
    });
  }

  async shutDown(kernelId: string): Promise<void> {
    await this.targets.refresh(); // Its notebook may have been renamed since the panel was drawn.
    const holder = this.targets.overview?.chips.find((chip) => chip.holder?.kernel_id === kernelId)?.holder;
    if (holder && (await confirm(`Shut down ${holder.text}?`, "Shut down", "That frees its chips. Its variables are lost."))) {
      await this.endKernel(kernelId);
    }
  }

  async remove(target: Target): Promise<void> {
    const effect = "It leaves this list. The machine is not touched, and kernels there run on, but cannot be restarted.";
    if (await confirm(`Remove ${target.host}?`, "Remove", effect)) await this.targets.remove(target.host);
  }

  async check(target: Target): Promise<void> {
    await this.targets.working(target, "Checking…", () => this.targets.check(target.host));
  }

  async install(target: Target): Promise<void> {
    const { script, workers } = await call<{ script: string; workers: string[] }>(`hosts/${target.host}/install`);
    const plan = [h("p", {}, `This will run on ${workers.join(", ")}:`), h("pre", {}, script)];
    if (await confirm(`Install Pallas Lab on ${target.host}?`, "Install", plan)) {
      const text = "Installing. This can take a few minutes.";
      await this.targets.working(target, text, () => this.targets.check(target.host, "install"));
    }
  }

  async tutorials(): Promise<void> {
    const { path } = await call<{ path: string }>("tutorials", "POST");
    await this.app.commands.execute("docmanager:open", { path });
  }

  /**
   * Whether a kernel can start on `target`. If not, the user has been told why.
   * The user has already agreed to end the kernel `leaving`.
   */
  private async prepare(target: Target, leaving?: string): Promise<boolean> {
    if (target.host) {
      const isReady = await this.targets.check(target.host);
      if (!isReady) await this.app.commands.execute("pallas-lab:show");
      return isReady;
    }
    await this.targets.refresh();
    const { chips } = this.targets.overview!;
    const holders = smallestSet(target, chips, leaving);
    const title = "These chips are busy";
    if (!holders) {
      const body = `${busyText(chips)} Shutting down this server's kernels would not free enough.`;
      await showDialog({ title, body, buttons: [Dialog.cancelButton({ label: "Close" })] });
      return false;
    }
    const others = holders.filter((holder) => holder.kernel_id !== leaving);
    if (others.length) {
      const offer = `To make room, shut down ${others.map((holder) => holder.text).join(" and ")}?`;
      const loss = `${others.length > 1 ? "Their" : "Its"} variables are lost.`;
      if (!(await confirm(title, "Shut down", h("p", {}, busyText(chips)), h("p", {}, `${offer} ${loss}`)))) return false;
    }
    // Jupyter starts the new kernel before it ends the old, so a notebook could block itself.
    await Promise.all(holders.map((holder) => this.endKernel(holder.kernel_id!)));
    return true;
  }

  /** Goes through the kernel's notebook or session if it has one, so that neither goes stale. */
  private async endKernel(id: string): Promise<void> {
    const notebook = this.notebooks.find((each) => each.sessionContext.session?.kernel?.id === id);
    if (notebook) return notebook.sessionContext.shutdown();
    const { sessions, kernels } = this.app.serviceManager;
    await sessions.refreshRunning();
    const session = [...sessions.running()].find((each) => each.kernel?.id === id);
    await (session ? sessions.shutdown(session.id) : kernels.shutdown(id));
  }
}
