_target_: lgoc.Armijo
shrink: 0.5
sufficient: 1.0e-4
