"""From scheduled tir to LLVM IR, for the native CPU target."""
