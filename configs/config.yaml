defaults:
  - _self_
  - plant: pendulum
  - kernel: matern52_linear
  - optimizer: gauss_newton
  - step_size: armijo
  - model: gp
  - experiment: null
  - sweep: null
  - override hydra/job_logging: disabled

trials: 20          # at most this many experiments
stop_early: true    # stop when the learner sees no gain left
seed: 0
feedback: ${oc.select:plant.feedback,true}
smooth: true        # estimate the states if the readings look noisy
keep: 50            # simulations: later trials live on in the GP's sums only
learn_from: null    # a run folder whose data the model starts with
device: cpu         # of the GP
threads: 1          # results are reproducible for a fixed number
objective: best_cost  # what a search minimises; or total_cost

gp:
  angles: []
  exact: []
  depends_on: null
  max_basis: null
  lengthscales: null  # with noise: fixed hyperparameters
  signal: 1.0
  noise: null

# What every plant accepts. Entries that are not null are passed to its _target_.
plant:
  u_min: null
  u_max: null
  x_min: null
  x_max: null
  u_rate: null
  u_init: null
  measured: null
  delay: null
  noise: {sensor: 0.0, quantum: 0.0, outliers: 0.0, process: 0.0, start: 0.0, target: 0.0}
  log: {columns: {}, trigger: null}

hydra:
  searchpath: [file://.]
  output_subdir: null
  job:
    chdir: false
    name: lgoc
    config: {override_dirname: {exclude_keys: [sweep]}}
  run:
    dir: ${fresh:outputs/${now:%Y-%m-%d_%H-%M-%S}_${hydra.runtime.choices.plant}}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep
    subdir: ${hydra.job.num}_${slug:${hydra.job.override_dirname}}
  help:
    template: |
      Learn a task on a simulated plant.

      Usage: python -m lgoc.train [GROUP=NAME ...] [KEY=VALUE ...]
             python -m lgoc.train --multirun kernel=rbf,matern52 seed=0,1,2
             python -m lgoc.train resume=outputs/<run> trials=40

      Groups:
      $APP_CONFIG_GROUPS
      Keys:
      $CONFIG
