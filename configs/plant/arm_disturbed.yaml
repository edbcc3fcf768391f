defaults: [arm, _self_]
disturbance: 1.0
