/** One semaphore's row: its stalls, its value over them, and a mark for each signal and wait. */
import { across } from "./bars";
import { fillOf } from "./colors";
import { WAIT, clamp, countWhile } from "./data";
import type { Model } from "./model";
import type { Frame } from "./sheet";

export const ROW = 20;
const PLOT = 13;
const SPIKE = 2;
const PIXELS_PER_MARK = 5;

interface Series {
  semaphore: number;
  /** In the order of their ends. */
  rows: number[];
  peak: number;
}

/** Fills each column of pixels up to its height, with one rectangle for each run of equal ones. */
function fillColumns({ context }: Frame, heights: Uint8Array, floor: number): void {
  for (let from = 0, n = 1; n <= heights.length; n++) {
    if (heights[n] === heights[from]) continue;
    if (heights[from]) context.fillRect(from, floor - heights[from], n - from, heights[from]);
    from = n;
  }
}

function mark({ context, x }: Frame, timeNs: number, base: number, size: number): void {
  const middle = Math.round(x(timeNs)) + 0.5;
  context.beginPath();
  context.moveTo(middle - size, base);
  context.lineTo(middle + size, base);
  context.lineTo(middle, base + 1.5 * size);
  context.fill();
}

export function paintSemaphore(
  frame: Frame,
  { data, tables, item }: Model,
  { semaphore, rows, peak }: Series,
  top: number,
): void {
  const { context, theme, x, startNs, endNs, nsPerPixel, width } = frame;
  const { start_ns, end_ns, operation, value } = tables.semaphores;
  const [first, last] = [startNs - 4 * nsPerPixel, endNs + 4 * nsPerPixel].map((edge) =>
    countWhile(rows.length, (n) => end_ns[rows[n]] <= edge),
  );
  const column = (timeNs: number) => clamp(Math.round(x(timeNs)), 0, width);
  const height = (amount: number) => (amount > 0 ? Math.max(2, Math.round((PLOT * amount) / peak)) : 0);
  // `peaks` holds what a semaphore reached for less than a pixel's worth of time.
  const [stalls, peaks, levels] = [0, 1, 2].map(() => new Uint8Array(width));
  const stall = (row: number) =>
    end_ns[row] > start_ns[row] && stalls.fill(ROW - 5, column(start_ns[row]), column(end_ns[row]) + 1);

  let [left, level] = [0, height(value[rows[first - 1]])];
  for (let n = first; n < last; n++) {
    const [row, right] = [rows[n], column(end_ns[rows[n]])];
    if (right > left) levels.fill(level, left, right);
    left = right;
    level = height(value[row]);
    for (let at = Math.max(0, left - SPIKE); at <= left; at++) peaks[at] = Math.max(peaks[at], level);
    if (operation[row] === WAIT) stall(row);
  }
  levels.fill(level, left);
  let pending = last;
  while (pending < rows.length && operation[rows[pending]] !== WAIT) pending++;
  if (start_ns[rows[pending]] < endNs) stall(rows[pending]);

  context.fillStyle = fillOf("peer wait", theme.dark);
  fillColumns(frame, stalls, top + ROW - 2);
  context.fillStyle = fillOf("blocked", theme.dark);
  for (const one of data.blocked.filter((each) => each.semaphore === semaphore && each.start_ns < endNs)) {
    const [from, length] = across(frame, one.start_ns, endNs);
    context.fillRect(from, top + 3, length, ROW - 5);
  }
  context.fillStyle = theme.accent;
  context.globalAlpha = 0.7;
  fillColumns(frame, peaks, top + ROW - 3);
  context.globalAlpha = 1;
  fillColumns(frame, levels, top + ROW - 3);

  for (const row of last - first < width / PIXELS_PER_MARK ? rows.slice(first, last) : []) {
    const [waits, selected] = [operation[row] === WAIT, item?.table === "semaphores" && item.row === row];
    const size = selected ? 5 : 3.5;
    context.fillStyle = selected ? theme.error : waits ? theme.text : theme.ok;
    mark(frame, end_ns[row], waits ? top + 2 : top + ROW - 1, waits ? size : -size);
  }
}
