/** An array as a plane, whose rows are all its leading axes, and a sample of that plane. */
import { countWhile } from "./data";

export interface Grid {
  shape: number[];
  rows: number[];
  columns: number[];
  /** For each of `rows`, its index on the leading axes. */
  leading: number[][];
}

/** Where a box meets a grid: positions in the grid, and the same places counted within the box. */
export interface Cover {
  rows: number[];
  columns: number[];
  boxRows: number[];
  boxColumns: number[];
}

export type Extent = [start: number, stop: number];

export function planeOf(shape: number[]): [rows: number, columns: number] {
  return [shape.slice(0, -1).reduce((a, b) => a * b, 1), shape.at(-1) ?? 1];
}

export function boxShape(box: number[]): number[] {
  return Array.from({ length: box.length >> 1 }, (_, axis) => box[2 * axis + 1] - box[2 * axis]);
}

function spread([start, stop]: Extent, most: number): number[] {
  const count = Math.min(stop - start, most);
  return Array.from({ length: count }, (_, n) => start + Math.floor((n * (stop - start)) / count));
}

export function sampleGrid(shape: number[], most: [number, number], extents?: [Extent, Extent]): Grid {
  const [rows, columns] = planeOf(shape).map((size, axis) => spread(extents?.[axis] ?? [0, size], most[axis]));
  const leading = rows.map((row) => {
    const index = shape.slice(0, -1);
    for (let axis = index.length - 1; axis >= 0; axis--)
      [index[axis], row] = [row % shape[axis], Math.floor(row / shape[axis])];
    return index;
  });
  return { shape, rows, columns, leading };
}

export function cover({ shape, rows, leading, columns }: Grid, box: number[]): Cover {
  const found: Cover = { rows: [], columns: [], boxRows: [], boxColumns: [] };
  const corner = (end: number) =>
    shape.slice(0, -1).reduce((row, size, axis) => row * size + box[2 * axis + end] - end, 0);
  const [top, bottom] = [corner(0), corner(1)];
  for (let n = countWhile(rows.length, (each) => rows[each] < top); rows[n] <= bottom; n++) {
    const index = leading[n];
    if (!index.every((at, axis) => at >= box[2 * axis] && at < box[2 * axis + 1])) continue;
    found.rows.push(n);
    found.boxRows.push(
      index.reduce((row, at, axis) => row * (box[2 * axis + 1] - box[2 * axis]) + at - box[2 * axis], 0),
    );
  }
  const [start, stop] = shape.length ? box.slice(2 * shape.length - 2) : [0, 1];
  for (const [n, column] of found.rows.length ? columns.entries() : []) {
    if (column < start || column >= stop) continue;
    found.columns.push(n);
    found.boxColumns.push(column - start);
  }
  return found;
}

/** Calls `visit` with each covered cell of the grid, and its position among those covered. */
export function eachCell(grid: Grid, { rows, columns }: Cover, visit: (cell: number, position: number) => void): void {
  let position = 0;
  for (const row of rows) for (const column of columns) visit(row * grid.columns.length + column, position++);
}

/** Where a cell of the grid lies in the flattened array. */
export function flatPosition({ shape, rows, columns }: Grid, cell: number): number {
  return rows[Math.floor(cell / columns.length)] * (shape.at(-1) ?? 1) + columns[cell % columns.length];
}
