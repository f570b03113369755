"""The operator that draws random tensors."""

from meshloom.frontends.builder.draws import random
from meshloom.frontends.builder.operators import Op

RANDOM = Op(random, "never")
