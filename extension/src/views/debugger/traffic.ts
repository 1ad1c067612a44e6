/** The run's copies between chips, summed by link and by pair of chips. */
import type { Data, Tables } from "./data";

export interface Flow {
  from: number;
  to: number;
  /** Positions in the topology's links; empty between slices, where the way is the DCN. */
  links: number[];
  sizeBytes: number;
}

export class Traffic {
  /** The DMAs that leave their chip, each with its flow. */
  readonly copies: [row: number, flow: Flow][] = [];
  readonly flows: Flow[];
  readonly linkBytes: Float64Array;
  readonly mostBytes: number;

  constructor({ lanes, routes, topology }: Data, { dmas }: Tables) {
    const flows = new Map<number, Flow>();
    dmas.lane.forEach((lane, row) => {
      const [from, to] = [lanes[lane].chip, lanes[dmas.peer[row]].chip];
      if (from === to) return;
      const pair = from * topology.chips.length + to;
      const flow = flows.get(pair) ?? { from, to, links: routes[dmas.route[row]] ?? [], sizeBytes: 0 };
      flows.set(pair, flow);
      flow.sizeBytes += dmas.size_bytes[row];
      this.copies.push([row, flow]);
    });
    this.flows = [...flows.values()];
    this.linkBytes = new Float64Array(topology.links.length);
    for (const { links, sizeBytes } of this.flows) for (const link of links) this.linkBytes[link] += sizeBytes;
    this.mostBytes = this.linkBytes.reduce((most, each) => Math.max(most, each), 0);
  }
}
