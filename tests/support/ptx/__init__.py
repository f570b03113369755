"""Reading the PTX that Triton compiles, and running it on the host.

It shows what Triton's compiler made of a kernel, which its interpreter cannot. It knows nothing of
ptxas, of timing, or of the hardware's memory model.
"""

from ptx.cubin import Cubin, read_cubin
from ptx.machine import Fault, Launch
from ptx.reading import Module, parse
from ptx.running import run

__all__ = ["Cubin", "Fault", "Launch", "Module", "parse", "read_cubin", "run"]
