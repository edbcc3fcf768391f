defaults: [arm, _self_]
lag: 0.03
