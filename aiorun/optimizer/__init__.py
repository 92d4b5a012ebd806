"""The meta-optimizer, its registry and the passes over graphs."""

from aiorun.optimizer import passes as passes  # registered before anyone else's
