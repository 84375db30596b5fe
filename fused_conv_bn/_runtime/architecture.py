"""FUSED_CONV_BN_ARCH, a diagnostic: the planner uses only what that architecture has."""

import os

from fused_conv_bn import _C

# The most shared memory that a block may have, by compute capability.
_SHARED_KIB = {"8.0": 163, "8.6": 99, "8.9": 99, "9.0": 227, "10.0": 227, "12.0": 99}

CHOSEN = os.environ.get("FUSED_CONV_BN_ARCH", "")
if CHOSEN and CHOSEN not in _SHARED_KIB:
    raise ValueError(
        f"FUSED_CONV_BN_ARCH must be one of {', '.join(_SHARED_KIB)}, but is {CHOSEN!r}"
    )


def limit(facts: _C.DeviceFacts) -> None:
    """The rates stay the device's own, since cuDNN and the memory are no slower for it."""
    if CHOSEN:
        facts.shared_bytes = min(facts.shared_bytes, _SHARED_KIB[CHOSEN] << 10)
        facts.wgmma &= CHOSEN == "9.0"
        facts.dependent_launch &= float(CHOSEN) >= 9
