"""Raise `UnboundLocalError` where a function reads a variable that its path has not assigned."""

import functools
import operator
from collections import defaultdict

from ..rules.scalars import Scalar, require
from .calls import RuleCall
from .pipeline import Node, Pipeline


def _is_assigned(name: str, flag: Scalar) -> None:
    require(flag, UnboundLocalError, f"the variable '{name}' is read before it has a value")


def _doubtful_reads(pipeline: Pipeline) -> dict[int, list[Node]]:
    """Return, by the `id` of a statement, the variables that some path to it does not assign."""
    blocks, bits = pipeline.state.func_ir.blocks, dict[str, int]()  # a set of names is a number

    def assigned_by(statement: Node) -> int:
        if not isinstance(statement, pipeline.ir.Assign) or statement.target.is_temp:
            return 0
        return bits.setdefault(statement.target.name, 1 << len(bits))

    own = {k: functools.reduce(operator.or_, map(assigned_by, x.body)) for k, x in blocks.items()}
    on_entry, has_changed = defaultdict(lambda: -1, {min(blocks): 0}), True
    while has_changed:
        has_changed = False
        for label in sorted(blocks):
            for target in blocks[label].terminator.get_targets():
                before = on_entry[target]
                on_entry[target] &= on_entry[label] | own[label]
                has_changed |= on_entry[target] != before
    found = {}
    for label, block in blocks.items():
        known = on_entry[label]
        for statement in block.body:
            operands = pipeline.operands(statement)
            if reads := [x for x in operands if bits.get(x.name, 0) & ~known]:
                found[id(statement)] = reads
            known |= assigned_by(statement)
    return found


def guard_reads(pipeline: Pipeline) -> None:
    """Give each such variable a flag. LLVM removes those that it can prove to be set."""
    ir, doubtful = pipeline.ir, _doubtful_reads(pipeline)
    if not doubtful:
        return
    blocks = pipeline.state.func_ir.blocks
    first = blocks[min(blocks)]
    names = sorted({x.name for reads in doubtful.values() for x in reads})
    flags = {name: first.scope.make_temp(first.loc) for name in names}
    for statement in pipeline.rebuilding():
        loc = statement.loc
        for x in doubtful.get(id(statement), ()):
            rule = RuleCall(functools.partial(_is_assigned, x.unversioned_name), loc.line)
            callee = pipeline.assign(ir.Global("rule", rule, loc))
            pipeline.assign(ir.Expr.call(callee, [flags[x.name]], (), loc))
        if isinstance(statement, ir.Assign) and statement.target.name in flags:
            pipeline.insert(ir.Assign(ir.Const(True, loc), flags[statement.target.name], loc))
    first.body[:0] = [ir.Assign(ir.Const(False, first.loc), x, first.loc) for x in flags.values()]
    pipeline.reanalyze()
