/** Adds the TPU sidebar, its commands, two launcher cards and the status bar's target. */
import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { LabIcon } from "@jupyterlab/ui-components";
import { Actions } from "./actions";
import chip from "./chip.svg";
import { Sidebar } from "./sidebar";
import { Status } from "./status";
import { Targets } from "./targets";

const icon = new LabIcon({ name: "pallas-lab:chip", svgstr: chip });

function cardIcon(path: string): string {
  const style = 'fill="none" stroke="#2b8cc4" stroke-width="1.6" stroke-linecap="round" stroke-linejoin="round"';
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24"><path ${style} d="${path}"/></svg>`;
  return `data:image/svg+xml,${encodeURIComponent(svg)}`;
}

const CARDS = {
  "pallas-lab:tutorials": cardIcon("M12 6c-2-2-6-2-9-1v14c3-1 7-1 9 1 2-2 6-2 9-1V5c-3-1-7-1-9 1v14"),
  "pallas-lab:add-host": cardIcon("M5 5h14v14H5zM12 9v6M9 12h6M9 2v3m6-3v3M9 19v3m6-3v3M2 9h3m-3 6h3m14-6h3m-3 6h3"),
};

/**
 * A launcher card makes its file first, and finds out afterwards that the chips are busy. JupyterLab
 * has no hook before a command, so this takes over the cards of our kernels where they call it.
 */
function takeOverCards({ commands }: JupyterFrontEnd, targets: Targets, actions: Actions): void {
  const execute = commands.execute.bind(commands);
  commands.execute = (id, args) => {
    const target = id === "notebook:create-new" && targets.overview?.targets.find((each) => each.kernel === args?.kernelName);
    if (!target || target.kind === "simulator") return execute(id, args);
    return actions.attempt("New notebook failed", () => actions.open(target, args?.cwd as string | undefined));
  };
}

export const launching: JupyterFrontEndPlugin<void> = {
  id: "pallas-lab:launching",
  description: "Opens notebooks on the simulator, on this machine's TPU chips and on remote hosts.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [IDefaultFileBrowser, ILauncher, IStatusBar, ICommandPalette, ILayoutRestorer],
  activate(
    app,
    notebooks: INotebookTracker,
    files: IDefaultFileBrowser | null,
    launcher: ILauncher | null,
    statusBar: IStatusBar | null,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
  ) {
    const targets = new Targets(app.serviceManager.kernelspecs);
    const actions = new Actions(app, targets, notebooks, files);
    const sidebar = new Sidebar(targets, actions, notebooks);
    sidebar.title.icon = icon;
    sidebar.title.caption = "TPUs";
    app.shell.add(sidebar, "left", { rank: 150 });
    restorer?.add(sidebar, sidebar.id);
    const show = () => app.shell.activateById(sidebar.id);

    app.commands.addCommand("pallas-lab:show", { label: "Show TPUs", execute: show });
    app.commands.addCommand("pallas-lab:tutorials", {
      label: "Pallas tutorials",
      execute: () => actions.attempt("Cannot open the tutorials", () => actions.tutorials()),
    });
    app.commands.addCommand("pallas-lab:add-host", {
      label: "Add a TPU host",
      execute() {
        show();
        return sidebar.editHost();
      },
    });
    for (const command of ["pallas-lab:show", ...Object.keys(CARDS)]) {
      palette?.addItem({ command, category: "Pallas Lab" });
    }
    // Each target is a kernel spec, so it has a card in this first row already. A category of our
    // own would come last, below the fold.
    for (const [command, kernelIconUrl] of Object.entries(CARDS)) {
      launcher?.add({ command, category: "Notebook", rank: Infinity, kernelIconUrl });
    }

    takeOverCards(app, targets, actions);

    const status = new Status(targets, notebooks, show);
    statusBar?.registerStatusItem("pallas-lab:target", {
      item: status,
      align: "left",
      rank: 2,
      isActive: () => notebooks.currentWidget !== null && notebooks.currentWidget === app.shell.currentWidget,
    });

    function describe(): void {
      status.draw();
      sidebar.draw();
    }

    targets.changed.connect(describe);
    notebooks.currentChanged.connect(describe);
    notebooks.widgetAdded.connect((_, notebook) => {
      notebook.sessionContext.kernelChanged.connect(() => {
        describe();
        void targets.refresh();
      });
      notebook.sessionContext.connectionStatusChanged.connect(() => void targets.refresh());
      notebook.context.pathChanged.connect(() => void targets.refresh());
    });
    void targets.refresh();
  },
};
