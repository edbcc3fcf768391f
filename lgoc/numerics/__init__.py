"""Pure functions of arrays.

A *path* is a tensor (T+1, nz) whose row t is z_t = (x_t, u_t), with nz = nx + nu; the inputs of its last row are zero.
A *jacobian* is a tensor (T, nx, nz) whose entry t is [A_t B_t], as in (4b).
"""
