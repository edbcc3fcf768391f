# Any GPyTorch kernel works; lgoc adds ard_num_dims and batch_shape.
_target_: gpytorch.kernels.RQKernel
