name: matern52
