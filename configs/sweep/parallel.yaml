# @package _global_
# One job per core, each on one thread.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: -1
