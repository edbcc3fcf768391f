_target_: lgoc.plants.benchmarks.quadrotor
actual: {mass: 1.2, drag: 0.25, ground: 0.2, wind: 1.5}
nominal: {mass: 1.0, drag: 0.0, ground: 0.0, wind: 0.0}
horizon: 300
dt: 0.02
u_min: 0.0
u_max: 7.0
