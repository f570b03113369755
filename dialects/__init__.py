"""The IR: types, ops, verifiers and syntax."""
