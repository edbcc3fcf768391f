defaults: [arm, _self_]
x_min: [-.inf, -.inf, -1.5, -.inf]
x_max: [.inf, .inf, 1.5, .inf]
