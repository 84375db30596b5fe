"""Finds, in a function's instructions, what no stand-in value could notice while it runs."""

import dis
import functools
from types import CodeType, FrameType
from typing import NamedTuple

_REFUSED = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "sets a global variable"),
    **dict.fromkeys(
        ("SETUP_WITH", "SETUP_FINALLY", "PUSH_EXC_INFO"), "has a `with` or `try` block"
    ),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "has a `match` statement"),
    "IMPORT_NAME": "has an import",
    "LOAD_BUILD_CLASS": "defines a class",
}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class Findings(NamedTuple):
    obstacle: str | None
    tests_for_none: bool  # It asks whether something other than an attribute is None.


@functools.lru_cache(maxsize=1024)
def screen(code: CodeType, outer_variables: tuple[str, ...]) -> Findings:
    """Covers nested functions too. ``outer_variables`` are those of the function's closure."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    tests_for_none = False
    for index, instruction in enumerate(instructions):
        name, argument = instruction.opname, instruction.argval
        if name in _REFUSED:
            return Findings(_REFUSED[name], False)
        if name in ("STORE_DEREF", "DELETE_DEREF") and argument in outer_variables:
            return Findings("sets a nonlocal variable", False)
        if name in _ATTRIBUTE_LOADS and argument.startswith("__"):
            return Findings(f"reads {argument}", False)
        joins = instruction.is_jump_target  # Its operand may come from another branch.
        if name == "IS_OP":
            right = instructions[index - 1]
            if right.opname != "LOAD_CONST" or right.argval is not None or joins:
                return Findings("compares objects with `is`", False)
            tests_for_none |= right.is_jump_target or instructions[index - 2].opname != "LOAD_ATTR"
        elif name.startswith("POP_JUMP") and name.endswith("NONE"):
            tests_for_none |= joins or instructions[index - 1].opname != "LOAD_ATTR"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = screen(constant, outer_variables)
            if inner.obstacle:
                return inner
            tests_for_none |= inner.tests_for_none
    return Findings(None, tests_for_none)


def unpacked_length(frame: FrameType) -> int | None:
    """The number of targets, if the frame is in the middle of ``a, b = value``."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset == frame.f_lasti and instruction.opname == "UNPACK_SEQUENCE":
            return instruction.arg
    return None
