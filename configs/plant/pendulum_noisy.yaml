defaults: [pendulum, _self_]
noise: {sensor: [2.0e-3, 2.0e-2]}
