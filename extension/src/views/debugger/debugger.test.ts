import { expect, test } from "vitest";
import { cover, sampleGrid } from "./grid";
import { passes } from "./lanes";
import { holds, rowsText } from "./scattered";
import { Track, pack } from "./tracks";
import { numberText } from "./values";
import { instantText } from "./wording";

const column = (...values: number[]) => Float64Array.from(values);

test.each([
  ["x=3", "x=0-3", true],
  ["x=30", "x=3", false],
  ["x=7", "0-3, 7", true],
  ["x=1, y=2", "x=0,1 y=2", true],
  ["x=1, y=2", "x=1 y=0", false],
  ["x=1 core 1", "core 0", false],
  ["core 1", "1", true],
  ["x=1", "", true],
  ["x=1", "z=1", false],
  ["x=60", "x>60", false],
  ["x=61", "x > 60", true],
  ["x=63", "x>=60 x<63", false],
  ["x=2", "x != 2", false],
  ["x=0 SparseCore 1 subcore 12", "subcore>=8, SparseCore 1", true],
])("%s with the filter %s", (name, filter, shown) => {
  expect(passes(name, filter)).toBe(shown);
});

test("overlapping intervals get lines of their own, up to a limit", () => {
  const [starts, ends] = [column(0, 1, 2, 5), column(5, 9, 9, 6)];
  expect(pack([0, 1, 2, 3], starts, ends, 3)).toEqual([[0, 3], [1], [2]]);
  expect(pack([0, 1, 2, 3], starts, ends, 2)).toEqual([
    [0, 3],
    [1, 2],
  ]);
});

test("a track finds a long bar under later short ones, and counts overlapping time once", () => {
  const track = new Track("", "dmas", [0, 1, 2], column(0, 1, 20), column(10, 2, 24), (row) =>
    row < 2 ? "local DMA" : "remote DMA",
  );
  expect([5, 15, 21].map((timeNs) => track.at(timeNs))).toEqual([0, -1, 2]);
  expect(track.at(19, 2)).toBe(2);
  expect([7, 30].map((timeNs) => track.covered(0, timeNs))).toEqual([7, 10]);
  expect([15, 23].map((timeNs) => track.covered(1, timeNs))).toEqual([0, 3]);
});

test("a box meets a sampled plane where its elements are", () => {
  const grid = sampleGrid([2, 4, 8], [4, 4]);
  expect([grid.leading, grid.columns]).toEqual([
    [
      [0, 0],
      [0, 2],
      [1, 0],
      [1, 2],
    ],
    [0, 2, 4, 6],
  ]);
  expect(cover(grid, [0, 2, 1, 4, 3, 7])).toEqual({
    rows: [1, 3],
    boxRows: [1, 4],
    columns: [2, 3],
    boxColumns: [1, 3],
  });
  expect(cover(sampleGrid([], [4, 4]), [])).toEqual({ rows: [0], boxRows: [0], columns: [0], boxColumns: [0] });
});

test("a time has as many digits as the zoom can tell apart", () => {
  expect([instantText(1234.5, 100), instantText(1234.5, 0.5), instantText(0, 500, 2000)]).toEqual([
    "1.2 µs",
    "1.2345 µs",
    "0.0 µs",
  ]);
});

test("a number reads back as itself", () => {
  const numbers = [12345.5, Math.fround(0.1), Math.fround(1 / 3), 0.1, 2 ** 31 - 1, 2 ** 30, NaN, -Infinity];
  expect(numbers.map(numberText).join(" ")).toBe("12345.5 0.1 0.33333334 0.1 2147483647 1073741824 NaN -Infinity");
});

test("scattered cells are listed by row", () => {
  const runs = { region: 0, length: 8, starts: [24, 56, 64, 72] };
  expect(rowsText(runs, [16, 8])).toBe("3, 7:10");
  expect([23, 24, 31, 32, 79].map((position) => holds(runs, position))).toEqual([false, true, true, false, true]);
});
