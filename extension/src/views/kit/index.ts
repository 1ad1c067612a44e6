/** What every view shares. A view exports `mount: Mount<Data>` from its `index.ts`. */
export { Surface } from "./canvas";
export { button, h, onResize, reveal, svg, uniqueId, type Child } from "./dom";
export { grouped, listText, plural, sizeText, sliceText, timeText } from "./format";
export type { Host, Mount } from "./host";
export type { Column, Payload } from "./payload";
export { PALETTE, categoryColor, heatColor, heatRgb, onTheme, rgbOf, type Theme } from "./theme";
export { ChipMap, arrowHead, pointAlong, strokePath, type Chips, type Path, type Point } from "./chips";
