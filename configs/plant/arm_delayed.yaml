defaults: [arm, _self_]
delay: 2
noise: {sensor: [1.0e-3, 1.0e-3, 2.0e-2, 2.0e-2]}
