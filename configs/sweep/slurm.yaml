# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    cpus_per_task: ${threads}
    mem_gb: 4
    timeout_min: 60
