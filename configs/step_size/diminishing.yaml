_target_: lgoc.Diminishing
size: 0.1
power: 0.009
