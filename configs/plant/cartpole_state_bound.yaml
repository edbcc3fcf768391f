defaults: [cartpole, _self_]
x_min: [-0.5, -.inf, -.inf, -.inf]
x_max: [0.5, .inf, .inf, .inf]
