"""This process's place in a job that torchrun, or a launcher like it, has started."""

import os
import sys
from typing import NamedTuple

from meshloom.core.errors import ExecutionError

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Place(NamedTuple):
    """`local_rank` counts among the `local_size` ranks of the host. Only some launchers say."""

    rank: int
    local_rank: int | None
    local_size: int


def place_in_job() -> Place:
    local_rank = _number("LOCAL_RANK") if "LOCAL_RANK" in os.environ else None
    local_size = _number("LOCAL_WORLD_SIZE") or 1 if "LOCAL_WORLD_SIZE" in os.environ else 1
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        return Place(dist.get_rank(), local_rank, local_size)
    if missing := [name for name in _VARIABLES if name not in os.environ]:
        raise ExecutionError(
            f'the session "torchrun" needs a launcher, but {missing[0]} is not set; start the '
            'program with `torchrun --nproc-per-node N`, or use the session "process"'
        )
    return Place(_number("RANK"), local_rank, local_size)


def _number(variable: str) -> int:
    if not (text := os.environ[variable]).isdecimal():
        raise ExecutionError(f'{variable} must be a number, not "{text}"')
    return int(text)
