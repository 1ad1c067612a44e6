/** The form that edits a host, or adds one by address, by SSH alias, or from gcloud's list. */
import { h } from "../views/kit/dom";
import { call } from "./targets";

interface CloudTpu {
  name: string;
  accelerator: string;
  state: string;
  settings: Record<string, string>;
}

function field(label: string, name: string, placeholder: string, extra = {}): HTMLElement {
  return h("label", {}, label, h("input", { name, placeholder, autocomplete: "off", spellcheck: "false", ...extra }));
}

function choice(label: string, name: string, options: Record<string, string>): HTMLElement {
  const listed = Object.entries(options).map(([value, text]) => h("option", { value }, text));
  return h("label", {}, label, h("select", { name }, listed));
}

/** Edits the `saved` settings, or adds a host. Calls `done` with its name, or with null if the user cancels. */
export function hostForm(saved: Record<string, string> | null, done: (name: string | null) => void): HTMLFormElement {
  const problem = h("p", { class: "pl-tpu-error", role: "alert" });
  const aliases = h("datalist", { id: "pl-tpu-aliases" });
  const found = h("div", { class: "pl-tpu-found" });
  const input = (name: string) => form.querySelector<HTMLInputElement>(`[name=${name}]`)!;
  const report = (error: Error) => void (problem.textContent = error.message);

  const route = choice("Reach it through", "route", {
    external: "Its external address",
    internal: "Its internal address",
    iap: "Identity-Aware Proxy",
  });

  function fill(settings: Record<string, string>): void {
    for (const [key, value] of Object.entries(settings)) {
      if (input(key)) input(key).value = value;
    }
    route.hidden = !input("gcloud").value;
  }

  async function listCloud(): Promise<void> {
    problem.textContent = "";
    found.replaceChildren("Asking gcloud…");
    const query = { zone: input("zone").value, project: input("project").value };
    const tpus = await call<CloudTpu[]>("cloud-tpus", "POST", query).finally(() => found.replaceChildren());
    if (!tpus.length) found.append("No TPU VMs in this zone.");
    for (const { name, accelerator, state, settings } of tpus) {
      const label = [name, accelerator, state].filter(Boolean).join(" · ");
      found.append(h("button", { type: "button", disabled: !settings.ssh, onclick: () => fill({ name, ...settings }) }, label));
    }
  }

  async function save(): Promise<void> {
    const settings = Object.fromEntries(new FormData(form));
    delete settings.zone;
    delete settings.project;
    if (saved) delete settings.name;
    await (saved ? call(`hosts/${saved.name}`, "PUT", settings) : call("hosts", "POST", settings));
    done(input("name").value.trim().toLowerCase());
  }

  const cloud = h(
    "details",
    { hidden: true },
    h("summary", {}, "Find with gcloud"),
    field("Zone", "zone", "gcloud's default"),
    field("Project", "project", "gcloud's default"),
    h("button", { type: "button", onclick: () => listCloud().catch(report) }, "List TPU VMs"),
    found,
  );
  const form = h(
    "form",
    {
      "aria-label": saved ? "Edit a host" : "Add a host",
      onsubmit: (event) => {
        event.preventDefault();
        save().catch(report);
      },
    },
    field("Name", "name", "my-tpu", { required: true, readonly: saved !== null }),
    field("SSH destination", "ssh", "alias or user@address", { required: true, list: aliases.id }),
    h("p", { class: "pl-tpu-muted" }, "For a slice, list every worker, with commas between."),
    h("input", { type: "hidden", name: "gcloud" }),
    route,
    field("Python on the host", "python", "python3"),
    h(
      "details",
      {},
      h("summary", {}, "More settings"),
      field("Port", "port", "22"),
      field("Identity file", "identity_file", "SSH's default"),
      field("Working directory", "directory", "~"),
      field("Seconds to wait for a dropped link", "grace_seconds", "60"),
      choice("Send the notebook's modules", "send_modules", { yes: "Yes", no: "No" }),
    ),
    cloud,
    aliases,
    problem,
    h(
      "div",
      { class: "pl-tpu-buttons" },
      h("button", { type: "submit", class: "pl-tpu-primary" }, saved ? "Save" : "Add"),
      h("button", { type: "button", onclick: () => done(null) }, "Cancel"),
    ),
  );
  fill(saved ?? {});
  // An address that the user types is no longer the VM that gcloud listed.
  input("ssh").addEventListener("input", () => fill({ gcloud: "", route: "external" }));
  call<{ aliases: string[]; gcloud: boolean }>("hosts").then((offered) => {
    aliases.append(...offered.aliases.map((value) => h("option", { value })));
    cloud.hidden = !offered.gcloud || saved !== null;
  }, report);
  return form;
}
