_target_: lgoc.plants.gym.pendulum
gravity: 11.0  # the simulator has 15
gain: 4.0      # and 3
horizon: 120
u_min: -2.0
u_max: 2.0
