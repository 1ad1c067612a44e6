"""How the author's Python made a program: each traced call, with the frames that led to it."""

import dataclasses
import types
from typing import NamedTuple

from pallas_lab.program.ir import Block, Op, Var


class Call(NamedTuple):
    """One of the author's frames, at the instruction that it was running.

    Attributes:
      is_direct: The frame before it called it, with none of JAX's in between.
    """

    code: types.CodeType
    offset: int
    is_direct: bool


@dataclasses.dataclass(eq=False)
class Equation:
    """Attributes:
    calls: Outermost first, from the function that its body was traced from.
    api: The function of JAX that made it, if that is a loop: `fori_loop`, `scan` or `while_loop`.
    binding: The same object for equations that one call of a jitted function of JAX's made.
    route: Equal for equations that were made by the same instructions, JAX's included.
    before: The operations of its block that came before it, pruned ones included.
    """

    name: str
    calls: tuple[Call, ...]
    api: str
    binding: object
    route: object
    inputs: list[Var]
    before: int
    outputs: list[Var] = dataclasses.field(default_factory=list)
    bodies: list["TracedBody"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class TracedBody:
    """A function that JAX traced by itself, such as a kernel or the body of a loop.

    Attributes:
      block: Where its operations went. That of its caller, if it was inlined.
      ops: The block's operations, pruned ones included.
      parameters: Its inputs by name, where JAX knows that.
      end: How many of `ops` there were when it ended.
    """

    block: Block
    ops: list[Op]
    parameters: dict[str, Var]
    equations: list[Equation] = dataclasses.field(default_factory=list)
    outputs: list[Var] = dataclasses.field(default_factory=list)
    end: int = 0
