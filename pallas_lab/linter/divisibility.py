"""What the compiler can prove about an index: the cases of `isDivisible` in Mosaic's dialect."""

import enum
import math
import operator
from collections.abc import Callable, Iterable

from pallas_lab.program.ir import Op, Var

# The compiler gives up sooner. Beyond this depth, nothing is reported.
_MOST_DEPTH = 100
_FOLDS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "eq": operator.eq,
    "select_n": lambda which, *cases: cases[which],
    "max": max,
    "min": min,
    "convert_element_type": int,
    "multiple_of": int,
}


class Proof(enum.IntEnum):
    """`LIKELY_NOT`: the compiler has no case for it, but an earlier pass may fold it away."""

    NO = 0
    LIKELY_NOT = 1
    YES = 2


class Prover:
    """Answers for the indices of one kernel."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self._makers: dict[Var, Op] = {}
        self._values: dict[Var, int] = {}
        self._static: set[Var] = set()
        self._carried: dict[Var, tuple[Var, Var]] = {}
        self._proofs: dict[tuple[Var, int], Proof] = {}
        for op in ops:
            self._learn(op)

    def _learn(self, op: Op) -> None:
        self._makers.update(dict.fromkeys(op.outputs, op))
        if op.name in ("scan", "while"):
            body = op.blocks[-1]
            is_unrolled = op.name == "scan" and _is_unrolled(op)
            for inner, first, later in zip(body.inputs, op.inputs, body.outputs, strict=False):
                self._carried[inner] = first, later
                if is_unrolled and self.is_static(first):
                    self._static.add(inner)
        elif (op.compute or op.name == "multiple_of") and all(map(self.is_static, op.inputs)):
            self._static.update(op.outputs)
            values = [self.value(var) for var in op.inputs]
            if op.name in _FOLDS and None not in values and op.outputs[0].is_index:
                self._values[op.outputs[0]] = _FOLDS[op.name](*values)

    def value(self, var: Var) -> int | None:
        """A constant's value, if it is known here."""
        return int(var.value) if var.value is not None and var.is_index else self._values.get(var)

    def is_static(self, var: Var) -> bool:
        """Whether the compiler sees a constant, as it does for the counter of an unrolled loop."""
        return var.value is not None or var in self._static

    def divides(self, var: Var, divisor: int, depth: int = 0) -> Proof:
        if divisor == 1 or depth > _MOST_DEPTH:
            return Proof.YES
        if (var, divisor) not in self._proofs:
            # A loop's carry that leads back here divides if all else on the way does.
            self._proofs[var, divisor] = Proof.LIKELY_NOT
            proof = self._prove(var, divisor, depth + 1)
            if self.is_static(var) and self.value(var) is None:
                proof = max(proof, Proof.LIKELY_NOT)
            self._proofs[var, divisor] = proof
        return self._proofs[var, divisor]

    def _remainder(self, var: Var, divisor: int, depth: int) -> int | None:
        if (value := self.value(var)) is not None:
            return value % divisor
        op = self._makers.get(var)
        if op is not None and op.name == "add" and depth < _MOST_DEPTH:
            for known, other in (op.inputs, op.inputs[::-1]):
                if (value := self.value(known)) is not None:
                    rest = self._remainder(other, divisor, depth + 1)
                    return None if rest is None else (rest + value) % divisor
        return 0 if self.divides(var, divisor, depth) == Proof.YES else None

    def _prove(self, var: Var, divisor: int, depth: int) -> Proof:
        def all_of(variables: Iterable[Var], by: int = divisor) -> Proof:
            return min(self.divides(each, by, depth) for each in variables)

        if (value := self.value(var)) is not None:
            return Proof.NO if value % divisor else Proof.YES
        if var in self._carried:
            best = Proof.YES if self.is_static(var) else Proof.LIKELY_NOT
            if self.is_static(var):
                self._proofs[var, divisor] = all_of(self._carried[var][:1])
            return min(best, all_of(self._carried[var]))
        if (op := self._makers.get(var)) is None:
            return Proof.NO
        inputs, constants = op.inputs, [self.value(each) for each in op.inputs]
        match op.name:
            case "multiple_of":
                is_promised = any(value % divisor == 0 for value in op.params["values"])
                return Proof.YES if is_promised else all_of(inputs)
            case "convert_element_type" | "neg" | "sub" | "rem" | "min":
                return all_of(inputs)
            case "select_n":
                return all_of(inputs[1:])
            case "add":
                has_constant = constants != [None, None]
                if has_constant and self._remainder(var, divisor, depth) == 0:
                    return Proof.YES
                return all_of(inputs)
            case "mul":
                for factor, other in zip(constants, inputs[::-1], strict=True):
                    if factor is not None:
                        return all_of([other], divisor // math.gcd(factor, divisor))
                return max(self.divides(each, divisor, depth) for each in inputs)
            case "div" if constants[1]:
                return all_of(inputs[:1], divisor * abs(constants[1]))
        return min(Proof.LIKELY_NOT, self._beyond_the_compiler(op, var, divisor, depth))

    def _beyond_the_compiler(self, op: Op, var: Var, divisor: int, depth: int) -> Proof:
        """Whether the result of an operation that the compiler has no case for does divide."""
        inputs = op.inputs
        if op.name == "cond":
            inputs = [block.outputs[op.outputs.index(var)] for block in op.blocks]
        elif op.name in ("scan", "while"):
            return Proof.LIKELY_NOT
        elif op.name == "shift_left" and (shift := self.value(inputs[1])) is not None:
            inputs, divisor = inputs[:1], divisor // math.gcd(2 ** min(abs(shift), 32), divisor)
        elif op.name not in ("max", "clamp", "and", "or", "xor", "abs"):
            return Proof.NO
        proofs = [self.divides(each, divisor, depth) for each in inputs]
        return max(proofs) if op.name == "and" else min(proofs)


def _is_unrolled(scan: Op) -> bool:
    length, unroll = scan.params["length"], scan.params["unroll"]
    return length <= 1 or unroll is True or unroll == 0 or unroll >= length
