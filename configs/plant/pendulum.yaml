_target_: lgoc.plants.benchmarks.pendulum
actual: {linear: 38.0, cubic: 30.0}
nominal: {linear: 0.5, cubic: 0.0}
horizon: 10000
dt: 1.0e-3
