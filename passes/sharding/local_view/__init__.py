"""From placed tensors to one worker's kernels and collectives."""
