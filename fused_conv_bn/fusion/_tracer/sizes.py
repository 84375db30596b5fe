"""Works out sizes in the guards, so that traced code may branch on them.

A guard must fail before a call's first operation, since none can be taken back. So each size that
a branch depends on comes by formulas from the shapes of the arguments.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fused_conv_bn.fusion._tracer import formulas, shapes
from fused_conv_bn.fusion._tracer.formulas import Formula
from fused_conv_bn.fusion._tracer.guards import Guards
from fused_conv_bn.fusion._tracer.nodes import Effect, Node, Place, Role, leaves, mapped


class Sizes:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._arguments: dict[Node, tuple[str, Any]] = {}  # How to read each, and its example.
        self._formulas: dict[Node, Formula] = {}
        self._worked_out: dict[Node, tuple[str, Any]] = {}  # The guards' variable, and its example.
        self._lower_ranks: dict[Node, Node] = {}  # An argument that has no more dimensions.
        self.is_pristine = True  # Every shape, and every module's tensors, are as the call began.

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function to call when the guards have been cut back to what they are now."""
        count, is_pristine = len(self._worked_out), self.is_pristine

        def roll_back() -> None:
            while len(self._worked_out) > count:
                self._worked_out.popitem()
            self.is_pristine = is_pristine

        return roll_back

    def add_argument(self, node: Node, example: Any) -> None:
        if type(example) in (int, float):
            self._arguments[node] = str(node.target), example
        elif type(example) is Tensor and not example.is_nested:
            self._arguments[node] = f"{node.target}.shape", example.shape
            self._lower_ranks[node] = node

    def add(self, node: Node) -> None:
        self.is_pristine &= not formulas.may_change_a_shape(node)
        formula = formulas.formula_of(node) if self.is_pristine else None
        if formula is not None and all(map(self._knows, _operands(formula))):
            self._formulas[node] = formula
        for operand in formulas.may_keep_rank(node) if self.is_pristine else ():
            if operand in self._lower_ranks:
                self._lower_ranks.setdefault(node, self._lower_ranks[operand])

    def items_of(self, node: Node) -> Node:
        """For a tuple of slices of channels, a new node that is as long. Otherwise the node."""
        cut = formulas.cut_of(node)
        if cut is None:
            return node
        whole, items = cut.input, Node(node.target)
        conv = formulas.convolution_before(whole)
        if type(cut.sizes) is tuple:
            self._formulas[items] = Formula(range, (len(cut.sizes),), {})
            return items
        if self.is_pristine and conv in self._lower_ranks:  # This spares the layers before it.
            whole = Node(conv.target)
            operands = self._lower_ranks[conv], conv.place
            self._formulas[whole] = Formula(shapes.filtered_channels, operands, {})
        elif not self.has_shape(whole):
            return node
        count = shapes.chunks if cut.is_chunk else shapes.splits
        self._formulas[items] = Formula(count, (whole, cut.sizes), {})
        return items

    def add_alike(self, node: Node, other: Node) -> None:
        """A node whose result has the other's shape."""
        if self.has_shape(other):
            self._formulas[node] = Formula(shapes.unchanged, (other,), {})

    def is_number(self, node: Node) -> bool:
        """Whether it is a number, or a tuple of them, that the guards can work out."""
        return self._knows(node) and node.known_type is not Tensor

    def has_shape(self, node: Node) -> bool:
        return self.is_pristine and self._knows(node) and node.known_type is Tensor

    def hoist(self, nodes: list[Node]) -> None:
        """Takes from the guards each number that they have, or have the operands of.

        Its node then uses no tensor, and so keeps none out of a chain.
        """
        for node in nodes:
            if node in self._formulas and self.is_number(node):
                if all(each in self._worked_out for each in _operands(self._formulas[node])):
                    with contextlib.suppress(Exception):  # The node will raise it, in its turn.
                        self.work_out(node)
                if node in self._worked_out:
                    node.title, node.role, node.effect = node.label, Role.INPUT, Effect.NONE
                    node.target, node.args, node.kwargs = self._worked_out[node][0], (), {}
                    node.comes_first = True

    def work_out(self, wanted: Node) -> tuple[str, Any]:
        """The guards' variable for it, and what that holds for the example."""
        pending = [wanted]  # Recursion would be as deep as the model.
        while pending:
            node = pending.pop()
            if node in self._worked_out:
                continue
            if node in self._arguments:
                self._define(node, *self._arguments[node])
                continue
            formula = self._formulas[node]
            if missing := [each for each in _operands(formula) if each not in self._worked_out]:
                pending += [node, *missing]
            else:
                self._apply(node, formula)
        return self._worked_out[wanted]

    def _knows(self, node: Node) -> bool:
        return node in self._formulas or node in self._arguments

    def _apply(self, node: Node, formula: Formula) -> None:
        def example(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                return self._worked_out[leaf][1]
            return leaf.module if isinstance(leaf, Place) else leaf

        function, args, kwargs = formula
        if function is shapes.unchanged:
            self._worked_out[node] = self._worked_out[args[0]]
            return
        examples, keywords = mapped((args, kwargs), example)
        source = self._guards.call(function, args, kwargs, lambda each: self._worked_out[each][0])
        self._define(node, source, function(*examples, **keywords))

    def _define(self, node: Node, source: str, example: Any) -> None:
        variable = f"s{len(self._worked_out)}"
        self._guards.attempt(variable, source)
        self._worked_out[node] = variable, example


def _operands(formula: Formula) -> list[Node]:
    return [leaf for leaf in leaves((formula.args, formula.kwargs)) if isinstance(leaf, Node)]
