# @package _global_
# Optuna minimises `objective` over the ranges given on the command line.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
