"""Writes a trace as a Python function: the guards, then the operations, with the chains fused."""

import functools
import hashlib
import linecache
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_conv_bn._torch_compat import run_while_tracing
from fused_conv_bn.fusion import _layer, _tabulating
from fused_conv_bn.fusion._matching import Chain
from fused_conv_bn.fusion._regions import finding, running
from fused_conv_bn.fusion._regions.region import Region
from fused_conv_bn.fusion._tracer.guards import Guards
from fused_conv_bn.fusion._tracer.nodes import Node, Role, is_constant


class PLAIN:
    """What generated code returns where the class's own method is to run."""


# Takes the module and its method's arguments. Returns the output, or else does nothing and returns
# MISS or PLAIN.
Variant = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_variants: weakref.WeakValueDictionary[tuple[str | int, ...], Variant] = (
    weakref.WeakValueDictionary()
)


def generate(guards: Guards, nodes: list[Node], regions: list[finding.Found]) -> Variant:
    """With no nodes, the function returns PLAIN once the guards hold."""
    body = [f"return {guards.name(PLAIN)}"]
    if nodes:
        body = list(_Writer(guards, nodes).body(regions))
    return _define(list(guards.lines), body, dict(guards.namespace))


def _define(guards: list[str], body: list[str], namespace: dict[str, Any]) -> Variant:
    """torch.compile tells functions apart by their code, so equal blocks must share one function,
    and blocks that differ only in their namespace must not share code."""
    key = ("\n".join((*guards, *body)), *map(_identity, namespace.values()))
    variant = _variants.get(key)
    if variant is None:
        write = functools.partial(_compiled, guards, body, namespace)
        variant = _variants[key] = _deferred(write)
    return variant


def _deferred(write: Callable[[bool], Variant]) -> Variant:
    """Writes the function at its first call. Most blocks run inside another, and never get one."""
    written = SimpleNamespace(eager=None, traceable=None)

    @run_while_tracing
    def make_traceable() -> None:
        written.traceable = written.traceable or write(True)

    def variant(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():
            make_traceable()
        # Where the compiler has given up on this frame, it still traces the next.
        function = written.traceable or written.eager
        if function is None:
            function = written.eager = write(False)
        return function(module, args, kwargs)

    variant.__code__ = variant.__code__.replace()
    return variant


def _compiled(
    guards: list[str], body: list[str], names: dict[str, Any], is_traceable: bool
) -> Variant:
    namespace = dict(names)
    lines = map(_tabulating.indented, _tabulating.tabulated(guards, body, namespace, is_traceable))
    source = "\n".join(["def fused_forward(module, args, kwargs):", *lines, ""])
    name = f"<fused forward {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # Tracebacks.
    exec(compile(source, name, "exec"), namespace)
    variant: Variant = namespace.pop("fused_forward")
    return variant


def _identity(value: Any) -> str | int:
    is_globals = type(value) is dict and "__builtins__" in value
    by_value = isinstance(value, (_layer.Recipe, Region)) or (not is_globals and is_constant(value))
    return repr(value) if by_value else id(value)


def _deleting(variables: list[str]) -> Iterator[str]:
    if variables:
        yield f"del {', '.join(variables)}"


class _Writer:
    def __init__(self, guards: Guards, nodes: list[Node]) -> None:
        self._guards, self._name, self._nodes = guards, guards.name, nodes
        self._variables = {node: f"v{index}" for index, node in enumerate(nodes)}

    def body(self, regions: list[finding.Found]) -> Iterator[str]:
        groups = [group for found in regions for group in found.groups]
        ending_at = {group.nodes[-1]: group for group in groups}
        delayed = {node for group in groups for node in group.nodes[:-1]}
        *steps, output = (node for node in self._nodes if node not in delayed)
        last_use = {step: step for step in steps}
        for step in (*steps, output):
            for node in finding.statements_of(ending_at[step]) if step in ending_at else (step,):
                last_use.update({input: step for input in node.inputs if input not in delayed})
        dying: dict[Node, list[str]] = {}
        for node, step in last_use.items():
            dying.setdefault(step, []).append(self._variables[node])

        starts = {found.groups[0].nodes[-1]: found for found in regions}
        for step in steps:
            if step in starts:
                yield from self._region(starts[step], dying)
            elif step not in ending_at:
                yield self._statement(step)
                yield from _deleting(dying.get(step, []))
        yield f"return {self._expression(output.args[0])}"

    def _region(self, found: finding.Found, dying: dict[Node, list[str]]) -> Iterator[str]:
        ends = [group.nodes[-1] for group in found.groups]
        *inner, last = (self._variables[end] for end in ends)
        for index, module in enumerate(found.modules):
            if isinstance(module, Node) and module not in self._variables:
                self._variables[module] = f"settings{index}"
                yield self._statement(module)
        operands = ", ".join(map(self._expression, (found.region, found.inputs, found.modules)))
        yield f"{last} = {self._name(running.begin)}({operands})"
        yield f"if type({last}) is {self._name(Tensor)}:"
        dead = {name: None for end in ends for name in dying.get(end, [])}
        for name in inner:
            dead.pop(name, None)
        yield f"    {next(_deleting(list(dead)), 'pass')}"
        if inner:
            members = zip((*inner, last), found.region.members, strict=True)
            escaping = ", ".join(name for name, member in members if member.escapes)
            yield f"elif {last} and {last}.is_complete:"
            yield f"    cursor = {last}"
            yield from (f"    {line}" for line in _deleting(list(dead)))
            yield f"    [{escaping}] = cursor.finish()"
        yield "else:"
        yield f"    cursor = {last}"
        for index, (group, end) in enumerate(zip(found.groups, ends, strict=True)):
            variable = self._variables[end]
            alone = self._alone(group, variable)
            yield f"    {variable} = cursor and cursor.take({index})"
            yield f"    if {variable} is None:"
            yield from (f"        {line}" for line in alone)
            yield f"        if cursor: cursor.give({index}, {variable})"
            yield from (f"    {line}" for line in _deleting(dying.get(end, [])))

    def _alone(self, group: finding.Group, variable: str) -> Iterator[str]:
        *steps, last = finding.statements_of(group)
        self._variables[last] = variable
        if not isinstance(group, Chain):
            yield from map(self._statement, (*steps, last))
            yield from _deleting([self._variables[step] for step in steps])
            return
        # Each link is the only user of the one before, so all share one variable.
        self._variables.update(dict.fromkeys(steps, variable))
        if group.norm is None or not group.fuses:
            yield from map(self._statement, group.nodes)
        elif group.recipe.is_transposed:
            self._variables[group.nodes[0]] = "transposed"
            yield self._statement(group.nodes[0])
            yield from self._chain(group.behind_convolution())
            yield "del transposed"
        else:
            yield from self._chain(group)

    def _chain(self, chain: Chain) -> Iterator[str]:
        """The fused layer; for a call that it declines, the part before the add, or the nodes."""
        variable = self._variables[chain.nodes[-1]]
        operands = (chain.prelu, chain.filter, chain.place, chain.images[0])
        arguments = ", ".join([self._name(chain.recipe), *map(self._expression, operands)])
        call = f"{variable} = {self._name(_layer.run)}({arguments}"
        instead: list[str]
        if chain.residual is None or chain.before_add is None:
            yield f"{call})"
            instead, rest = [], chain.nodes
        else:
            residual = self._variables[chain.residual]
            condition = f"type({residual}) is {self._name(Tensor)}"
            if chain.cannot_be_differentiated:
                condition += f" and not {self._name(torch.is_grad_enabled)}()"
                instead, rest = [], chain.nodes
            else:
                instead = list(self._chain(chain.before_add))
                rest = chain.nodes[len(chain.before_add.nodes) :]
            yield f"{call}, {residual}) if {condition} else None"
        yield f"if {variable} is None:"
        for line in (*instead, *map(self._statement, rest)):
            yield f"    {line}"

    def _statement(self, node: Node) -> str:
        variable, target = self._variables[node], node.target
        if node.role is Role.INPUT:
            return f"{variable} = {target}"
        call = self._guards.call(target, node.args, node.kwargs, self._variables.__getitem__)
        return f"{variable} = {call}"

    def _expression(self, value: Any) -> str:
        return self._guards.expression(value, self._variables.__getitem__)
