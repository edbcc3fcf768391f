name: rbf_linear
