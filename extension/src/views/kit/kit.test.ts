import { expect, test } from "vitest";
import { plural, sizeText, sliceText, timeText } from "./format";
import { decode } from "./payload";
import { heatRgb } from "./theme";

async function pack(header: object, body: number[]): Promise<ArrayBuffer> {
  const json = new TextEncoder().encode(JSON.stringify(header));
  const blob = new Blob([new Uint32Array([json.length]), json, new Uint8Array(body)]);
  return new Response(blob.stream().pipeThrough(new CompressionStream("deflate"))).arrayBuffer();
}

test("numbers read as they do in Python", () => {
  expect([0, 1536, 1000 * 1024].map(sizeText)).toEqual(["0 B", "1.5 KiB", "1,000 KiB"]);
  expect([12.345, 2500, 3e12].map(timeText)).toEqual(["12.3 ns", "2.5 µs", "3,000 s"]);
  expect([plural(1, "copy"), plural(2000, "copy")]).toEqual(["1 copy", "2,000 copies"]);
});

test("a slice leaves out the whole axes at its end", () => {
  expect(sliceText([0, 2, 1, 2, 0, 8], [2, 4, 8])).toBe("[:, 1]");
  expect([sliceText([0, 2], [2]), sliceText([0, 2], [2], "")]).toEqual(["[...]", ""]);
});

test("the heat scale clamps", () => {
  expect(heatRgb(7)).toEqual(heatRgb(1));
  expect(heatRgb(NaN)).toEqual(heatRgb(0));
});

test("byte planes become columns", async () => {
  const arrays = [{ name: "a", dtype: "uint16", shape: [1, 2] }];
  const payload = await decode(await pack({ version: 1, data: "d", arrays }, [1, 2, 0, 1]));
  expect(payload).toEqual({ data: "d", arrays: { a: new Uint16Array([1, 258]) }, shapes: { a: [1, 2] } });
});

test("newer and damaged payloads are refused", async () => {
  await expect(decode(await pack({ version: 2 }, []))).rejects.toThrow("newer");
  await expect(decode(new Uint8Array([1, 2, 3]))).rejects.toThrow("damaged");
});
