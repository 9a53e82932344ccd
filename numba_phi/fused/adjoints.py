"""The gradient of a scan or of a user's `combine`, as nodes. `user.adjoint` has the method."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..compiler.body.composed import Stage
from ..core.backend import current_target
from ..core.dtypes import BOOL, FLOAT64, INT64
from ..funcs.fold.monoids import Dtypes
from ..user.adjoint import Folded, Maps, Precomputed, Shares
from ..user.fold_gradient import position_among
from ..user.scan_kernel import SUM
from ..user.signature import Signature
from .functions import Pick
from .graph import ArrayGraph, Calling, Folding, Node


def has_adjoint(node: Node) -> bool:
    """Tell whether a node is a fold whose gradient has no shorter form."""
    if node.kind != "fold" or node.detail.monoid == "sum":
        return False
    return bool(node.detail.scan) or not isinstance(node.detail.monoid, str)


def fold_of(node: Node) -> object:
    """Return what the results of one fold have in common."""
    return node.operands, node.detail[:3]


def gradients(
    graph: ArrayGraph, node: Node, grads: Mapping[int, Node], places: Sequence[int]
) -> list[Node]:
    """Return the gradients of some of a fold's operands, from those of some of its results."""
    (monoid, axes, scan, _), values, shape = node.detail, node.operands, node.operands[0].shape
    reverse, exclusive = scan or (False, False)
    if not (grads := {k: x for k, x in grads.items() if values[k].dtype.kind == "f"}):
        return []  # those results are integers that are stored as floats

    def scanned(monoid: Any, operands: Sequence[Node], reverse: bool) -> list[Node]:
        folding = Folding(monoid, axes, (reverse, True))
        return [
            graph.make("fold", operands, shape, x.dtype, folding._replace(which=k))
            for k, x in enumerate(operands)
        ]

    if isinstance(monoid, str):
        if monoid == "logsumexp":  # whose shares need the totals to more digits than the values
            values = (graph.convert(values[0], FLOAT64),)
        version, folded = SUM._present(), Folded((values[0].dtype,), (values[0].dtype,), monoid)
        before = scanned(monoid, values, reverse)
    else:
        version, folded = monoid
        before = scanned((version, folded._replace(results=folded.states)), values, reverse)

    def called(stage: Stage, added: Sequence[Node], dtypes: Dtypes) -> list[Node]:
        given = Calling(version, Signature(()), ()).through(
            Precomputed(), [x.dtype for x in values]
        )
        detail = given.through(stage, [x.dtype for x in added])
        call = graph.make("call", [*values, *added], shape, BOOL, detail)
        return [graph.make("apply", [call], shape, x, Pick(k, x)) for k, x in enumerate(dtypes)]

    steps, last = position_among(shape, axes).strides, math.prod(shape[k] for k in axes) - 1
    ends = [
        graph.make("index", (), shape, INT64, x)
        for x in ((steps, 0), (tuple(-step for step in steps), last))
    ]
    added = [*(graph.broadcast(x, shape) for x in grads.values()), *before]
    added += ends[:: 1 - 2 * reverse]
    gives = "last" if not scan else "exclusive" if exclusive else "inclusive"
    adjoint = version.adjoint(current_target(), folded, list(grads), gives)
    maps = called(Maps(len(values), adjoint), added, adjoint.linear.states)
    totals = scanned((version, adjoint.linear), maps, not reverse)[-len(adjoint.parts) :]
    dtypes = tuple(node.operands[k].dtype for k in places)
    return called(Shares(len(values), tuple(places), adjoint), [*added, *totals], dtypes)
