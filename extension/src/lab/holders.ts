/** Who holds chips, and whom to shut down to free some. */
import type { Chip, Holder, Target } from "./targets";

/**
 * The fewest kernels whose end frees a group for `target`, or null if no kernels of this server do.
 * The kernel `leaving` ends anyway, so it is listed but not counted.
 */
export function smallestSet(target: Target, chips: Chip[], leaving?: string): Holder[] | null {
  const count = (holders: Holder[]) => holders.filter((holder) => holder.kernel_id !== leaving).length;
  const sets = target.groups
    .map((group) => chips.flatMap((chip) => (group.includes(chip.index) && chip.holder) || []))
    .filter((holders) => holders.every((holder) => holder.kernel_id))
    .map((holders) => [...new Map(holders.map((holder) => [holder.kernel_id, holder])).values()]);
  return sets.sort((a, b) => count(a) - count(b) || a.length - b.length)[0] ?? null;
}

export function busyText(chips: Chip[]): string {
  const held = new Map<string, number[]>();
  for (const { holder, index } of chips) {
    if (holder) held.set(holder.text, [...(held.get(holder.text) ?? []), index]);
  }
  return [...held]
    .map(([holder, indices]) => `Chip${indices.length > 1 ? "s" : ""} ${indices.join(", ")}: held by ${holder}.`)
    .join(" ");
}
