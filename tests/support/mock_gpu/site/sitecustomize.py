"""Python imports this as it starts, when `mock_gpu.environment` has put it on the path."""

import mock_gpu

mock_gpu.install()
