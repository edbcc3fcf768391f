_target_: lgoc.plants.benchmarks.arm
actual: {payload: 1.5, viscous: 0.5, coulomb: 0.4}
nominal: {payload: 1.0, viscous: 0.0, coulomb: 0.0}
horizon: 300
dt: 0.01
move: 1.0
disturbance: 0.0
lag: 0.0
u_min: [-15.0, -8.0]
u_max: [15.0, 8.0]
