"""From scheduled tir, through the tile dialect, to Triton source."""
