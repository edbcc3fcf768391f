_target_: lgoc.plants.industry.stage
actual: {mass: 5.5, cogging: 3.0, friction: 4.0, cable: 400.0}
nominal: {mass: 4.5, cogging: 0.0, friction: 0.0, cable: 0.0}
horizon: 800
dt: 2.0e-4
u_min: -3.0
u_max: 3.0
