"""Schedules for native code: cache tiles, staged operands, and then vectors and register tiles."""
