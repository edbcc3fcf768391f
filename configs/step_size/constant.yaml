_target_: lgoc.Constant
size: 0.1
