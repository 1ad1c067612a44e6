/** Colours for canvases. DOM nodes use the same ones as the `--pl-*` variables of `theme.css`. */

/** Okabe and Ito's palette, which stays distinct under the common colour blindnesses. */
export const PALETTE = {
  blue: "#0072b2",
  orange: "#e69f00",
  green: "#009e73",
  purple: "#cc79a7",
  sky: "#56b4e9",
  vermilion: "#d55e00",
  yellow: "#f0e442",
  grey: "#999999",
};
const CATEGORIES = Object.values(PALETTE);

export function categoryColor(index: number): string {
  return CATEGORIES[index % CATEGORIES.length];
}

export const rgbOf = (hex: string) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

const VIRIDIS = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];

/** A sequential scale, dark to light, for `fraction` from 0 to 1. */
export function heatRgb(fraction: number): number[] {
  const position = Math.min(1, Math.max(0, fraction || 0)) * (VIRIDIS.length - 1);
  const low = Math.min(Math.floor(position), VIRIDIS.length - 2);
  return VIRIDIS[low].map((from, n) => Math.round(from + (VIRIDIS[low + 1][n] - from) * (position - low)));
}

export function heatColor(fraction: number): string {
  return `rgb(${heatRgb(fraction).join(",")})`;
}

const VARIABLES = [
  "background",
  "panel",
  "hover",
  "text",
  "muted",
  "border",
  "accent",
  "error",
  "warning",
  "ok",
  "font",
  "mono",
] as const;

/** `font` and `mono` are font families; the other strings are colours. */
export type Theme = Record<(typeof VARIABLES)[number], string> & { dark: boolean };

const DARK_QUERY = "(prefers-color-scheme: dark)";

export function isDark(): boolean {
  const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "false";
  if (vscodeThemeKind) return !vscodeThemeKind.includes("light");
  return matchMedia(DARK_QUERY).matches;
}

export function readTheme(node: Element): Theme {
  const style = getComputedStyle(node);
  const values = VARIABLES.map((name) => [name, style.getPropertyValue(`--pl-${name}`).trim()]);
  return { ...Object.fromEntries(values), dark: isDark() };
}

/** Calls `listener` after the page changes between light and dark. */
export function onTheme(listener: () => void, signal: AbortSignal): void {
  const observer = new MutationObserver(listener);
  observer.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
  signal.addEventListener("abort", () => observer.disconnect());
  matchMedia(DARK_QUERY).addEventListener("change", listener, { signal });
}
