name: matern52_linear
