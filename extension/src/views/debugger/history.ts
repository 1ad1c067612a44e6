/** Who wrote each element of a buffer, worked out from the trace alone. */
import { CLEAR, READ, countWhile, memo, rowsBy, type Item } from "./data";
import { cover, eachCell, flatPosition, type Cover, type Grid } from "./grid";
import type { Model } from "./model";
import { holds, runsOf } from "./scattered";

export interface Touch {
  item: Item;
  does: "read" | "write" | "clear";
  region: number;
  startNs: number;
  /** When it has taken effect: for a copy into the buffer, its arrival. */
  doneNs: number;
  /** What to ask a replay for. */
  lane: number;
  event: number;
}

/** For each cell of a grid, the touch that accounts for it; and where each of those meets the grid. */
export interface Owners {
  cells: (Touch | undefined)[];
  covers: Map<Touch, Cover>;
}

export class History {
  /** A buffer's touches in the order that they start, and its changes in the order that they land. */
  private readonly of: (buffer: number) => { touches: Touch[]; changes: Touch[] };

  constructor(private readonly model: Model) {
    const { dmas, accesses } = model.tables;
    const [accessed, sources, targets] = [accesses.buffer, dmas.source_buffer, dmas.target_buffer].map(rowsBy);
    const access = (row: number): Touch => ({
      item: { table: "accesses", row },
      does: accesses.operation[row] === READ ? "read" : accesses.operation[row] === CLEAR ? "clear" : "write",
      region: accesses.region[row],
      startNs: accesses.start_ns[row],
      doneNs: accesses.start_ns[row],
      lane: accesses.lane[row],
      event: accesses.event[row],
    });
    const copy = (row: number, writes: boolean): Touch => ({
      item: { table: "dmas", row },
      does: writes ? "write" : "read",
      region: (writes ? dmas.target_region : dmas.source_region)[row],
      startNs: dmas.start_ns[row],
      doneNs: dmas.end_ns[row],
      lane: dmas.lane[row],
      event: writes ? dmas.event[row] : ~dmas.event[row],
    });
    const position = ({ event }: Touch) => Math.max(event, ~event);
    this.of = memo((buffer) => {
      const touches = [
        ...accessed(buffer).map(access),
        ...sources(buffer).map((row) => copy(row, false)),
        ...targets(buffer).map((row) => copy(row, true)),
      ].sort((a, b) => a.startNs - b.startNs || position(a) - position(b));
      return { touches, changes: touches.filter((touch) => touch.does !== "read").sort((a, b) => a.doneNs - b.doneNs) };
    });
  }

  /** The last change to each cell up to a time. */
  lastChanges(buffer: number, grid: Grid, timeNs: number): Owners {
    const { changes } = this.of(buffer);
    const landed = countWhile(changes.length, (n) => changes[n].doneNs <= timeNs);
    return this.claim(grid, landed, (n) => changes[landed - 1 - n]);
  }

  /** The first touch of each cell. Where that is a read, it saw what the buffer began with. */
  firstTouches(buffer: number, grid: Grid): Owners {
    const { touches } = this.of(buffer);
    return this.claim(grid, touches.length, (n) => touches[n]);
  }

  arriving(buffer: number, timeNs: number): Touch[] {
    return this.of(buffer).changes.filter((touch) => touch.startNs <= timeNs && timeNs < touch.doneNs);
  }

  /** Gives each cell to the first of some touches that covers it. */
  private claim(grid: Grid, count: number, touchAt: (position: number) => Touch): Owners {
    let unclaimed = grid.rows.length * grid.columns.length;
    const owners: Owners = { cells: new Array(unclaimed).fill(undefined), covers: new Map() };
    const seen = new Set<number>();
    for (let n = 0; n < count && unclaimed; n++) {
      const touch = touchAt(n);
      if (seen.has(touch.region)) continue;
      seen.add(touch.region);
      const [covered, before] = [cover(grid, this.model.data.regions[touch.region]), unclaimed];
      const runs = runsOf(this.model.data, touch.region);
      eachCell(grid, covered, (cell) => {
        if (owners.cells[cell] || (runs && !holds(runs, flatPosition(grid, cell)))) return;
        owners.cells[cell] = touch;
        unclaimed--;
      });
      if (unclaimed < before) owners.covers.set(touch, covered);
    }
    return owners;
  }
}
