"""What `preload` skips is still there for whoever needs it."""

import subprocess
import sys

CODE = """
import sys
from meshloom.frontends.huggingface.preloading import preload

preload()
from transformers.loss.loss_for_object_detection import linear_sum_assignment
from transformers.models import llama

assert "scipy.optimize" not in sys.modules
assert list(linear_sum_assignment([[5, 1], [1, 5]])[1]) == [1, 0]
assert sys.modules["scipy.optimize"].milp
assert sys.modules["transformers.models"].LlamaConfig is llama.LlamaConfig
"""


def test_scipy_is_imported_only_for_a_loss_that_calls_it():
    subprocess.run([sys.executable, "-P", "-c", CODE], check=True)
