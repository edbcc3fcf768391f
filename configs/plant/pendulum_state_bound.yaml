defaults: [pendulum, _self_]
x_min: [-.inf, -0.25]
x_max: [.inf, 0.25]
