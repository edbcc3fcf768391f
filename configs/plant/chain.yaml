_target_: lgoc.plants.industry.chain
actual: {stiffness: 12.0, hardening: 8.0, damping: 0.6}
nominal: {stiffness: 9.0, hardening: 0.0, damping: 0.1}
masses: 12
horizon: 1000
dt: 0.01
