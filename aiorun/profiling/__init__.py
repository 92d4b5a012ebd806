"""Records trace events, and shows them as a page or in Perfetto."""

from aiorun.profiling.recorder import Profile, profile

__all__ = ["Profile", "profile"]
