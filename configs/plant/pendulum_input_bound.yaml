defaults: [pendulum, _self_]
u_min: -12.0
u_max: 12.0
