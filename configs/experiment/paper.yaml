# @package _global_
# Algorithm 2 with the paper's settings; model=oracle gives Algorithm 1.
defaults:
  - override /kernel: rbf
  - override /optimizer: gradient
  - override /step_size: diminishing

trials: 6001
stop_early: false
feedback: false
smooth: false
keep: 1
gp:
  lengthscales: [100, 0.31622776601683794, 100]  # the paper's L, read as precisions
  signal: 1.0
  noise: 1.0e-5
plant:
  u_init: 0.0
  noise: {target: 1.0e-5}
