_target_: lgoc.plants.industry.reactor
actual: {speed: 1.0, activation: 8750.0, cooling: 2.09}
nominal: {speed: 0.75, activation: 8000.0, cooling: 2.6}
horizon: 200
dt: 2.0
u_min: 270.0
u_max: 330.0
