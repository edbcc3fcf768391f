defaults: [cartpole, _self_]
nominal: null
noise: {sensor: 0.01, start: 0.01}
