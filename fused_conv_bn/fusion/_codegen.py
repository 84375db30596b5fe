"""Writes a trace as a Python function: the guards, then the operations, with the chains fused."""

import hashlib
import linecache
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from fused_conv_bn import _excitation, _pooling
from fused_conv_bn.fusion import _excitations, _layer
from fused_conv_bn.fusion._excitations import Excitation
from fused_conv_bn.fusion._graph import MAPPINGS, SEQUENCES, Effect, Node, Place, Role, is_constant
from fused_conv_bn.fusion._guards import Guards
from fused_conv_bn.fusion._matching import Chain, Match

# Takes the module and its forward's arguments. Returns the output, or MISS having done nothing.
Variant = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]
_variants: weakref.WeakValueDictionary[tuple[str | int, ...], Variant] = (
    weakref.WeakValueDictionary()
)


def generate(guards: Guards, nodes: list[Node], matches: list[Match]) -> Variant:
    """With no nodes, the function runs the class's own forward."""
    for match in matches:
        for other in match.passed_norms:
            guards.forbid(f"{other.variable} is {match.chain.place.variable}")
    chains = [match.chain for match in matches if match.chain.fuses]
    body = ["return type(module).forward(module, *args, **kwargs)"]
    if chains:
        body = list(_Writer(guards, nodes).body(chains))
    source = "\n    ".join(["def fused_forward(module, args, kwargs):", *guards.lines, *body])
    return _define(source + "\n", dict(guards.namespace))


def _define(source: str, namespace: dict[str, Any]) -> Variant:
    """torch.compile tells functions apart by their code, so equal blocks must share one function,
    and blocks that differ only in their namespace must not share code."""
    key = (source, *map(_identity, namespace.values()))
    variant = _variants.get(key)
    if variant is None:
        name = f"<fused forward {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # Tracebacks.
        exec(compile(source, name, "exec"), namespace)
        variant = _variants[key] = namespace.pop("fused_forward")
    return variant


def _identity(value: Any) -> str | int:
    is_globals = type(value) is dict and "__builtins__" in value
    by_value = isinstance(value, (_layer.Recipe, _excitation.Recipe)) or (
        not is_globals and is_constant(value)
    )
    return repr(value) if by_value else id(value)


def _is_max_pool(node: Node) -> bool:
    """The trace gives a module no effect only where the guards rule out hooks."""
    is_pool = isinstance(node.target, Place) and type(node.target.module) is nn.MaxPool2d
    return (
        is_pool
        and node.effect is Effect.NONE
        and len(node.args) == len(node.inputs) == 1
        and not node.kwargs
    )


class _Writer:
    def __init__(self, guards: Guards, nodes: list[Node]) -> None:
        self._name, self._nodes = guards.name, nodes
        self._variables = {node: f"v{index}" for index, node in enumerate(nodes)}

    def body(self, chains: list[Chain]) -> Iterator[str]:
        groups: list[Chain | Excitation] = [*chains, *_excitations.find(self._nodes, chains)]
        ending_at = {group.nodes[-1]: group for group in groups}
        delayed = {node for group in groups for node in group.nodes[:-1]}
        *steps, output = (node for node in self._nodes if node not in delayed)
        last_use = {step: step for step in steps}
        for step in (*steps, output):
            for node in ending_at[step].nodes if step in ending_at else (step,):
                last_use.update({input: step for input in node.inputs if input not in delayed})
        dying: dict[Node, list[str]] = {}
        for node, step in last_use.items():
            dying.setdefault(step, []).append(self._variables[node])

        for step in steps:
            group = ending_at.get(step)
            if group is not None:
                # Each link is the only user of the one before, so all share one variable.
                for node in group.nodes:
                    self._variables[node] = self._variables[step]
                yield from self._chain(group) if isinstance(group, Chain) else self._excite(group)
            elif _is_max_pool(step) and step.inputs[0] in ending_at:
                operands = ", ".join(map(self._expression, (step.target, *step.args)))
                yield f"{self._variables[step]} = {self._name(_pooling.max_pool)}({operands})"
            else:
                yield self._statement(step)
            if step in dying:
                yield f"del {', '.join(dying[step])}"
        yield f"return {self._expression(output.args[0])}"

    def _chain(self, chain: Chain) -> Iterator[str]:
        """The fused layer; for a call that it declines, the part before the add, or the nodes."""
        variable, convolution = self._variables[chain.norm], chain.convolution
        recipe = _layer.Recipe(
            same_padding=convolution is not None and convolution.role is Role.SAME_CONVOLUTION,
            frozen_eps=chain.norm.setting,
            scale=1.0 if chain.scale is None else chain.scale,
            stochastic_depth=chain.stochastic_depth,
            activation=chain.activation,
            residual_after_activation=chain.residual_after_activation,
            residual_is_left=chain.residual_is_left,
        )
        operands = (convolution and convolution.place, chain.place, chain.nodes[0].inputs[0])
        arguments = ", ".join([self._name(recipe), *map(self._expression, operands)])
        call = f"{variable} = {self._name(_layer.run)}({arguments}"
        if chain.residual is None or chain.before_add is None:
            yield f"{call})"
            instead, rest = [], chain.nodes
        else:
            residual = self._variables[chain.residual]
            yield f"{call}, {residual}) if type({residual}) is {self._name(Tensor)} else None"
            instead = list(self._chain(chain.before_add))
            rest = chain.nodes[len(chain.before_add.nodes) :]
        yield f"if {variable} is None:"
        for line in (*instead, *map(self._statement, rest)):
            yield f"    {line}"

    def _excite(self, found: Excitation) -> Iterator[str]:
        variable = self._variables[found.nodes[-1]]
        operands = (found.recipe, *found.modules, found.input)
        arguments = ", ".join(map(self._expression, operands))
        yield f"{variable} = {self._name(_excitation.run)}({arguments})"
        yield f"if {variable} is None:"
        for node in found.nodes:
            yield f"    {self._statement(node)}"

    def _statement(self, node: Node) -> str:
        variable, target = self._variables[node], node.target
        if node.role is Role.INPUT:
            return f"{variable} = {target}"
        arguments = [self._expression(value) for value in node.args]
        if node.kwargs:
            arguments.append(f"**{self._expression(node.kwargs)}")
        if isinstance(target, str):
            callee = f"{arguments.pop(0)}.{target}"
        else:
            callee = self._expression(target)
        return f"{variable} = {callee}({', '.join(arguments)})"

    def _expression(self, value: Any) -> str:
        kind = type(value)
        if kind is Node:
            return self._variables[value]
        if kind is Place:
            return str(value.variable)
        if kind is slice:
            return f"slice{self._expression((value.start, value.stop, value.step))}"
        if kind in MAPPINGS:
            pairs = (f"{self._expression(key)}: {self._expression(value[key])}" for key in value)
            text = f"{{{', '.join(pairs)}}}"
        elif kind in SEQUENCES:
            items = "".join(f"{self._expression(item)}, " for item in value)
            text = f"[{items}]" if kind is list else f"({items})"
        else:
            return self._name(value)
        return text if kind in (dict, list, tuple) else f"{self._name(kind)}({text})"
