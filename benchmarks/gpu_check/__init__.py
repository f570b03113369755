"""`make gpu-check`: whether Meshloom works on this machine's GPU, the most telling things first."""
