_target_: lgoc.plants.gym.inverted_pendulum
gain: 6.0
length: 0.5
horizon: 75
u_min: -3.0
u_max: 3.0
