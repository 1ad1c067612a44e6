/** Divides the keyboard between a view and the notebook around it. */

const EDITS_TEXT = /^([acvxyz]|Arrow.*|Backspace)$/i;

/**
 * Keeps plain keys from JupyterLab, to which a stray X would mean "cut this cell". It gets those
 * that no view uses, and Escape hands the focus back to the cell.
 */
export function shareKeys(root: HTMLElement, signal: AbortSignal): void {
  const share = ({ target, key, ctrlKey, metaKey, altKey, shiftKey }: KeyboardEvent) => {
    if (!(target instanceof Element) || !root.contains(target)) return;
    const isChord = (ctrlKey || metaKey || altKey) && !(target.matches("input") && EDITS_TEXT.test(key));
    const leaves = key === "Escape" || (key === "Enter" && (isChord || shiftKey));
    // The notebook's shortcuts match the focused element itself, so a mark on `root` is not seen.
    target.toggleAttribute("data-lm-suppress-shortcuts", !isChord && !leaves);
    if (leaves) root.closest<HTMLElement>(".jp-Cell")?.focus({ preventScroll: true });
  };
  window.addEventListener("keydown", share, { capture: true, signal });
}
