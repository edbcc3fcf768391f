_target_: lgoc.plants.industry.car
actual: {mass: 1700.0, front: 8.0e+4, rear: 9.0e+4, grip: 0.7}
nominal: {mass: 1400.0, front: 1.1e+5, rear: 1.1e+5, grip: 3.0}
horizon: 300
dt: 0.02
u_min: -0.2
u_max: 0.2
