_target_: lgoc.plants.gym.reacher
gain: 120.0
horizon: 50
u_min: -1.0
u_max: 1.0
