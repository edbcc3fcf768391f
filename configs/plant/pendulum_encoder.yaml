defaults: [pendulum, _self_]
measured: [0]
feedback: false
noise: {sensor: 5.0e-4, quantum: 1.5339807878856412e-3}  # 4,096 counts a turn
