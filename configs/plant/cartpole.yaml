_target_: lgoc.plants.benchmarks.cartpole
actual: {cart: 0.5, pole: 0.5, length: 0.5, friction: 0.1}
nominal: {cart: 0.5, pole: 0.3, length: 0.7, friction: 0.0}
horizon: 60
dt: 0.05
u_min: -10.0
u_max: 10.0
