/** Numbers as people read them, in the same words as `pallas_lab/text.py`. */

export const grouped = (value: number) => Math.round(value).toLocaleString("en-US");

export function plural(count: number, noun: string): string {
  if (count === 1) return `1 ${noun}`;
  if (/[^aeiou]y$/.test(noun)) return `${grouped(count)} ${noun.slice(0, -1)}ies`;
  return `${grouped(count)} ${noun}${/(s|ch)$/.test(noun) ? "es" : "s"}`;
}

function scaled(value: number, step: number, units: string[]): string {
  let unit = 0;
  for (; Math.abs(value) >= step && unit < units.length - 1; unit++) value /= step;
  return `${Math.abs(value) >= 100 ? grouped(value) : Number(value.toPrecision(3))} ${units[unit]}`;
}

export function sizeText(sizeBytes: number): string {
  return scaled(sizeBytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
}

/** Takes nanoseconds, the unit of traces. */
export function timeText(timeNs: number): string {
  return scaled(timeNs, 1000, ["ns", "µs", "ms", "s"]);
}

/** `a, b, c and 5 more` */
export function listText(names: (string | number)[], most: number): string {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");
}

/** A start and a stop for each axis, as `[1, 0:8]`. A box that covers the shape reads as `whole`. */
export function sliceText(box: ArrayLike<number>, shape: number[], whole = "[...]"): string {
  const parts = shape.map((size, axis) => {
    const [start, stop] = [box[2 * axis], box[2 * axis + 1]];
    return stop - start === size ? ":" : stop === start + 1 ? `${start}` : `${start}:${stop}`;
  });
  while (parts.at(-1) === ":") parts.pop();
  return parts.length ? `[${parts.join(", ")}]` : whole;
}
