_target_: servo.plant
inertia: 0.05
load: 0.8
friction: 0.1
u_min: -2.0
u_max: 2.0

# How the rig's logger names and scales the signals; lgoc.train ignores this.
log:
  trigger: Running
  columns:
    time: {column: Time_ms, scale: 1.0e-3}
    angle: {column: Encoder_deg, scale: 0.017453292519943295}
    rate: Tacho
    torque: Command
